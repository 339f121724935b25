"""autodispatch, through its public calls."""

import warnings
from dataclasses import replace

import numpy as np
from jobs import ATOL, RTOL, Runner, flatten

import autodispatch as ad

# An ensemble's members are alike here, so that one answer checks every library.
warnings.filterwarnings("ignore", "all members of this ensemble")


def chain(job):
    net = ad.mlp(job.widths, job.activation, dtype=job.dtype)
    net.weights = job.weights
    return net


def forward(job, put=np.asarray, get=np.asarray):
    net, x = chain(job), put(job.x)
    return Runner(lambda: net(x), lambda: flatten(get(net(x))))


def gradient(job, put=np.asarray, get=np.asarray):
    net, x, y = chain(job), put(job.x), put(job.y)
    penalty = ad.Penalty(l2=job.l2) if job.l2 else None

    def run():
        return net.value_and_grad(x, y, penalty=penalty)

    return Runner(run, lambda: flatten(*map(get, run())))


def training(job, put=np.asarray, get=np.asarray):
    start = ad.Ensemble([chain(job)] * job.members) if job.members else chain(job)
    x, y, loss = put(job.x), put(job.y), "cross_entropy" if job.classes else "mse"

    def run(shuffle=True):
        """The timed fit shuffles, which PyTorch and JAX are spared."""
        model = start.copy()
        model.fit(x, y, epochs=job.epochs, batch_size=job.batch, loss=loss, shuffle=shuffle)
        return model

    return Runner(run, lambda: np.atleast_2d(run(shuffle=False).params)[-1])


def ode(job, put=np.asarray, get=np.asarray, rtol=RTOL, atol=ATOL):
    model, observed = ad.NeuralODE(chain(job), rtol=rtol, atol=atol), put(job.observed)

    def run():
        return model.value_and_grad(job.ts, observed)

    return Runner(run, lambda: flatten(*map(get, run())))


def converged_ode(job):
    """The loss and gradient with no solver error to speak of, by which to judge every library's."""
    with ad.use("numpy"):
        return ode(replace(job, dtype="float64"), rtol=1e-9, atol=1e-11).answer()


def on_gpu(job, route):
    """The job on a GPU route, with its data resident, and the wait for the GPU timed."""
    import cupy

    def get(array):
        return array.get()

    runner = globals()[job.kind](job, cupy.asarray, get)

    def forced(call):
        with ad.use(route):
            result = call()
        cupy.cuda.get_current_stream().synchronize()
        return result

    return Runner(lambda: forced(runner.run), lambda: forced(runner.answer))
