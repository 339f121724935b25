"""The least and the greatest value of an index that is linear in the counters of loops."""

from collections.abc import Mapping

from autodispatch._ir.expr import Apply, Constant, Expr, nodes

#: The factor of each counter. That of None is the constant term.
_Linear = dict[Expr | None, float]


def bounds(index: Expr, counters: Mapping[Expr, range]) -> tuple[float, float] | None:
    """None if it is not linear in them, and so depends on more than the program says."""
    forms: dict[Expr, _Linear] = {}
    for node in nodes([index]):
        if isinstance(node, Constant):
            forms[node] = {None: node.value}
        elif node in counters:
            forms[node] = {node: 1}
        elif isinstance(node, Apply) and (form := _combined(node.op, *map(forms.get, node.args))):
            forms[node] = form
        else:
            return None
    ends = [
        (factor, factor) if of is None else (factor * counters[of][0], factor * counters[of][-1])
        for of, factor in forms[index].items()
    ]
    return sum(map(min, ends)), sum(map(max, ends))


def _combined(op: str, *args: _Linear | None) -> _Linear | None:
    match op, args:
        case "add" | "subtract", (dict(a), dict(b)):
            sign = 1 if op == "add" else -1
            return {of: a.get(of, 0) + sign * b.get(of, 0) for of in a | b}
        case "multiply", (dict(a), dict(b)) if [None] in ([*a], [*b]):
            number, form = (a[None], b) if [*a] == [None] else (b[None], a)
            return {of: number * factor for of, factor in form.items()}
    return None
