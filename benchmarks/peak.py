"""The FMA peak of one core: a loop of independent multiply-adds that touches no memory."""

import ctypes

from autodispatch._routes.cpu.codegen.code import ADDRESS, Code
from autodispatch._routes.cpu.codegen.simd import TYPES, Simd
from autodispatch._routes.cpu.runtime import compiler
from autodispatch._routes.machine import target

SUMS, TRIPS = target().vectors.n_registers - 4, 20_000


def peak_loop(dtype="float32"):
    """A function to time, and the floating-point operations in one call of it."""
    lanes = target().vectors.n_bytes // (4 if dtype == "float32" else 8)

    def define(module, prefix):
        code = Code(module, f"{prefix}peak", [ADDRESS], exported=True)
        simd, memory = Simd(code, target(), lanes), code.arguments[0].of(TYPES[dtype])
        a, *sums = (simd.load(memory + i * lanes) for i in range(SUMS + 1))
        sums = code.fold(TRIPS, 1, sums, lambda _, old: [simd.multiply_add(a, a, s) for s in old])
        for i, value in enumerate(sums):
            simd.store(memory + i * lanes, value)
        code.builder.ret_void()

    library = compiler.load(f"peak {dtype} {SUMS} {TRIPS}", lambda: define)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("peak"))
    loop.library, memory = library, ctypes.create_string_buffer(64 * (SUMS + 1))
    return lambda: loop(memory), 2 * lanes * SUMS * TRIPS
