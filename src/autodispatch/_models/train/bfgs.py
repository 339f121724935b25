"""Full-batch fitting with a dense quasi-Newton method, whose matrix outlasts a fit."""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from autodispatch._dispatch import environment
from autodispatch._models.inputs import checks
from autodispatch._models.parts.part import Token
from autodispatch._models.parts.trainee import Trainee
from autodispatch._models.train.curvature import InverseHessian
from autodispatch._models.train.hyperparameters import Hyperparameter, Tunable
from autodispatch._models.train.line_search import Accept, Evaluate, Point, dot, wolfe_step
from autodispatch._models.train.ownership import require_own

#: A loss that falls by fewer units in its last place has not clearly fallen.
_ROUNDING = 1000


class Memory(NamedTuple):
    """A matrix for each member. `serves` and `tokens` are as an `OptimizerState`'s."""

    serves: str
    matrices: tuple[InverseHessian, ...]
    tokens: tuple[Token, ...] = ()


class BFGS(Tunable):
    """A dense self-scaled Broyden method. For `fit` only, where an epoch is an iteration.

    It stops early when no element of the gradient is above `tol`, or when no step lowers the loss.
    It serves one model, and keeps its matrix, of 8 n^2 bytes for n parameters, from fit to fit.
    """

    tol = Hyperparameter(checks.number)

    def __init__(self, tol: float = 1e-9) -> None:
        super().__init__()
        self._memory: Memory | None = None
        self.tol = tol

    def __copy__(self) -> Self:
        """With matrices of its own. It will serve the first parts that are like this one's."""
        twin, memory = object.__new__(type(self)), self._memory
        vars(twin).update(vars(self), _hyperparameters=dict(self._hyperparameters))
        twin._memory = memory and Memory(memory.serves, tuple(map(copy.copy, memory.matrices)))
        return twin


def remembered(options: BFGS) -> Memory | None:
    """None until a fit has updated a matrix."""
    memory = options._memory
    return memory if memory and any(each.upper is not None for each in memory.matrices) else None


def with_memory(tol: Any, memory: Memory | None) -> BFGS:
    options = BFGS(tol)
    options._memory = memory
    return options


def bind(options: BFGS, trainee: Trainee, size: int) -> Memory:
    """The memory for vectors of `size`, which begin with each member's parameters."""
    n_members, workspace = math.prod(trainee.members), environment.current().machine.workspace_bytes
    if (n_bytes := 8 * n_members * size**2) > workspace:
        each = f" in each of {n_members} members" if trainee.members else ""
        raise ValueError(
            f"BFGS needs {n_bytes:,} bytes for {size:,} parameters{each}, and the workspace is "
            f"{workspace:,}; use LBFGS or a smaller network, or raise it with ad.set_workspace"
        )
    if (memory := remembered(options)) is not None:
        require_own(memory.serves, memory.tokens, trainee)
    if (memory := options._memory) is None or len(memory.matrices) != n_members:
        memory = Memory("", tuple(InverseHessian() for _ in range(n_members)))
    for matrix in memory.matrices:
        if matrix.upper is not None and len(matrix.upper) != size:
            matrix.upper = None  # As when an ODE's learned starts have changed in number.
    options._memory = Memory(trainee.signature, memory.matrices, trainee.tokens)
    return options._memory


def share_of(options: BFGS, whole: Trainee, members: slice, serves: str) -> BFGS:
    """For some members of an ensemble. It updates their matrices, and not copies."""
    matrices = bind(options, whole, whole.width).matrices
    return with_memory(options.tol, Memory(serves, matrices[members]))


def gathered(options: BFGS, whole: Trainee, shares: Iterable[Any]) -> tuple[object, str, object]:
    """The assignment by which it takes back its members' matrices from copies of its shares."""
    matrices = tuple(matrix for share in shares for matrix in share._memory.matrices)
    return options, "_memory", Memory(whole.signature, matrices, whole.tokens)


def descend(
    options: BFGS, trainee: Trainee, evaluate: Evaluate, start: Point, accept: Accept
) -> None:
    (matrix,), point = bind(options, trainee, len(start.at)).matrices, start
    # What the loss no longer depends on, such as a layer that has been frozen, must stay put.
    matrix.uncouple(np.flatnonzero(start.gradient == 0))
    while not point.is_stationary(options.tol):
        direction = -matrix.times(point.gradient)
        length = 1 if matrix.upper is not None else 1 / math.sqrt(dot(direction, direction))
        if (trial := wolfe_step(evaluate, point, direction, length)) is None:
            if point is not start or not _is_misleading(matrix, trainee, evaluate, point):
                return
            matrix.upper = None
            continue
        step, change = trial.length * direction, trial.point.gradient - point.gradient
        matrix.update(step, change, -trial.length * dot(step, point.gradient))
        if not accept(point := trial.point):
            return


def _is_misleading(
    matrix: InverseHessian, trainee: Trainee, evaluate: Evaluate, point: Point
) -> bool:
    """Whether steepest descent clearly succeeds where the matrix has failed."""
    if matrix.upper is None:
        return False
    downhill = -point.gradient
    trial = wolfe_step(evaluate, point, downhill, 1 / math.sqrt(dot(downhill, downhill)))
    noise = _ROUNDING * float(np.finfo(trainee.dtype).eps) * abs(point.loss)
    return trial is not None and trial.point.loss < point.loss - noise
