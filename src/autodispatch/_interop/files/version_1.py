"""Version 1 holds one plain network, perhaps with an ODE's options and an optimizer.

Its readers ignore what they do not know, so it is written only if all that is said is listed here.
"""

from typing import Any

from autodispatch._interop.files import networks, odes, optimizers
from autodispatch._interop.files.entries import TENSORS, Entry, Fields
from autodispatch._interop.files.objects import RULES
from autodispatch._models.parts.model import trainee_of

_OPTIMIZER_KEYS = "lr momentum nesterov betas eps weight_decay clip_norm parts serves"
_KEYS = {
    "Network": "dtype layers columns ensemble",
    "Dense": "n_in n_out activation bias",
    "Scale": "rounds_to",
    "NeuralODE": "net solver rtol atol dt max_steps time_input",
    **dict.fromkeys(("SGD", "Adam", "AdamW"), _OPTIMIZER_KEYS),
}
_ACTIVATIONS = "identity relu leaky_relu elu tanh sigmoid softplus silu gelu sin softmax"


def _can_hold(objects: list[Fields]) -> bool:
    layers = objects[0].get("layers", [])
    return (
        all(
            each["type"] in _KEYS and {*each} <= {"type", TENSORS, *_KEYS[each["type"]].split()}
            for each in [*objects, *layers]
        )
        and all(layer.get("activation", "identity") in _ACTIVATIONS.split() for layer in layers)
        and all(layer["type"] == "Dense" for layer in layers[1:-1])
    )


def describe(objects: list[Fields]) -> Fields | None:
    """From the entries of one model and its optimizer, if this version can hold them."""
    if not _can_hold(objects):
        return None
    network, *others = objects
    fields = _without(network, "type")
    for each in others:
        if each["type"] == "NeuralODE":
            fields["ode"] = _without(each, "type", "net")
        else:
            fields["optimizer"] = _without(each, "parts", "serves")
    return fields


def _without(fields: Fields, *keys: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def read(root: Entry) -> tuple[Any, Any]:
    """The model, and its optimizer or None."""
    network, optimizer = networks.read(root), None
    if "optimizer" in root:
        entry = root.entry("optimizer")
        optimizer = optimizers.read(RULES[entry.word("type", RULES)], entry, trainee_of(network))
    return odes.with_options(network, root.entry("ode")) if "ode" in root else network, optimizer
