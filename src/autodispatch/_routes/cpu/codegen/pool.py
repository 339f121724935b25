"""The pool of threads, and the floating-point mode that they run in."""

import os
import sys
from typing import Any

from autodispatch._routes.cpu.abi import Frame, Header, Pool, Worker
from autodispatch._routes.cpu.codegen.code import (
    ADDRESS,
    I32,
    VOID,
    WORD,
    Code,
    Index,
    Int,
    Pointer,
    Value,
)
from autodispatch._routes.machine import Target

#: A worker parks after this many spins, 60 to 300 microseconds: enough to bridge a training step.
#: It never yields instead, which would hand whole time slices to any thread that spins beside it.
_SPINS_BEFORE_PARKING = 4096
#: A caller that waits for a worker does yield, in case that worker needs its core.
_SPINS_BEFORE_YIELDING = 256
#: In ticks of the processor's clock: about 40 microseconds, 5 ms and 50 ms.
_FRESH_CREDIT, _MOST_CREDIT, _MOST_DEBT = 1 << 17, 1 << 24, 1 << 27
#: Callers do without a pool that is in debt, for this many times as long as it owes.
_PENANCE = 16
#: A job that outlasts a time slice gains even from a worker that has to share its core.
_TIME_SLICE_NANOSECONDS = 4_000_000
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
_CPU_SET_BYTES = 128
_X86_FLUSH_TO_ZERO, _ARM_FLUSH_TO_ZERO = 0x8040, 1 << 24


class PoolWriter:
    def __init__(self, target: Target, module: Any, prefix: str) -> None:
        self.target, self.module, self.prefix = target, module, prefix
        self.set_mode = self._define_set_mode()
        self.flush_to_zero = self._define_flush_to_zero()
        self.claim = self._define_claim()
        self.fork = self._define_fork()
        self._define_serve()

    def function(self, name: str, arguments: list[Any], result: Any = VOID) -> Code:
        return Code(self.module, self.prefix + name, arguments, result, exported=True)

    def _define_set_mode(self) -> Code:
        """set_mode(mode): write the thread's floating-point control register."""
        code = self.function("set_mode", [WORD])
        (mode,) = code.arguments
        if self.target.is_x86:
            slot = code.stack(WORD)
            slot[0] = mode
            code.call("llvm.x86.sse.ldmxcsr", slot)
        elif self.target.is_arm:
            code.call("llvm.aarch64.set.fpcr", mode)
        code.builder.ret_void()
        return code

    def _define_flush_to_zero(self) -> Code:
        """flush_to_zero() -> the mode before. Denormals can cost a hundred cycles each."""
        code = self.function("flush_to_zero", [], WORD)
        slot = code.stack(WORD)
        slot[0] = 0
        if self.target.is_x86:
            code.call("llvm.x86.sse.stmxcsr", slot)
        elif self.target.is_arm:
            slot.store(code.call("llvm.aarch64.get.fpcr", result=WORD))
        mode = Int(code, code.builder.zext(slot.load(I32), WORD))
        code.call(
            self.set_mode, mode | (_X86_FLUSH_TO_ZERO if self.target.is_x86 else _ARM_FLUSH_TO_ZERO)
        )
        code.builder.ret(mode.value)
        return code

    def _relax(self, code: Code, n_spins: Pointer) -> None:
        """One turn of a wait."""
        if self.target.is_x86:
            code.call("llvm.x86.sse2.pause")
        elif self.target.is_arm:
            code.call("llvm.aarch64.isb", I32(15))
        n_spins[0] += 1

    def _ticks(self, code: Code) -> Int:
        """Other processors may trap on this counter. With no time, their pools run up no debt."""
        if not self.target.is_x86:
            return code.integer(0)
        return Int(code, code.call("llvm.readcyclecounter", result=WORD))

    @staticmethod
    def _has_work(claim: Int, thread: Index) -> Any:
        return claim.code.builder.and_((claim & 0xFFFFFFFF) > 0, (claim >> 32) > thread)

    def _define_claim(self) -> Code:
        """claim(pool, thread): run tasks until none is left.

        The job's other words are read only while a claim is held, when the job cannot end.
        """
        code = Code(self.module, "claim", [ADDRESS, WORD])
        pool, thread = code.arguments
        with code.forever() as proceed_if:
            claim = (pool + Pool.CLAIM).watch()
            proceed_if(self._has_work(claim, thread))
            with code.when((pool + Pool.CLAIM).replace(claim, claim - 1)):
                index = pool[Pool.N_TASKS] - (claim & 0xFFFFFFFF)
                began = self._ticks(code)
                code.call(pool.follow(Pool.TASK), pool.follow(Pool.FRAME), index, thread)
                with code.when(thread > 0):
                    (pool + Pool.HELP).atomically("add", self._ticks(code) - began)
                (pool + Pool.N_DONE).atomically("add", 1)
        code.builder.ret_void()
        return code

    def _define_fork(self) -> Code:
        """fork(pool, n_threads, task, frame, n_tasks): return when all the tasks have run.

        The caller is thread 0. It runs them all itself, which changes no result, if the pool is in
        use or has lately cost more than it saved. On a busy machine it does: a worker that loses
        its core in the middle of a task keeps the caller waiting for milliseconds.
        """
        code = self.function("fork", [ADDRESS, WORD, ADDRESS, ADDRESS, WORD])
        builder, (pool, n_threads, task, frame, n_tasks) = code.builder, code.arguments

        def run_alone() -> None:
            with code.each(0, n_tasks) as index:
                code.call(task, frame, index, 0)

        with code.when(n_threads > 1), code.when((pool + Pool.BUSY).replace(0, 1)):
            credit, began = pool[Pool.CREDIT], self._ticks(code)
            goes_alone = builder.and_(credit < 0, _is_brief(task, frame))
            with builder.if_else(goes_alone) as (alone, together):
                with alone:
                    run_alone()
                    left = credit + (self._ticks(code) - began).at_least(0) // _PENANCE
                    pool[Pool.CREDIT] = left
                    with code.when(left >= 0):
                        pool[Pool.CREDIT] = _FRESH_CREDIT
                with together:
                    self._post(*code.arguments)
                    code.call(self.claim, pool, 0)
                    worked = self._ticks(code) - began
                    self._wait(pool, n_tasks)
                    waited = self._ticks(code) - began - worked
                    # The time of a thread that lost its core is no measure of the tasks.
                    saved = pool[Pool.HELP].at_most(worked * (n_threads - 1))
                    balance = credit + saved - waited
                    pool[Pool.CREDIT] = balance.at_most(_MOST_CREDIT).at_least(-_MOST_DEBT)
            (pool + Pool.BUSY).atomically("xchg", 0)
            code.builder.ret_void()
        run_alone()
        code.builder.ret_void()
        return code

    @staticmethod
    def _post(pool: Pointer, n_threads: Int, task: Pointer, frame: Pointer, n_tasks: Int) -> None:
        code = pool.code
        pool[Pool.TASK], pool[Pool.FRAME], pool[Pool.N_TASKS] = task, frame, n_tasks
        pool[Pool.N_DONE] = pool[Pool.HELP] = 0
        (pool + Pool.CLAIM).atomically("xchg", n_threads * (1 << 32) + n_tasks)
        with code.each(1, n_threads) as thread:
            worker = pool + Pool.WORKERS + thread * Worker.SIZE
            if sys.platform == "linux":
                _keep_off_this_core(code, worker)
            parked = worker + Worker.PARKED
            with code.when(parked.watch().equals(1)), code.when(parked.replace(1, 0)):
                code.call("PyThread_release_lock", worker.follow(Worker.LOCK))

    def _wait(self, pool: Pointer, n_tasks: Int) -> None:
        """Only for tasks that a worker has begun, since the caller has claimed the rest."""
        code = pool.code
        n_spins = code.stack(WORD)
        n_spins[0] = 0
        with code.forever() as proceed_if:
            proceed_if((pool + Pool.N_DONE).watch() < n_tasks)
            self._relax(code, n_spins)
            with code.when((n_spins[0] & (_SPINS_BEFORE_YIELDING - 1)).equals(0)):
                code.call(_YIELD, result=I32)

    def _define_serve(self) -> None:
        """serve(pool, thread): a worker's whole life. Its lock is held whenever it is awake."""
        code = self.function("serve", [ADDRESS, WORD])
        pool, thread = code.arguments
        worker = pool + Pool.WORKERS + thread * Worker.SIZE
        code.call(self.flush_to_zero)
        n_spins = code.stack(WORD)
        n_spins[0] = 0
        with code.forever():
            with code.when(self._has_work((pool + Pool.CLAIM).watch(), thread)):
                code.call(self.claim, pool, thread)
                n_spins[0] = 0
            self._relax(code, n_spins)
            with code.when(n_spins[0] >= _SPINS_BEFORE_PARKING):
                (worker + Worker.PARKED).atomically("xchg", 1)
                # A job posted just before that found no one to wake, so look once more.
                with (
                    code.when(self._has_work((pool + Pool.CLAIM).watch(), thread)),
                    code.when((worker + Worker.PARKED).replace(1, 0)),
                ):
                    n_spins[0] = 0
                with code.when(n_spins[0] > 0):
                    code.call(
                        "PyThread_acquire_lock", worker.follow(Worker.LOCK), I32(1), result=I32
                    )
                    n_spins[0] = 0
        code.builder.unreachable()


def _is_brief(task: Pointer, frame: Pointer) -> Value:
    """A job is part of one iteration, unless its tasks are the whole kernel for each member."""
    header, builder = frame.follow(Frame.HEADER), frame.code.builder
    is_whole, n_iterations = (
        task.address.equals(header[Header.KERNEL]),
        frame[Frame.STOP] - frame[Frame.FIRST],
    )
    count = Int(frame.code, builder.select(is_whole, n_iterations.value, WORD(1)))
    return count * header[Header.NANOSECONDS] < _TIME_SLICE_NANOSECONDS


def _keep_off_this_core(code: Code, worker: Pointer) -> None:
    """Let the worker run wherever the caller may, except where the caller is.

    When no core is idle, as while BLAS's threads spin after a call, Linux wakes a worker on the
    caller's own core and leaves it there for a tenth of a second.
    """
    builder, thread = code.builder, worker[Worker.NATIVE_ID]
    core = Int(code, builder.sext(code.call("sched_getcpu", result=I32), WORD))
    known = builder.and_(builder.and_(core >= 0, core < 8 * _CPU_SET_BYTES), thread > 0)
    with code.when(builder.and_(known, worker[Worker.AVOIDS].differs(core + 1))):
        worker[Worker.AVOIDS], cores = core + 1, code.stack(WORD, _CPU_SET_BYTES // 8)
        status = code.call("sched_getaffinity", I32(0), _CPU_SET_BYTES, cores, result=I32)
        with code.when(builder.icmp_signed("==", status, I32(0))):
            bit = builder.shl(WORD(1), (core & 63).value)
            cores[core >> 6] &= Int(code, builder.not_(bit))
            thread_id = builder.trunc(thread.value, I32)
            code.call("sched_setaffinity", thread_id, _CPU_SET_BYTES, cores, result=I32)
