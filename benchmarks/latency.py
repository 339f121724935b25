"""What a control loop cares about: the cost around a kernel, its tail, and whether it drifts."""

import copy
import time

import numpy as np
from jobs import JOBS
from race import paired_ratio, race, show
from runners import ours

import autodispatch as ad


def one_row(n_calls=200_000):
    run, clock = ours.forward(JOBS["policy"]).run, time.perf_counter_ns
    run()
    samples = np.empty(n_calls)
    for i in range(n_calls):
        start = clock()
        run()
        samples[i] = clock() - start
    median, tail = np.percentile(samples, [50, 99]) / 1e9
    yield f"policy, timed call by call: median {show(median)}, 99th percentile {show(tail)}"

    net, x = ad.mlp([1, 1]), np.ones(1, "float32")
    seconds = race({"call": lambda: net(x), "loop": lambda: None}, 1)
    yield f"a chain of one weight, which is all overhead: {show(seconds['call'] - seconds['loop'])}"


def functions_over_chains():
    """What it costs to say in a function what a chain has built in."""
    job = JOBS["replay"]
    net = ours.chain(job)

    @ad.function(x=job.widths[0], y=job.widths[-1])
    def error(x, y):
        return np.mean((net(x) - y) ** 2)

    as_loss = ad.function(output=job.widths[-1], y=job.widths[-1])(
        lambda output, y: np.mean((output - y) ** 2)
    )
    x, y = job.x, job.y
    for name, run in {
        "an objective": lambda: error.mean(x, y).value_and_grad(),
        "loss=": lambda: net.value_and_grad(x, y, loss=as_loss),
    }.items():
        ratio = paired_ratio(run, lambda: net.value_and_grad(x, y))
        yield f"replay as {name} / the built-in loss: {ratio:.3f} (at most 1.05)"

    job = JOBS["policy"]
    policy, row = ours.chain(job), job.x
    act = ad.function(obs=job.widths[0])(lambda obs: policy(obs))
    seconds = race({"function": lambda: act(row), "chain": lambda: policy(row)}, 2)
    extra = 1e6 * (seconds["function"] - seconds["chain"])
    yield f"policy called through a function: {extra:.2f} us more (at most 0.3)"


def long_training(n_steps=100_000):
    """L2 shrinks the weights of dead units, and Adam's moments with them, towards denormals."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(32, 8)).astype("float32"), rng.normal(size=(32, 1)).astype("float32")
    young, penalty = ad.mlp([8, 64, 64, 1], seed=0), ad.Penalty(l2=1e-2)
    young.weights = [(w, b - 100 * (np.arange(len(b)) % 2)) for w, b in young.weights]
    old, optimizer = young.copy(), ad.Adam()
    old.fit(x, y, optimizer=optimizer, epochs=n_steps, penalty=penalty)

    def steps(net, state):
        def run():
            trial, moments = net.copy(), copy.copy(state)
            for _ in range(5):
                trial.step(x, y, moments, penalty=penalty)

        return run

    fresh = ad.Adam()
    young.step(x, y, fresh, penalty=penalty)
    tiny = np.mean(abs(old.params) < 1e-30)
    for route in ("numba", "numpy"):
        with ad.use(route):
            ratio = paired_ratio(steps(old, optimizer), steps(young, fresh), 100)
        yield (
            f"{route}: step {n_steps:,} / the first steps = {ratio:.2f} (at most 1.1), "
            f"with {tiny:.0%} of the weights under 1e-30"
        )
