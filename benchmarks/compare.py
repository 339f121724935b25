"""Races autodispatch against every peer that can do a job, having checked that they agree."""

from dataclasses import dataclass
from importlib import import_module

import numpy as np
from race import race
from runners import ours

import autodispatch as ad

PEERS = ["numpy", "torch", "jax", "onnxruntime", "sklearn"]
#: Of the largest value. Training amplifies rounding at each kink, and solvers differ by design.
TOLERANCES = {"forward": 1e-4, "gradient": 1e-3, "training": 2e-2, "ode": 1e-1}


@dataclass
class Result:
    route: str
    seconds: dict
    #: For an ODE, each library's error in the loss and gradient against a converged solve.
    errors: dict

    @property
    def peer(self):
        on_cpu = (name for name in self.seconds if name != "torch-cuda")
        return min((name for name in on_cpu if name.split("-")[0] in PEERS), key=self.seconds.get)

    @property
    def ratio(self):
        return self.seconds[self.peer] / self.seconds["autodispatch"]


def runners(job):
    found = {"autodispatch": getattr(ours, job.kind)(job)}
    for peer in PEERS:
        make = getattr(import_module(f"runners.with_{peer}"), job.kind, None)
        found[peer] = make and make(job)
    for route in {"cupy-fused", "cupy"} & set(ad.routes()):
        runner = ours.on_gpu(job, route)
        try:
            runner.run()
        except ad.RouteError:
            continue
        found[route] = runner
    with_torch = import_module("runners.with_torch")
    if with_torch.torch.cuda.is_available():
        found["torch-cuda"] = getattr(with_torch, job.kind)(job, "cuda")
    return {name: runner for name, runner in found.items() if runner}


def contest(entrants, reference, tolerance, seconds, extra=None):
    """`reference` is the right answer, or the name of the entrant that is trusted to give it."""
    with ad.trace() as calls:
        entrants["autodispatch"].run()
    answers = {name: each.answer() for name, each in entrants.items() if each.answer}
    is_exact = not isinstance(reference, str)
    reference = reference if is_exact else answers[reference]
    errors = {name: abs(a - reference).max() / abs(reference).max() for name, a in answers.items()}
    if not all(error <= tolerance for error in errors.values()):
        raise SystemExit(f"the libraries disagree: {errors}")
    times = race({**{name: each.run for name, each in entrants.items()}, **(extra or {})}, seconds)
    norms = {
        name: np.linalg.norm(a - reference) / np.linalg.norm(reference)
        for name, a in answers.items()
    }
    return Result(calls[0].route, times, norms if is_exact else {})


def compare(job, seconds, extra=None):
    reference = ours.converged_ode(job) if job.kind == "ode" else "torch"
    return contest(runners(job), reference, TOLERANCES[job.kind], seconds, extra)


def compare_function(job, seconds):
    module = job.module
    entrants = {name: make(*job.sizes) for name, make in module.ENTRANTS.items()}
    reference = module.converged(*job.sizes) if hasattr(module, "converged") else "jax"
    kind = "training" if job.kind in ("sac", "residual") else "gradient"
    return contest(entrants, reference, TOLERANCES[kind], seconds)
