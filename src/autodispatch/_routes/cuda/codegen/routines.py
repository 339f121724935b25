"""Prints a long program's like statements as one function, which is compiled once for them all."""

from collections.abc import Sequence

from autodispatch._ir.expr import nodes
from autodispatch._ir.program import (
    ROW,
    Extent,
    Matrix,
    Product,
    Program,
    Simple,
    Statement,
    Symbol,
    Tile,
    View,
    formulas,
)
from autodispatch._ir.routines import Variable, shared_routines
from autodispatch._routes.c_syntax import Code
from autodispatch._routes.cuda.codegen.expressions import C_TYPES
from autodispatch._routes.cuda.codegen.statements import (
    Call,
    Printer,
    array_name,
    element_type,
    tile_type,
)
from autodispatch._routes.cuda.plan.geometry import Arrangement

#: Fewer compile in a few seconds as they are, and calls would take registers from them.
_FEWEST_CALLS = 32


def define_routines(
    code: Code, program: Program, arrangement: Arrangement
) -> dict[Statement, Call]:
    """Print the routines of the program's body, and say which statements call them."""
    routines, thread_block = shared_routines(program), arrangement.thread_block
    if len(routines) < _FEWEST_CALLS:
        return {}
    calls: dict[Statement, Call] = {}
    defined: dict[tuple[str, ...], str] = {}
    for statement, (pattern, variables) in routines.items():
        supplied = _supplied(statement)
        parameters = [
            f"const ThreadBlock<{thread_block.rows}, {thread_block.threads}> thread_block",
            *(f"const {kind} {name}" for name, kind in supplied.items()),
            *(f"{_type(each)} a{i}" for i, each in enumerate(variables)),
        ]
        if (key := (pattern, *parameters)) not in defined:
            name = defined[key] = f"{type(statement).__name__.lower()}_{len(defined)}"
            code.line(f"__device__ __noinline__ void {name}(")
            for parameter in parameters[:-1]:
                code.line(f"    {parameter},")
            with code.braces(f"    {parameters[-1]})"):
                _RoutinePrinter(code, program, arrangement, variables).statement(statement)
            code.line()
        calls[statement] = Call(defined[key], [*supplied], variables)
    return calls


def _supplied(statement: Simple) -> dict[str, str]:
    """The types of the kernel's own names that a statement reads."""
    own = statement.result if isinstance(statement, Product) else None
    found = {}
    for node in nodes(formulas(statement)):
        if isinstance(node, Symbol) and node is not own:
            found["first_row" if node is ROW else node.name] = C_TYPES[node.dtype]
        elif isinstance(node, Extent):
            found[array_name(node.operand)] = f"Array<{element_type(node.operand)}>"
    return found


def _type(variable: Variable) -> str:
    if isinstance(variable, Tile):
        return f"const {tile_type(variable)}"
    return f"{element_type(variable.operand)}*"


class _RoutinePrinter(Printer):
    """Its variables are the parameters `a0`, `a1` and so on, each from its own first feature."""

    def __init__(
        self, code: Code, program: Program, arrangement: Arrangement, variables: Sequence[Variable]
    ) -> None:
        super().__init__(code, program, arrangement, {})
        self.parameters = {variable: f"a{i}" for i, variable in enumerate(variables)}

    def _address(self, span: Matrix | View) -> str:
        return self.parameters[span]

    def _tile(self, tile: Tile) -> str:
        return self.parameters[tile]

    def _variable(self, variable: Tile | View) -> str:
        name, feature = self.parameters[variable], "0" if variable.width == 1 else "c"
        return f"{name}[{feature}]" if isinstance(variable, View) else f"{name}(r, {feature})"
