"""The interpreter's work on NumPy and on CuPy. Sizes count float32 elements."""

import math

from autodispatch._routes.arrays.gemm import Gemm, gemms, operand_work, tile_work
from autodispatch._routes.census import census
from autodispatch._routes.machine import Gpu, Machine
from autodispatch._routes.protocol import Work
from autodispatch._spec.problem import ITEMSIZE, Problem

#: Fitted on a 2 GHz Skylake Xeon with OpenBLAS.
NUMPY_ESTIMATES = {
    "call": 1e-5,
    "statements": 5e-6,
    "operations": 2e-6,
    "products": 1e-6,
    "multiply_adds": 2.4e-11,
    "inputs": 3e-10,
    "weights": 2e-10,
    "outputs": 3e-10,
    "packing": 2e-10,
    "arithmetic": 5e-10,
    "functions": 1.5e-9,
    "uncached": 2e-10,
}
#: Guesses for a GPU of 10 TFLOP/s and 500 GB/s. None was measured.
CUPY_ESTIMATES = {
    "call": 2e-5,
    "statements": 1.5e-5,
    "multiply_adds": 6e-14,
    "thin_tiles": 2e-14,
    "small_tiles": 2e-14,
    "medium_tiles": 2e-14,
    "large_tiles": 2e-14,
    "waves": 3e-14,
    "depth": 2e-9,
    "uncached": 2e-14,
    "staging": 2e-12,
    "multiply_adds_float64": 1e-12,
    "functions_float64": 3e-11,
    "inputs": 8e-12,
    "weights": 8e-12,
    "outputs": 8e-12,
    "packing": 2e-12,
    "arithmetic": 4e-12,
    "functions": 4e-12,
}
#: Tiles beyond about this size in all leave a core's own caches.
_CACHED_BYTES = 1 << 20


class _Chunks:
    """A problem as the interpreter cuts it: `count` chunks, each of `members` by `rows`."""

    def __init__(self, problem: Problem, chunk_bytes: int, bytes_per_row: int) -> None:
        capacity, n_rows = max(1, chunk_bytes // bytes_per_row), max(1, problem.rows)
        row_chunks = math.ceil(n_rows / capacity)
        member_chunks = math.ceil(problem.members / max(1, capacity // n_rows))
        self.problem, self.program = problem, problem.task.program
        self.rows = math.ceil(n_rows / row_chunks)
        self.members = math.ceil(problem.members / member_chunks)
        self.count = row_chunks * member_chunks * problem.steps
        self.finishes = member_chunks * problem.steps
        self.size = ITEMSIZE[self.program.dtype] / 4
        passes = row_chunks * problem.members * problem.steps * self.size
        self.products: list[Gemm] = [
            (m, n, k, count * passes) for m, n, k, count in gemms(self.program, self.rows)
        ]

    def common_work(self) -> Work:
        body, finish = census(self.program)
        vectors = self.problem.members * self.problem.steps * self.size
        rows = self.problem.rows * vectors
        return {
            "call": 1,
            "statements": self.count * body.statements + self.finishes * finish.statements,
            "arithmetic": rows * (body.arithmetic + body.moved) + vectors * finish.arithmetic,
            "functions": rows * body.functions + vectors * finish.functions,
            **operand_work(self.products),
        }


def numpy_work(problem: Problem, machine: Machine, chunk_bytes: int, bytes_per_row: int) -> Work:
    chunks = _Chunks(problem, chunk_bytes, bytes_per_row)
    body, finish = census(chunks.program)
    work = chunks.common_work()
    work["operations"] = chunks.count * body.operations + chunks.finishes * finish.operations
    work["products"] = sum(count for *_, count in chunks.products) / chunks.size
    multiply_adds = sum(count * m * n * k for m, n, k, count in chunks.products)
    work["multiply_adds"] = multiply_adds / machine.threads
    live_bytes = chunks.rows * chunks.members * bytes_per_row
    work["uncached"] = work["arithmetic"] * max(0, 1 - _CACHED_BYTES / live_bytes)
    return work


def cupy_work(problem: Problem, gpu: Gpu, chunk_bytes: int, bytes_per_row: int) -> Work:
    chunks = _Chunks(problem, chunk_bytes, bytes_per_row)
    work = chunks.common_work() | tile_work(chunks.products, chunks.members, gpu.n_multiprocessors)
    # Counting float64 twice is right for a few GPUs. Most are up to 64 times slower.
    for term in ("multiply_adds", "functions"):
        work[f"{term}_float64"] = work[term] * (chunks.size > 1)
    return work
