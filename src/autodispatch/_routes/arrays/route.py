"""The `numpy` route."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from autodispatch._routes.arrays.blas import blas_threads
from autodispatch._routes.arrays.interpreter import Interpreter
from autodispatch._routes.arrays.script import Script
from autodispatch._routes.census import census
from autodispatch._routes.machine import Machine
from autodispatch._routes.protocol import Device, Plan, Work
from autodispatch._spec.problem import ITEMSIZE, Problem
from autodispatch._spec.program import Program

#: Larger chunks only push tiles out of the caches, and delay Ctrl-C.
_CHUNK_BYTES = 32 << 20
_script = lru_cache(maxsize=256)(Script)


def array_work(problem: Problem, workspace_bytes: int) -> Work:
    """The work of the interpreter, on any device. Sizes count float32 elements."""
    program: Program = problem.task.program
    body, finish = census(program)
    size = ITEMSIZE[program.dtype] / 4
    members, steps = problem.members, problem.steps
    rows = problem.rows * members * steps * size
    tile_bytes = problem.rows * members * _script(program).bytes_per_row
    chunks = max(1, math.ceil(tile_bytes / workspace_bytes))
    passes = max(chunks, members) * steps * size
    weights = sum(runs * matrix.n_in * matrix.n_out for matrix, runs in body.matrices)
    return {
        "call": 1,
        "statements": steps * (chunks * body.statements + finish.statements),
        "operations": steps * (chunks * body.operations + finish.operations),
        "products": members * steps * sum(runs for _, runs in body.matrices),
        "multiply_adds": rows * weights,
        "weights": passes * weights,
        "activations": rows * sum(runs * (m.n_in + m.n_out) for m, runs in body.matrices),
        "arithmetic": rows * (body.arithmetic + body.moved)
        + members * steps * size * finish.arithmetic,
        "functions": rows * body.functions + members * steps * size * finish.functions,
    }


class NumpyRoute:
    name = "numpy"
    device: Device = "cpu"
    estimates: Mapping[str, float] = {
        "call": 1e-5,
        "statements": 5e-6,
        "operations": 2e-6,
        "products": 1e-6,
        "multiply_adds": 2.4e-11,
        "weights": 3e-10,
        "activations": 4e-10,
        "arithmetic": 5e-10,
        "functions": 1.5e-9,
    }

    def unavailable(self) -> None:
        return None

    def work(self, problem: Problem, machine: Machine) -> Work:
        work = array_work(problem, min(machine.workspace_bytes, _CHUNK_BYTES))
        work["multiply_adds"] /= machine.threads
        return work

    def plan(self, problem: Problem, machine: Machine) -> Plan:
        script = _script(problem.task.program)
        n_operands = len(script.program.operands)
        workspace_bytes = min(machine.workspace_bytes, _CHUNK_BYTES)
        threads = blas_threads(machine.threads)

        def run(*args: Any) -> None:
            with np.errstate(all="ignore"), threads:
                interpreter = Interpreter(script, problem, np, args[:n_operands])
                interpreter.run(workspace_bytes, *args[n_operands:])

        return run
