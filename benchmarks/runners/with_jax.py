"""JAX, with each job as one compiled function: a whole fit is one scan. ODEs use diffrax."""

import jax
import jax.numpy as jnp
from jobs import ATOL, RTOL, Runner, flatten

ACTIVATE = {"relu": jax.nn.relu, "tanh": jnp.tanh, "identity": lambda z: z}
MOST_STEPS = 256


def network(job):
    jax.config.update("jax_enable_x64", job.dtype == "float64")

    def apply(params, h):
        *hidden, (last_w, last_b) = params
        for w, b in hidden:
            h = ACTIVATE[job.activation](h @ w + b)
        return h @ last_w + last_b

    return apply


def runner(function, *arguments, pick=lambda leaf: leaf):
    """The function returns a pair, all of which is ready when its first item is."""
    compiled, arguments = jax.jit(function), jax.device_put(arguments, jax.devices("cpu")[0])
    return Runner(
        lambda: compiled(*arguments)[0].block_until_ready(),
        lambda: flatten(*map(pick, jax.tree.leaves(compiled(*arguments)))),
    )


def forward(job):
    net = network(job)
    return runner(lambda params, x: (net(params, x), ()), job.weights, job.x)


def gradient(job):
    net = network(job)

    def loss(params, x, y):
        value = jnp.mean(jnp.square(net(params, x) - y))
        return value + job.l2 / 2 * sum(jnp.sum(w * w) for w, _ in params) if job.l2 else value

    return runner(jax.value_and_grad(loss), job.weights, job.x, job.y)


def training(job):
    import optax

    net, adam = network(job), optax.adam(1e-3)
    terms = optax.softmax_cross_entropy_with_integer_labels if job.classes else optax.squared_error

    def step(state, batch):
        params, moments = state
        grads = jax.grad(lambda p: terms(net(p, batch[0]), batch[1]).mean())(params)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), None

    def fit(params, batches):
        def epoch(state, _):
            return jax.lax.scan(step, state, batches)

        state, _ = jax.lax.scan(epoch, (params, adam.init(params)), length=job.epochs)
        return jax.tree.leaves(state[0])

    batches = [array.reshape(-1, job.batch, *array.shape[1:]) for array in (job.x, job.y)]
    if not job.members:
        return runner(fit, job.weights, batches)
    stacked = jax.tree.map(lambda array: jnp.stack([array] * job.members), job.weights)
    return runner(jax.vmap(fit, (0, None)), stacked, batches, pick=lambda leaf: leaf[-1])


def ode(job):
    import diffrax

    net = network(job)

    def solve(params, u0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, p: net(p, u)),
            diffrax.Tsit5(),
            t0=float(job.ts[0]),
            t1=float(job.ts[-1]),
            dt0=None,
            y0=u0,
            args=params,
            saveat=diffrax.SaveAt(ts=job.ts),
            stepsize_controller=diffrax.PIDController(rtol=RTOL, atol=ATOL),
            max_steps=MOST_STEPS,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=MOST_STEPS),
        ).ys

    def loss(params, observed):
        solver = solve if job.rows == 1 else jax.vmap(solve, (None, 0), 1)
        return jnp.mean(jnp.square(solver(params, observed[0]) - observed))

    return runner(jax.value_and_grad(loss), job.weights, job.observed)
