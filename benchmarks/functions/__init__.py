"""Jobs written as functions. Each module has one job, as it would be written in each library.

A module's `ENTRANTS` maps names to functions of the job's sizes, which give a `Runner`. A peer is
imported only when it runs, so that a job can also time the start of a process.
"""

from importlib import import_module
from typing import NamedTuple


class FunctionJob(NamedTuple):
    kind: str
    sizes: tuple
    target: float

    @property
    def module(self):
        return import_module(f"functions.{self.kind}")


FUNCTION_JOBS = {
    "sac": FunctionJob("sac", (3, 1, 64, 100), target=3),
    "pinn": FunctionJob("pinn", ((2, *[20] * 8, 1), 10_000), target=5),
    "hessian": FunctionJob("hessian", ((6, 64, 64, 4), 30), target=2),
    "residual": FunctionJob("residual", (8, 32, 2, 2048, 64, 4), target=2.5),
    "rollout": FunctionJob("rollout", (4, 1, 64, 1000, 30), target=2),
    "recurrent": FunctionJob("recurrent", (3, 32, 32, 50), target=3),
    "ude": FunctionJob("ude", ((2, 5, 5, 5, 2), 21), target=6),
    "sac-odd": FunctionJob("sac", (11, 3, 75, 93), target=3),
    "pinn-odd": FunctionJob("pinn", ((2, *[27] * 5, 1), 9001), target=5),
    "hessian-odd": FunctionJob("hessian", ((5, 57, 71, 3), 37), target=2),
    "residual-odd": FunctionJob("residual", (7, 35, 3, 1770, 59, 4), target=2.5),
    "rollout-odd": FunctionJob("rollout", (5, 2, 57, 901, 23), target=2),
    "recurrent-odd": FunctionJob("recurrent", (5, 29, 37, 43), target=3),
    "ude-odd": FunctionJob("ude", ((2, 7, 9, 2), 17), target=6),
}
