"""Soft actor-critic (Haarnoja and others, 2018) on Gymnasium's Pendulum-v1."""

import argparse

import gymnasium as gym
import numpy as np

import autodispatch as ad

DISCOUNT, TAU, BATCH, WARM_UP = 0.99, 0.005, 100, 1000
MOST_TORQUE, TARGET_ENTROPY = 2, -1


class Agent:
    """Its actions lie in (-1, 1)."""

    def __init__(self, seed):
        actor, log_alpha = ad.mlp([3, 64, 64, 2], seed=3 * seed), ad.Parameter(0.0)
        critics = ad.Ensemble(ad.mlp([4, 64, 64, 1], seed=3 * seed + i) for i in (1, 2))
        targets = critics.copy()

        def sample(obs):
            """An action, and the logarithm of its density."""
            mean, log_std = np.split(actor(obs), 2)
            log_std, noise = np.clip(log_std, -20, 2), ad.normal(1)
            action = np.tanh(mean + np.exp(log_std) * noise)
            gaussian = -0.5 * (noise**2 + np.log(2 * np.pi)) - log_std
            return action, np.sum(gaussian - np.log(1 - action**2 + 1e-6))

        @ad.function(obs=3, action=1, reward=(), after=3, seed=seed)
        def critic_loss(obs, action, reward, after):
            following, log_prob = sample(after)
            value = targets(np.concatenate([after, following])).min() - np.exp(log_alpha) * log_prob
            q = critics(np.concatenate([obs, action]))
            return np.mean((q - (reward + DISCOUNT * value)) ** 2)

        @ad.function(obs=3, seed=seed)
        def actor_loss(obs):
            """The temperature's loss rides along: each of the two holds the other's part still."""
            action, log_prob = sample(obs)
            q = critics(np.concatenate([obs, action])).min()
            tuning = -log_alpha * ad.stop_gradient(log_prob + TARGET_ENTROPY)
            return ad.stop_gradient(np.exp(log_alpha)) * log_prob - q + tuning

        self.explore = ad.function(obs=3, seed=seed)(lambda obs: sample(obs)[0])
        self.greedy = ad.function(obs=3)(lambda obs: np.tanh(actor(obs)[:1]))
        self.critic_loss, self.critics, self.targets = critic_loss, critics, targets
        self.actor_loss, self.policy = actor_loss, [actor, log_alpha]
        self.critic_optimizer, self.actor_optimizer = ad.Adam(1e-3), ad.Adam(1e-3)

    def update(self, obs, action, reward, after):
        self.critic_loss.mean(obs, action, reward, after).step(self.critic_optimizer, self.critics)
        self.actor_loss.mean(obs).step(self.actor_optimizer, self.policy)
        self.targets.blend(self.critics, TAU)


def greedy_return(agent, episodes=20):
    """The mean over episodes whose starts are always the same. Each lasts 200 steps."""
    env, total = gym.make("Pendulum-v1"), 0
    for episode in range(episodes):
        (obs, _), is_over = env.reset(seed=1000 + episode), False
        while not is_over:
            obs, reward, _, is_over, _ = env.step(MOST_TORQUE * agent.greedy(obs))
            total += reward
    return total / episodes


def train(seed, steps):
    agent, rng, env = Agent(seed), np.random.default_rng(seed), gym.make("Pendulum-v1")
    memory = [np.zeros((steps, *shape), "float32") for shape in ((3,), (1,), (), (3,))]
    obs, _ = env.reset(seed=seed)
    for step in range(1, steps + 1):
        action = agent.explore(obs) if step > WARM_UP else rng.uniform(-1, 1, 1)
        # The pendulum never terminates, so the value after a time limit counts as any other does.
        after, reward, _, is_over, _ = env.step(MOST_TORQUE * action)
        for column, value in zip(memory, (obs, action, reward, after), strict=True):
            column[step - 1] = value
        obs = env.reset()[0] if is_over else after
        if step > WARM_UP:
            rows = rng.integers(step, size=BATCH)
            agent.update(*(column[rows] for column in memory))
        if step % 2500 == 0 or step == steps:
            print(f"step {step:>6,}: greedy return {greedy_return(agent):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=15_000)
    train(**vars(parser.parse_args()))
