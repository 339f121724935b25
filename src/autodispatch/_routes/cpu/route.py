"""The `numba` and `numba-threads` routes: the same kernels, on one thread or on several."""

import sys
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from autodispatch._routes.cpu import availability
from autodispatch._routes.cpu.abi import Header
from autodispatch._routes.cpu.amounts import ESTIMATES
from autodispatch._routes.cpu.geometry import Form, geometry
from autodispatch._routes.cpu.schedule import Schedule, schedule
from autodispatch._routes.cpu.work import count_work
from autodispatch._routes.machine import Machine, target
from autodispatch._routes.protocol import CompileFailed, Device, Plan, Work
from autodispatch._spec.problem import Problem, Task

if TYPE_CHECKING:
    from autodispatch._routes.cpu.compiler import Definer, Library

#: In seconds. Under a few microseconds, keeping the GIL is kinder to other threads than competing
#: for it. Ctrl-C must not wait for long, even on a machine that is slower than the estimates.
_RELEASE_GIL_FROM, _INTERRUPTIBLE_FROM = 3e-6, 0.1


class NumbaRoute:
    device: Device = "cpu"
    estimates: Mapping[str, float] = ESTIMATES

    def __init__(self, name: str, threaded: bool) -> None:
        self.name, self._threaded = name, threaded

    def unavailable(self) -> str | None:
        return availability.known_failure()

    def check(self) -> str | None:
        return availability.failure()

    def _schedule(self, problem: Problem, machine: Machine) -> Schedule:
        return schedule(problem, machine, machine.threads if self._threaded else 1)

    def work(self, problem: Problem, machine: Machine) -> Work:
        return count_work(problem, machine.vectors, self._schedule(problem, machine))

    def plan(self, problem: Problem, machine: Machine) -> Plan:
        if reason := self.check():
            raise CompileFailed(reason)
        from autodispatch._routes.cpu.runtime import runtime

        program, plan = problem.task.program, self._schedule(problem, machine)
        launches = problem.steps if program.repeats else 1
        fixed = {
            Header.N_OPERANDS: len(program.operands),
            Header.RELEASES_GIL: launches * plan.seconds > _RELEASE_GIL_FROM,
            Header.ROWS: problem.rows,
            Header.MEMBERS: problem.members,
            Header.MEMBER_THREADS: plan.member_threads,
            Header.SLABS: plan.slabs,
            Header.SLAB_THREADS: plan.slab_threads,
            Header.WORKSPACE_BYTES: plan.workspace_bytes,
        }
        words = [fixed.get(word, 0) for word in Header if word is not Header.OPERANDS]
        for operand in program.operands:
            words += [*problem.shape(operand)[:2], *problem.strides(operand)]
        library = _kernel(problem.task, plan.geometry.body.form)
        return runtime().plan(library, words, plan.seconds > _INTERRUPTIBLE_FROM)


@lru_cache(maxsize=256)
def _kernel(task: Task, form: Form) -> "Library":
    from autodispatch._routes.cpu import compiler

    def definer() -> "Definer":
        from autodispatch._routes.cpu.codegen.kernel import define_kernel

        layout = geometry(task.program, target().vectors, form)
        return partial(define_kernel, task.program, layout, target())

    source = Path(str(sys.modules[type(task).__module__].__file__))
    return compiler.load(f"{task!r}, {form.name}", definer, source)
