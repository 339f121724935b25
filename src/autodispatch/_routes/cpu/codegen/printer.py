"""Prints formulas as LLVM instructions. A value stays a scalar until it meets a vector."""

import math
from collections.abc import Callable

from autodispatch._ir.expr import Apply, Constant, Expr, nodes
from autodispatch._routes.cpu.codegen.code import Type, Value
from autodispatch._routes.cpu.codegen.elementary import Expander
from autodispatch._routes.cpu.codegen.simd import FUSABLE, TYPES, Simd, is_vector, suffix

_FLOAT = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "fmod": "frem",
    "negative": "fneg",
}
_INTEGER = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "floor_divide": "udiv",
    "remainder": "urem",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "logical_not": "not_",
    "left_shift": "shl",
    "right_shift": "ashr",
}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "maximum": "<", "minimum": ">"}
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "copysign": "copysign", "floor": "floor"}


class Printer:
    """Prints each node once. `leaf` loads whatever is neither a constant nor a primitive."""

    def __init__(
        self,
        simd: Simd,
        expand: Expander,
        leaf: Callable[[Expr], Value],
        known: dict[Expr, Value] | None = None,
    ) -> None:
        self.simd, self.builder, self.expand, self.leaf = simd, simd.builder, expand, leaf
        self.known = dict(known or {})

    def __call__(self, formula: Expr) -> Value:
        root = self.expand(formula)
        for node in nodes([root], skip=self.known.__contains__):
            self.step(node)
        return self.known[root]

    def step(self, node: Expr) -> None:
        """Print a node that needs no expanding, and whose arguments are printed."""
        if node not in self.known:
            self.known[node] = self._print(node)

    def _print(self, node: Expr) -> Value:
        if isinstance(node, Constant):
            return TYPES[node.dtype](float(node.value) if _is_float(node) else int(node.value))
        if not isinstance(node, Apply):
            return self.leaf(node)
        args = [self.known[arg] for arg in node.args]
        kind = TYPES[node.dtype]
        if any(map(is_vector, args)):
            args, kind = [self.simd.splat(arg) for arg in args], self.simd.vector(kind)
        return self._apply(node, args, kind)

    def _apply(self, node: Apply, args: list[Value], kind: Type) -> Value:
        op, builder = node.op, self.builder
        if op in _COMPARISONS:
            compare = builder.fcmp_ordered if _is_float(node.args[0]) else builder.icmp_signed
            holds = compare(_COMPARISONS[op], *args)
            if not op.endswith("imum"):
                return holds
            if _is_float(node) and not _is_number(node.args[1]):
                holds = builder.or_(holds, builder.fcmp_unordered("uno", args[1], args[1]))
            return builder.select(holds, args[1], args[0])
        if op == "absolute" and not _is_float(node):
            is_negative = builder.icmp_signed("<", args[0], kind(None))
            return builder.select(is_negative, builder.neg(args[0]), args[0])
        if op in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[op], *args)
        match op:
            case "where":
                return builder.select(*args)
            case "reinterpret":
                return builder.bitcast(args[0], kind)
            case "cast":
                return getattr(builder, _conversion(node.args[0], node))(args[0], kind)
            case "libm_sin" | "libm_cos":
                return self._rarely(op.removeprefix("libm_"), *args)
        if _is_float(node):
            return getattr(builder, _FLOAT[op])(*args, flags=FUSABLE)
        return getattr(builder, _INTEGER[op])(*args)

    def _intrinsic(self, name: str, *args: Value) -> Value:
        kind = args[0].type
        return self.simd.code.call(f"llvm.{name}.{suffix(kind)}", *args, result=kind)

    def _rarely(self, name: str, needed: Value, x: Value, usual: Value) -> Value:
        """where(needed, name(x), usual), which calls the C library only if some lane needs it."""
        builder = self.builder
        before = builder.block
        with builder.if_then(self.simd.any(needed), likely=False):
            rare, inside = builder.select(needed, self._intrinsic(name, x), usual), builder.block
        merged = builder.phi(usual.type)
        merged.add_incoming(usual, before)
        merged.add_incoming(rare, inside)
        return merged


def _is_float(node: Expr) -> bool:
    return node.dtype.startswith("float")


def _is_number(node: Expr) -> bool:
    return isinstance(node, Constant) and not math.isnan(node.value)


def _conversion(source: Expr, result: Expr) -> str:
    widens = result.dtype.endswith("64")
    if source.dtype == "bool":
        return "uitofp" if _is_float(result) else "zext"
    if _is_float(source):
        return ("fpext" if widens else "fptrunc") if _is_float(result) else "fptosi"
    return "sitofp" if _is_float(result) else "sext" if widens else "trunc"
