"""The activations that a layer can name. `_graph/pointwise.py` has their formulas and slopes."""

from autodispatch._graph import layout
from autodispatch._graph.node import Node, stop_gradient
from autodispatch._graph.pointwise import exp

#: Each elementwise one, with the default of any constant that it takes at run time.
ACTIVATIONS: dict[str, float | None] = {
    **dict.fromkeys(("identity", "relu")),
    "leaky_relu": 0.01,
    "elu": 1.0,
    **dict.fromkeys(("tanh", "sigmoid", "softplus", "silu", "gelu", "sin")),
}
SOFTMAX = "softmax"


def exponentials(z: Node) -> tuple[Node, Node, Node]:
    """s = z - max z, exp(s), and the sum of those: the parts of a softmax that cannot overflow."""
    shifted = z - stop_gradient(layout.greatest(z))
    return shifted, exp(shifted), layout.total(exp(shifted))


def softmax(z: Node) -> Node:
    _, powers, total = exponentials(z)
    return powers * (1 / total)


def before(activation: str, y: Node) -> Node | None:
    """Logits of which `y` is the "sigmoid" or the softmax, if it plainly is."""
    if activation != SOFTMAX:
        return y.args[0] if y.op == activation else None
    if y.op != "multiply" or (powers := y.args[0]).op != "exp":
        return None
    if y is not powers * (1 / layout.total(powers)):
        return None
    shifted = powers.args[0]
    return shifted.args[0] if shifted.op == "subtract" and shifted.args[1].width == 1 else shifted
