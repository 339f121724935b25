"""One update of Soft Actor-Critic: the twin critics, the actor and temperature, and the targets.

The libraries draw different noise, so they are compared with its `spread` at 0.
"""

import numpy as np
from jobs import Runner, flatten

from functions.common import apply, layers, mlp, normal

DISCOUNT, TAU, LOG_ROOT_TWO_PI = 0.99, 0.005, 0.9189385


def transitions(n_obs, n_act, rows):
    obs, action, after = normal(1, rows, n_obs), normal(2, rows, n_act), normal(3, rows, n_obs)
    return obs, np.tanh(action), normal(4, rows), after, np.zeros(rows, "float32")


def squashed(xp, outputs, noise):
    """An action, and the logarithm of its density."""
    mean, log_std = xp.split(outputs, 2, -1)
    log_std = xp.clip(log_std, -20, 2)
    action = xp.tanh(mean + xp.exp(log_std) * noise)
    terms = 0.5 * noise**2 + log_std + LOG_ROOT_TWO_PI + xp.log(1 - action**2 + 1e-6)
    return action, -terms.sum(-1)


def ours(n_obs, n_act, width, rows, spread):
    import autodispatch as ad

    actor, log_alpha = mlp([n_obs, width, width, 2 * n_act], "relu"), ad.Parameter(0.0)
    critics = ad.Ensemble(mlp([n_obs + n_act, width, width, 1], "relu", seed) for seed in (1, 2))
    targets, policy = critics.copy(), [actor, log_alpha]

    @ad.function(obs=n_obs, action=n_act, reward=(), after=n_obs, done=())
    def critic_loss(obs, action, reward, after, done):
        following, log_prob = squashed(np, actor(after), spread * ad.normal(n_act))
        value = targets(np.concatenate([after, following])).min() - np.exp(log_alpha) * log_prob
        goal = reward + DISCOUNT * (1 - done) * value
        return np.sum((critics(np.concatenate([obs, action])) - goal) ** 2)

    @ad.function(obs=n_obs)
    def actor_loss(obs):
        action, log_prob = squashed(np, actor(obs), spread * ad.normal(n_act))
        worth = critics(np.concatenate([obs, action])).min()
        entropy_gap = ad.stop_gradient(log_prob - n_act)
        return np.exp(ad.stop_gradient(log_alpha)) * log_prob - worth - log_alpha * entropy_gap

    batch, for_critics, for_policy = transitions(n_obs, n_act, rows), ad.Adam(), ad.Adam()

    def update():
        critic_loss.mean(*batch).step(for_critics, wrt=critics)
        actor_loss.mean(batch[0]).step(for_policy, wrt=policy)
        targets.blend(critics, TAU)

    return update, lambda: flatten(critics.params, targets.params, actor.params, log_alpha.params)


def with_jax(n_obs, n_act, width, rows, spread):
    import jax
    import jax.numpy as jnp
    import optax

    adam, fixed = optax.adam(1e-3), jax.lax.stop_gradient

    def act(actor, obs, key):
        noise = spread * jax.random.normal(key, (rows, n_act))
        return squashed(jnp, apply(actor, jax.nn.relu, obs), noise)

    def worths(critics, obs, action):
        joined = jnp.concatenate([obs, action], 1)
        return jnp.concatenate([apply(critic, jax.nn.relu, joined) for critic in critics], 1)

    def critic_loss(critics, targets, policy, key, obs, action, reward, after, done):
        following, log_prob = act(policy[0], after, key)
        value = worths(targets, after, following).min(1) - jnp.exp(policy[1]) * log_prob
        goal = reward + DISCOUNT * (1 - done) * value
        return jnp.square(worths(critics, obs, action) - goal[:, None]).sum(1).mean()

    def actor_loss(policy, critics, key, obs):
        (action, log_prob), log_alpha = act(policy[0], obs, key), policy[1]
        worth, entropy_gap = worths(critics, obs, action).min(1), fixed(log_prob - n_act)
        return jnp.mean(jnp.exp(fixed(log_alpha)) * log_prob - worth - log_alpha * entropy_gap)

    def descend(loss, params, moments, *arguments):
        updates, moments = adam.update(jax.grad(loss)(params, *arguments), moments)
        return optax.apply_updates(params, updates), moments

    def advance(state, batch):
        key, critics, targets, policy, for_critics, for_policy = state
        key, first, second = jax.random.split(key, 3)
        critics, for_critics = descend(
            critic_loss, critics, for_critics, targets, policy, first, *batch
        )
        policy, for_policy = descend(actor_loss, policy, for_policy, critics, second, batch[0])
        targets = optax.incremental_update(critics, targets, TAU)
        return key, critics, targets, policy, for_critics, for_policy

    critics = [layers([n_obs + n_act, width, width, 1], seed) for seed in (1, 2)]
    policy = layers([n_obs, width, width, 2 * n_act]), np.float32(0)
    start = jax.random.PRNGKey(0), critics, critics, policy, adam.init(critics), adam.init(policy)
    state, batch = jax.tree.map(jnp.array, (start, transitions(n_obs, n_act, rows)))
    compiled = jax.jit(advance, donate_argnums=0)

    def update():
        nonlocal state
        state = compiled(state, batch)
        state[0].block_until_ready()

    return update, lambda: flatten(*jax.tree.leaves(state[1:4]))


def entrant(agent):
    def make(*sizes):
        def answer():
            update, params = agent(*sizes, spread=0)
            before = params()
            for _ in range(20):
                update()
            return params() - before

        return Runner(agent(*sizes, spread=1)[0], answer)

    return make


ENTRANTS = {"autodispatch": entrant(ours), "jax": entrant(with_jax)}
