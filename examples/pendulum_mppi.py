"""Swing a pendulum up by MPPI (Williams and others, 2017), on a model that learns its own errors.

The model knows the torque and a rough gravity. A network learns the rest: friction, and the true
weight. Every plan's rollout, noise included, runs in one kernel.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import autodispatch as ad

DT, MOST_TORQUE, HORIZON = 0.05, 2.0, 40
NOISE, TEMPERATURE = 1.5, 2.0


def advance(state, acceleration):
    """The state is the angle from upright, and its rate."""
    speed = state[1] + DT * acceleration
    return ad.array([state[0] + DT * speed, speed])


def known(state, torque):
    return 8 * np.sin(state[0]) + 3 * torque


def pendulum(state, torque):
    """The real thing, which is too heavy to lift without swinging."""
    return advance(state, 15 * np.sin(state[0]) + 3 * torque - 0.4 * np.tanh(4 * state[1]))


def learn(rng):
    """A model of one step, fitted to random transitions."""
    net = ad.mlp([3, 32, 32, 1], "tanh", seed=0)

    @ad.function(state=2, torque=())
    def model(state, torque):
        residual = net([np.sin(state[0]), np.cos(state[0]), state[1] / 4])[0]
        return advance(state, known(state, torque) + residual)

    @ad.function(state=2, torque=(), after=2)
    def error(state, torque, after):
        return ((model(state, torque)[1] - after[1]) / DT) ** 2

    states, torques = rng.uniform(-1, 1, (2, 2000)) * [[np.pi], [9]], rng.uniform(-2, 2, 2000)
    objective = error.mean(states.T, torques, pendulum(states, torques).T)
    before = objective.value()
    objective.fit(optimizer=ad.Adam(1e-2), epochs=60, batch_size=100, seed=0)
    print(f"squared error in the acceleration falls from {before:.2f} to {objective.value():.2f}")
    return model


def planner(model):
    @ad.function(state=2, plan=HORIZON, seed=0)
    def attempt(state, plan):
        """A noisy variant of the plan, and what it costs."""

        def step(state, torque):
            torque = np.clip(torque + NOISE * ad.normal(), -MOST_TORQUE, MOST_TORQUE)
            state = model(state, torque)
            return state, (torque, 3 * (1 - np.cos(state[0])) + 0.05 * state[1] ** 2)

        _, (torques, costs) = ad.scan(step, state, plan)
        return torques, costs.sum()

    return attempt


def main(arguments):
    attempt = planner(learn(np.random.default_rng(0)))
    state, plan, log = np.array([np.pi, 0]), np.zeros(HORIZON), []
    for _ in range(arguments.steps):
        torques, costs = attempt(state, plan, rows=arguments.samples)
        plan = ad.softmax(-costs / TEMPERATURE) @ torques
        state = pendulum(state, plan[0])
        log.append([np.cos(state[0]), plan[0]])
        plan = np.append(plan[1:], 0)
    heights, torques = np.transpose(log)
    print(f"lowest height in the last second {heights[-round(1 / DT) :].min():.3f}")

    figure, panels = plt.subplots(2, sharex=True, layout="constrained")
    for panel, series, name in zip(panels, (heights, torques), ("height", "torque"), strict=True):
        panel.plot(DT * np.arange(len(series)), series)
        panel.set_ylabel(name)
    panels[1].set_xlabel("seconds")
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--samples", type=int, default=500, help="plans tried at each step")
    parser.add_argument("--plot", default="pendulum_mppi.png")
    main(parser.parse_args())
