"""Proximal policy optimisation (Schulman and others, 2017) on Gymnasium's Pendulum-v1."""

import argparse

import gymnasium as gym
import numpy as np

import autodispatch as ad

DISCOUNT, TRACE_DECAY, CLIP = 0.9, 0.95, 0.2
EPISODES, LENGTH = 10, 200  # For each round of updates. The time limit ends every episode.


class Agent:
    def __init__(self, seed):
        actor = ad.mlp([3, 64, 64, 1], "tanh", seed=2 * seed)
        critic = ad.mlp([3, 64, 64, 1], "tanh", seed=2 * seed + 1)
        log_std = ad.Parameter([0.0])

        def log_prob(obs, action):
            return np.sum(-0.5 * ((action - actor(obs)) / np.exp(log_std)) ** 2 - log_std)

        @ad.function(obs=3, seed=seed)
        def explore(obs):
            action = actor(obs) + np.exp(log_std) * ad.normal(1)
            return action, log_prob(obs, action)

        @ad.function(obs=3, action=1, old_log_prob=(), advantage=(), target=())
        def loss(obs, action, old_log_prob, advantage, target):
            ratio = np.exp(log_prob(obs, action) - old_log_prob)
            gain = np.minimum(ratio * advantage, np.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
            return 0.5 * (critic(obs)[0] - target) ** 2 - gain

        self.greedy, self.critic, self.explore, self.loss = actor, critic, explore, loss
        self.optimizer, self.seed = ad.Adam(1e-3, clip_norm=0.5), seed

    def update(self, obs, action, log_prob, reward):
        """Each is (episodes, steps, ...), and `obs` has one step more."""
        value = self.critic(obs)[..., 0]
        advantage = reward / 10 + DISCOUNT * value[:, 1:] - value[:, :-1]
        for step in reversed(range(LENGTH - 1)):
            advantage[:, step] += DISCOUNT * TRACE_DECAY * advantage[:, step + 1]
        standardised = (advantage - advantage.mean()) / advantage.std()
        loss = self.loss.mean(
            obs[:, :-1], action, log_prob, standardised, advantage + value[:, :-1]
        )
        loss.fit(self.loss, optimizer=self.optimizer, epochs=10, batch_size=64, seed=self.seed)


def episode(env, policy, seed):
    """Observations, actions, their log densities, and rewards."""
    observations, steps = [env.reset(seed=seed)[0]], []
    for _ in range(LENGTH):
        action, log_prob = policy(observations[-1])
        obs, reward, *_ = env.step(action)
        observations.append(obs)
        steps.append((action, log_prob, reward))
    return observations, *zip(*steps, strict=True)


def greedy_return(agent, env, episodes=20):
    """The mean over episodes whose starts are always the same."""
    runs = (episode(env, lambda obs: (agent.greedy(obs), 0), 1000 + i) for i in range(episodes))
    return np.mean([sum(rewards) for *_, rewards in runs])


def train(seed, rounds):
    agent, rng, env = Agent(seed), np.random.default_rng(seed), gym.make("Pendulum-v1")
    for done in range(1, rounds + 1):
        runs = [episode(env, agent.explore, int(rng.integers(2**31))) for _ in range(EPISODES)]
        agent.update(*map(np.float32, zip(*runs, strict=True)))
        if done % 10 == 0 or done == rounds:
            steps = done * EPISODES * LENGTH
            print(f"step {steps:>7,}: greedy return {greedy_return(agent, env):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=50)
    train(**vars(parser.parse_args()))
