"""Deep Q-learning on a cart-pole: one-row actions, masked Huber updates and a target network."""

import math

import numpy as np

import autodispatch as ad

MOST_STEPS, GOAL = 200, 195
DISCOUNT, BATCH, MEMORY = 0.99, 64, 50_000


class CartPole:
    """The system of Barto, Sutton and Anderson (1983), stepped every 20 ms."""

    def __init__(self, rng):
        self.state = rng.uniform(-0.05, 0.05, 4).astype("float32")

    def push(self, action):
        """Push left (0) or right (1). Returns whether the pole or the cart is now out of bounds."""
        _, velocity, angle, spin = self.state.tolist()
        gravity, pole, total, length = 9.8, 0.1, 1.1, 0.5
        sin, cos = math.sin(angle), math.cos(angle)
        force = ((10 if action else -10) + pole * length * spin**2 * sin) / total
        twist = (gravity * sin - cos * force) / (length * (4 / 3 - pole * cos**2 / total))
        acceleration = force - pole * length * twist * cos / total
        self.state = self.state + np.float32(0.02) * np.float32(
            [velocity, acceleration, spin, twist]
        )
        return abs(self.state[0]) > 2.4 or abs(self.state[2]) > math.radians(12)


def score(policy, rng, episodes=10):
    """How many steps the greedy policy lasts, on average."""
    steps = 0
    for _ in range(episodes):
        cart = CartPole(rng)
        for _ in range(MOST_STEPS):
            steps += 1
            if cart.push(policy(cart.state).argmax()):
                break
    return steps / episodes


def train(seed=0):
    rng = np.random.default_rng(seed)
    hidden = ad.mlp([4, 64, 64, 2], seed=seed).layers
    policy = ad.Chain(ad.Scale([0.5, 1, 5, 1], 0), *hidden)
    target, optimizer = policy.copy(), ad.Adam(1e-3, clip_norm=10)
    before, after = np.zeros((2, MEMORY, 4), "float32")
    taken, alive = np.zeros((MEMORY, 2), "float32"), np.zeros((MEMORY, 1), "float32")
    cart, age = CartPole(rng), 0

    for step in range(MEMORY):
        explore = rng.random() < max(0.05, 1 - step / 3000)
        action = rng.integers(2) if explore else policy(cart.state).argmax()
        before[step], taken[step, action] = cart.state, 1
        fallen = cart.push(action)
        after[step], alive[step], age = cart.state, not fallen, age + 1
        if fallen or age == MOST_STEPS:
            cart, age = CartPole(rng), 0
        if step < BATCH:
            continue

        rows = rng.integers(step + 1, size=BATCH)
        value = 1 + DISCOUNT * alive[rows] * target(after[rows]).max(axis=1, keepdims=True)
        # Only the action that was taken has a target, so the other has weight 0.
        policy.step(before[rows], value.repeat(2, 1), optimizer, loss="huber", weight=taken[rows])
        target.blend(policy, 0.01)
        if step % 1000 == 0:
            lasted = score(policy, rng)
            print(f"step {step:>6,}: balances for {lasted:.0f} steps")
            if lasted >= GOAL:
                break
    return policy


if __name__ == "__main__":
    print(f"final score {score(train(), np.random.default_rng(1), 50):.0f} of {MOST_STEPS}")
