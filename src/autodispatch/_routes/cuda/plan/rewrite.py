"""Rewrites a program into an equal one that suits a GPU better."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from autodispatch._ir.counts import is_slow
from autodispatch._ir.expr import INDEX, Apply, Constant, Expr, arguments, nodes
from autodispatch._ir.program import (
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
)


def uniform_nodes(roots: Iterable[Expr]) -> set[Expr]:
    """Those that depend on sizes and counters alone, so that the host could work them out."""
    found: set[Expr] = set()
    for node in nodes(roots):
        is_size = isinstance(node, Symbol) and node.dtype == INDEX and node not in (ROW, MEMBER)
        is_derived = isinstance(node, Apply) and found.issuperset(node.args)
        if is_size or is_derived or isinstance(node, Constant | Extent):
            found.add(node)
    return found


def frontier(roots: Sequence[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest parts of the formulas that are `wanted`."""
    above = nodes(roots, skip=wanted)
    below = [*roots, *(arg for node in above for arg in arguments(node))]
    return list(filter(wanted, dict.fromkeys(below)))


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
    uniform = uniform_nodes(per_row)
    varying = [node for node in per_row if isinstance(node, Apply) and node not in uniform]
    if not any(is_slow(node) and node not in uniform for node in nodes(varying)):
        return [statement]
    tiles = {node: Tile(node.dtype, 1) for node in varying}
    first = Map(1, {tile: node for node, tile in tiles.items()})
    return [first, _substitute(statement, dict(tiles.items()))]


@lru_cache(maxsize=512)
def for_threads(program: Program) -> Program:
    """With each bias in its product's epilogue, and slow per-row values worked out once."""

    def fold_bias(statement: Statement) -> Block:
        if not isinstance(statement, Product):
            return [statement]
        matrix, result = statement.matrix, statement.result
        if statement.transposed or not matrix.bias:
            return [statement]
        biased = result + matrix.operand.view(matrix.bias_start, matrix.n_out)
        epilogue = _substitute(statement.epilogue, {result: biased})
        return [replace(statement, matrix=replace(matrix, bias=False), epilogue=epilogue)]

    result = program
    for rule in (fold_bias, _hoist):
        result = _rewritten(result, rule)
    return result
