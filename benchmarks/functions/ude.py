"""Loss and gradient of du/dt = rates * u + net(u), against one observed series."""

import numpy as np

from functions.common import answered, apply, jitted, layers, mlp

RATES, END, TOLERANCE, MOST_STEPS = np.array([0.3, -0.8], "float32"), 5.0, 1e-6, 128


def series(n_times):
    ts = np.linspace(0, END, n_times)
    return ts, 2 + np.column_stack([np.cos(ts), np.sin(ts)]).astype("float32")


def ours(widths, n_times, dtype="float32", tolerance=TOLERANCE):
    import autodispatch as ad

    net = ad.mlp(widths, "tanh", dtype=dtype)
    net.params = mlp(widths, "tanh").params
    slope = ad.function(u=2)(lambda u: RATES * u + net(u))
    ode, (ts, observed) = ad.NeuralODE(slope, rtol=tolerance, atol=tolerance), series(n_times)
    return answered(lambda: ode.value_and_grad(ts, observed))


def converged(*sizes):
    """With no solver error to speak of, by which to judge every library's."""
    return ours(*sizes, "float64", 1e-11).answer()


def with_diffrax(widths, n_times):
    import diffrax
    import jax

    ts, observed = series(n_times)

    def loss(params, observed):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, p: RATES * u + apply(p, jax.numpy.tanh, u)),
            diffrax.Tsit5(),
            t0=0.0,
            t1=END,
            dt0=None,
            y0=observed[0],
            args=params,
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(rtol=TOLERANCE, atol=TOLERANCE),
            max_steps=MOST_STEPS,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=MOST_STEPS),
        )
        return jax.numpy.square(solution.ys - observed).mean()

    return jitted(jax.value_and_grad(loss), layers(widths), observed)


ENTRANTS = {"autodispatch": ours, "jax": with_diffrax}
