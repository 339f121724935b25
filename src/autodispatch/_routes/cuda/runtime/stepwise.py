"""The plans of `cupy`: the array interpreter, on CuPy arrays and cuBLAS."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from autodispatch._ir.problem import Problem
from autodispatch._ir.program import Program
from autodispatch._routes.arrays.interpreter import Interpreter
from autodispatch._routes.arrays.script import Script
from autodispatch._routes.cuda.plan.rewrite import for_threads
from autodispatch._routes.cuda.runtime import gemm, reductions
from autodispatch._routes.cuda.runtime.elementwise import Elementwise
from autodispatch._routes.cuda.runtime.session import session
from autodispatch._routes.cuda.runtime.staging import Transfer, device_for, manifests
from autodispatch._routes.places import Array


@lru_cache(maxsize=256)
def script_for(program: Program) -> Script:
    return Script(for_threads(program), Elementwise)


class DeviceInterpreter(Interpreter):
    def __init__(self, script: Script, problem: Problem, transfer: Transfer) -> None:
        manifest, arrays = transfer.manifest, []
        for index, operand in enumerate(script.program.operands):
            slots, rows, width = problem.shape(operand)
            rows = manifest.window_rows if index in manifest.windowed else rows
            pointer = transfer.pointers[index]
            arrays.append(cupy.ndarray((slots, rows, width), operand.dtype, pointer))
        super().__init__(script, problem, cupy, arrays)
        self._transfer = transfer

    def _windows(self) -> Iterable[range]:
        windowed = [self.program.operands[index] for index in self._transfer.manifest.windowed]
        for window in self._transfer.windows() if windowed else super()._windows():
            self.origins = dict.fromkeys(windowed, window.start)
            yield window

    def _reduce(self, op: str, array: Array, axis: int) -> Array:
        return reductions.reduce(op, array, axis)

    def _any(self, flags: Array) -> bool:
        return bool(self._reduce("max", flags.ravel(), 0) if flags.ndim else flags)

    def _multiply(self, a: Array, b: Array) -> Array:
        out = cupy.empty((max(len(a), len(b)), a.shape[1], b.shape[2]), a.dtype)
        gemm.multiply_into(out, a, b, overwrite=True)
        return out

    def _multiply_into(self, out: Array, a: Array, b: Array, overwrite: bool) -> None:
        gemm.multiply_into(out, a, b, overwrite)


class StepwisePlan:
    def __init__(self, problem: Problem, scratch_bytes: int) -> None:
        self._problem, self._scratch_bytes = problem, scratch_bytes
        self._manifests = manifests(problem, scratch_bytes)
        self._script = script_for(problem.task.program)

    def __call__(self, *args: Any) -> None:
        n_operands = len(self._script.program.operands)
        arrays = args[:n_operands]
        with session(device_for(arrays)) as station, np.errstate(all="ignore"):
            transfer = Transfer(station, self._manifests, arrays)
            transfer.send()
            interpreter = DeviceInterpreter(self._script, self._problem, transfer)
            interpreter.run(self._scratch_bytes, *args[n_operands:])
            transfer.fetch()
            transfer.complete()
