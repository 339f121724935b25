"""The costly elementwise functions in a program, by families whose members cost about the same."""

from collections import Counter
from functools import lru_cache

from autodispatch._routes.protocol import Work
from autodispatch._spec.expr import Apply, nodes
from autodispatch._spec.program import Block, Program, formulas, walk

_FAMILIES = {
    **dict.fromkeys(("divide", "sqrt"), "divisions"),
    **dict.fromkeys(("exp", "expm1", "tanh", "log", "log1p"), "exponentials"),
    **dict.fromkeys(("sin", "cos"), "sines"),
    "erfc": "error_functions",
    "where": "selections",
}


def _count(block: Block) -> Work:
    elements: Counter[str] = Counter()
    for statement, runs in walk(block):
        for node in nodes(formulas(statement)):
            if isinstance(node, Apply) and node.op in _FAMILIES:
                elements[_FAMILIES[node.op]] += round(runs) * node.width
    return dict(elements)


@lru_cache(maxsize=512)
def functions(program: Program) -> tuple[Work, Work]:
    """Elements for one row of the program's body, and for its finish."""
    return _count(program.body), _count(program.finish)
