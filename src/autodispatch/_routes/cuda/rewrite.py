"""Rewrites a program into an equal one that suits a GPU better."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from autodispatch._routes.census import is_slow
from autodispatch._spec.expr import INDEX, Apply, Constant, Expr, nodes
from autodispatch._spec.program import (
    MEMBER,
    ROW,
    Block,
    Compound,
    Extent,
    Map,
    Product,
    Program,
    Statement,
    Symbol,
    Tile,
    View,
)


def is_uniform(formula: Expr) -> bool:
    """Whether it depends on sizes and counters alone, so that the host could work it out."""
    return all(
        isinstance(node, Apply | Constant | Extent)
        or (isinstance(node, Symbol) and node.dtype == INDEX and node not in (ROW, MEMBER))
        for node in nodes([formula])
    )


def frontier(roots: Iterable[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest parts of the formulas that are `wanted`."""
    found: dict[Expr, bool] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            found[node] = wanted(node)
            for arg in node.args if isinstance(node, Apply) and not found[node] else ():
                visit(arg)

    for root in roots:
        visit(root)
    return [node for node, is_wanted in found.items() if is_wanted]


def _substitute(statement: Map, replacements: Mapping[Expr, Expr]) -> Map:
    new = dict(replacements)
    for node in nodes(statement.formulas):
        if isinstance(node, Apply) and node not in new:
            new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
        new.setdefault(node, node)
    return Map(
        statement.width,
        {target: new[formula] for target, formula in statement.assignments.items()},
        tuple(replace(each, value=new[each.value]) for each in statement.reductions),
    )


def _rewritten(program: Program, rule: Callable[[Statement], Block]) -> Program:
    def rewrite(block: Block) -> Block:
        result: Block = []
        for statement in block:
            if isinstance(statement, Compound):
                result.append(replace(statement, body=rewrite(statement.body)))
            else:
                result += rule(statement)
        return result

    return replace(program, body=rewrite(program.body), finish=rewrite(program.finish))


def _hoist(statement: Statement) -> Block:
    """Work out slow per-row values once, and not once for each feature.

    Adam's bias corrections are float64 logarithms, which most GPUs run at 1/64 of their speed.
    """
    if not isinstance(statement, Map) or statement.width == 1:
        return [statement]
    per_row = frontier(statement.formulas, lambda node: node.width == 1)
    varying = [node for node in per_row if isinstance(node, Apply) and not is_uniform(node)]
    if not any(is_slow(node) and not is_uniform(node) for node in nodes(varying)):
        return [statement]
    tiles = {node: Tile(node.dtype, 1) for node in varying}
    first = Map(1, {tile: node for node, tile in tiles.items()})
    return [first, _substitute(statement, dict(tiles.items()))]


def storage(variable: Tile | View) -> object:
    return variable.root if isinstance(variable, Tile) else variable.operand


def _separate(statement: Statement) -> Block:
    """Go through new tiles if one feature's thread would overwrite what another's has to read."""
    if not isinstance(statement, Map) or statement.width == 1:
        return [statement]
    variables = [node for node in nodes(statement.formulas) if isinstance(node, Tile | View)]
    if not any(
        storage(read) is storage(target)
        and (read.start, read.width) != (target.start, target.width)
        and -read.width < read.start - target.start < target.width
        for read in variables
        for target in statement.assignments
    ):
        return [statement]
    held = {target: Tile(target.dtype, target.width) for target in statement.assignments}
    first = {held[target]: formula for target, formula in statement.assignments.items()}
    return [
        Map(statement.width, dict(first.items()), statement.reductions),
        Map(statement.width, dict(held.items())),
    ]


@lru_cache(maxsize=512)
def for_threads(program: Program) -> Program:
    """Fit for a thread to take any feature of any row. Each bias joins its product's epilogue."""

    def fold_bias(statement: Statement) -> Block:
        if not isinstance(statement, Product) or program.weights is None:
            return [statement]
        matrix, result = statement.matrix, statement.result
        if statement.transposed or not matrix.bias:
            return [statement]
        biased = result + program.weights.view(matrix.bias_start, matrix.n_out)
        epilogue = _substitute(statement.epilogue, {result: biased})
        return [replace(statement, matrix=replace(matrix, bias=False), epilogue=epilogue)]

    result = program
    for rule in (fold_bias, _hoist, _separate):
        result = _rewritten(result, rule)
    return result
