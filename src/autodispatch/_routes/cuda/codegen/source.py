"""A program as a CUDA module of a few kernels, which all take the same arguments.

`fused_body` runs the body, and leaves each block's partial gradient and totals in scratch memory.
`fused_sum` adds up the partial gradients, and `fused_finish_0` and so on run the stages of the
finish.

The operands' addresses are arguments, unless the program repeats. Then they are in a `frame` in
device memory, followed by the first iteration and each member's current one. A graph of these
kernels therefore serves every iteration of every call.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.resources import files

from autodispatch._ir.program import ForRows, Operand, Program, Statement, Tile
from autodispatch._ir.sizes import ceil_div
from autodispatch._routes.c_syntax import Code
from autodispatch._routes.cuda.codegen.expressions import C_TYPES, PRELUDE, literal
from autodispatch._routes.cuda.codegen.routines import define_routines
from autodispatch._routes.cuda.codegen.statements import (
    IDENTITIES,
    Call,
    Printer,
    array_name,
    element_type,
)
from autodispatch._routes.cuda.plan.geometry import WARP, Arrangement, Finish, Grid
from autodispatch._routes.cuda.plan.stages import BLOCK

BODY, SUM = "fused_body", "fused_sum"
SUM_THREADS = 256
_LAUNCH = """\
// The body covers rows `begin` to `end` alone. If it `resumes`, it adds to the sums in scratch.
struct Launch {{
  long long batch, n_blocks, finish_blocks, begin, end, resumes;
  Shape shapes[{n_operands}];
}};
"""


@cache
def _library() -> str:
    return files(__package__).joinpath("thread_block.cuh").read_text("utf-8")


def finish_name(stage: int) -> str:
    return f"fused_finish_{stage}"


def module_source(grid: Grid) -> str:
    return _module_source(grid.program, grid.body, grid.finish)


@lru_cache(maxsize=256)
def _module_source(program: Program, body: Arrangement, finish: Finish) -> str:
    code = Code()
    if program.body:
        _body(code, program, body)
    if program.gradient is not None:
        _sum(code, program, program.gradient)
    for number in range(len(finish.stages)):
        _finish(code, program, finish, number)
    launch = _LAUNCH.format(n_operands=len(program.operands))
    return "\n".join([PRELUDE, _library(), launch, str(code)])


@contextmanager
def _kernel(code: Code, program: Program, name: str, bounds: str, member: str) -> Iterator[None]:
    """Declares `member`, `batch`, `iteration`, and an array for each operand."""
    operands = program.operands
    code.line(f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(')
    pointers = [f"{element_type(each)}* {each.name}_data" for each in operands]
    for parameter in ["long long* frame"] if program.repeats else pointers:
        code.line(f"    {parameter},")
    code.line(f"    {C_TYPES[program.dtype]}* partials, double* totals, unsigned char* spills,")
    with code.braces("    long long* carried, const Launch launch)"):
        code.line(f"const long long member = {member}, batch = launch.batch;")
        if program.repeats:
            code.line(f"long long& next_iteration = frame[{len(operands) + 1} + member];")
            code.line("const long long iteration = next_iteration;")
            code.line(f"const bool swapped = (iteration - frame[{len(operands)}]) & 1;")
        else:
            code.line("const long long iteration = 0;")
        for index, operand in enumerate(operands):
            kind, data = element_type(operand), _address(program, operand)
            code.line(
                f"const Array<{kind}> {array_name(operand)}{{{data}, launch.shapes[{index}]}};"
            )
        yield
    code.line()


def _address(program: Program, operand: Operand) -> str:
    if not program.repeats:
        return f"{operand.name}_data"
    partners = dict(program.swaps) | {other: one for one, other in program.swaps}
    index = str(program.operands.index(operand))
    if operand in partners:
        index = f"swapped ? {program.operands.index(partners[operand])} : {index}"
    return f"({element_type(operand)}*)frame[{index}]"


def _start_block(
    code: Code, program: Program, arrangement: Arrangement, calls: Mapping[Statement, Call]
) -> Printer:
    printer = Printer(code, program, arrangement, calls)
    code.line("extern __shared__ __align__(16) unsigned char shared[];")
    if n_bytes := arrangement.spilled_bytes:
        code.line(f"unsigned char* const spill = spills + blockIdx.x * {n_bytes}LL;")
    printer.declare_tiles()
    return printer


def _body(code: Code, program: Program, arrangement: Arrangement) -> None:
    rows, threads = arrangement.thread_block.rows, arrangement.thread_block.threads
    calls = define_routines(code, program, arrangement)
    bounds = f"{threads}, {arrangement.thread_block.most_resident}"
    with _kernel(code, program, BODY, bounds, "blockIdx.x / unsigned(launch.n_blocks)"):
        printer = _start_block(code, program, arrangement, calls)
        code.line("const long long block = blockIdx.x - member * launch.n_blocks;")
        if program.gradient is not None:
            _start_gradient(code, program, program.gradient)
        for total in program.totals:
            code.line(f"double {total.name} = 0;")
        for row_set in program.row_sets:
            with code.braces():
                _for_rows(printer, row_set)
        for index, total in enumerate(program.totals):
            thread_block = f"ThreadBlock<{rows}, {threads}>{{shared}}"
            code.line(f"{total.name} = {thread_block}.combine<{rows}>({total.name}, Sum());")
            with code.braces("if (threadIdx.x == 0)"):
                code.line(f"double& sum = totals[{_totals_at(program, index)} + block];")
                code.line(f"sum = launch.resumes ? sum + {total.name} : {total.name};")


def _for_rows(printer: Printer, row_set: ForRows) -> None:
    code, rows, threads = printer.code, printer.thread_block.rows, printer.thread_block.threads
    first, n_rows = printer.values([row_set.first, row_set.count], named=True)
    code.line(f"const long long begin = larger({first}, launch.begin);")
    code.line(f"const long long end = smaller({first} + {n_rows}, launch.end);")
    code.line(f"long long first_row = begin + block * {rows};")
    with code.braces(f"for (; first_row < end; first_row += launch.n_blocks * {rows})"):
        live = f"int(smaller(end - first_row, {rows}LL))"
        code.line(f"const ThreadBlock<{rows}, {threads}> thread_block{{shared, {live}}};")
        printer.block(row_set.body)
        printer.barrier()


def _totals_at(program: Program, index: int) -> str:
    return f"(member * {len(program.totals)} + {index}) * launch.n_blocks"


def _start_gradient(code: Code, program: Program, gradient: Operand) -> None:
    whole, own = f"{array_name(gradient)}.at(member)", f"partials + blockIdx.x * {gradient.width}LL"
    code.line(f"{C_TYPES[program.dtype]}* const partial = launch.n_blocks > 1 ? {own} : {whole};")
    with code.braces("if (!launch.resumes)"):
        code.line(
            f"for (int i = threadIdx.x; i < {gradient.width}; i += blockDim.x) partial[i] = 0;"
        )
        code.line("__syncthreads();")


def sum_blocks(gradient: Operand) -> int:
    """How many blocks of `fused_sum` each member has."""
    return ceil_div(gradient.width, WARP)


def _sum(code: Code, program: Program, gradient: Operand) -> None:
    n_blocks, n_warps, width = sum_blocks(gradient), SUM_THREADS // WARP, gradient.width
    with _kernel(code, program, SUM, str(SUM_THREADS), f"blockIdx.x / {n_blocks}"):
        code.line(f"__shared__ {C_TYPES[program.dtype]} of_warp[{n_warps}][WARP];")
        code.line(f"sum_vectors<{width}, {n_warps}>(")
        code.line(f"    partials + member * launch.n_blocks * {width}, launch.n_blocks,")
        code.line(
            f"    blockIdx.x % {n_blocks} * WARP, {array_name(gradient)}.at(member), of_warp);"
        )


def _finish(code: Code, program: Program, finish: Finish, number: int) -> None:
    stage, threads = finish.stages[number], finish.arrangement.thread_block.threads
    n_blocks = "int(launch.finish_blocks)" if stage.is_spread else "1"
    bounds = f"{threads}, 2" if stage.is_spread else str(threads)
    with _kernel(code, program, finish_name(number), bounds, f"blockIdx.x / {n_blocks}"):
        printer = _start_block(code, program, finish.arrangement, {})
        printer.names[BLOCK] = BLOCK.name
        code.line(f"const int {BLOCK.name} = blockIdx.x % {n_blocks};")
        if stage.is_spread:
            fields = f"{{shared, 1}}, {BLOCK.name}, {n_blocks}"
            code.line(f"const SharingBlock<{threads}> thread_block{{{fields}}};")
        else:
            code.line(f"const ThreadBlock<1, {threads}> thread_block{{shared, 1}};")
        code.line("const long long first_row = 0;")
        for index, total in enumerate(program.totals):
            code.line(f"__shared__ double {total.name};")
            of_blocks = f"totals + {_totals_at(program, index)}, launch.n_blocks"
            _combine(code, total.name, of_blocks, "sum", total.dtype)
        for tile, op, values in _carried(finish, number - 1) if number else ():
            if op is None:
                code.line(f"if (threadIdx.x == 0) {printer.names[tile]}(0) = {values}[0];")
            else:
                of_blocks = f"{values}, launch.finish_blocks"
                _combine(code, f"{printer.names[tile]}(0)", of_blocks, op, tile.dtype)
        # After this, every thread has those values and has read the iteration.
        code.line("__syncthreads();")
        printer.block(stage.block)
        if stage.carried:
            printer.barrier()
            with code.braces("if (threadIdx.x == 0)"):
                for tile, _, values in _carried(finish, number):
                    code.line(f"{values}[{BLOCK.name}] = {printer.names[tile]}(0);")
        if program.repeats and stage is finish.stages[-1]:
            code.line("if (threadIdx.x == 0) next_iteration = iteration + 1;")


def _carried(finish: Finish, number: int) -> Iterator[tuple[Tile, str | None, str]]:
    """What a stage leaves for the next, and the array in scratch that has each block's value."""
    first = sum(len(stage.carried) for stage in finish.stages[:number])
    for index, (tile, op) in enumerate(finish.stages[number].carried.items(), first):
        words = f"carried + (member * {finish.n_carried} + {index}) * launch.finish_blocks"
        yield tile, op, f"(({C_TYPES[tile.dtype]}*)({words}))"


def _combine(code: Code, target: str, of_blocks: str, op: str, dtype: str) -> None:
    with code.braces("if (threadIdx.x < WARP)"):
        identity = literal(IDENTITIES[op], dtype)
        code.line(f"const auto all = in_first_warp({of_blocks}, {identity}, {op.title()}());")
        code.line(f"if (threadIdx.x == 0) {target} = all;")
