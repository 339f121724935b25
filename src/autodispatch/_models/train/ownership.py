"""An optimizer's state is for the parts that it came from."""

from collections.abc import Sequence

from autodispatch._models.parts.part import Token
from autodispatch._models.parts.trainee import Trainee


def require_parts(trainee: Trainee) -> None:
    if not trainee.parts:
        raise ValueError(
            "the function has no parameters to train; use a network or a Parameter in it"
        )


def require_own(serves: str, tokens: Sequence[Token], trainee: Trainee) -> None:
    """State whose `tokens` no part has claimed is for any with the signature that it `serves`."""
    if tokens != trainee.tokens and any(token.claimed for token in tokens):
        raise ValueError(
            "this optimizer holds the state of another model; make a new one for each model, "
            "or for each list of parts"
        )
    if serves != trainee.signature:
        raise ValueError(
            f"this optimizer holds state for {serves}, not {trainee.signature}; "
            f"make a new one for this model"
        )
