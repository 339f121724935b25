"""The operations on a chain that leave it unchanged. Each docstring lists its operands."""

from dataclasses import dataclass, field

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import INDEX, WIDE, cast, equal
from autodispatch._spec.objective import MEAN_SQUARED_ERROR, Objective
from autodispatch._spec.passes import Passes, Record
from autodispatch._spec.problem import ChainTask
from autodispatch._spec.program import Feature, Operand


@dataclass(frozen=True)
class RowTask(ChainTask):
    """A task on rows x with no targets. `x_dtype` is empty if they have the chain's dtype."""

    x_dtype: str = field(default="", kw_only=True)

    def declare_x(self, p: Builder) -> Operand:
        return p.rows("x", self.structure.n_in, dtype=self.x_dtype)


@dataclass(frozen=True)
class Forward(RowTask):
    """weights, x -> y"""

    op = "forward"

    def write(self, p: Builder) -> None:
        chain = Passes(p, self.structure)
        x, y = self.declare_x(p), p.rows("y", self.structure.n_out, "write")
        p.write(y, chain.forward(chain.scale_input(p.read(x))))


@dataclass(frozen=True)
class Evaluate(ChainTask):
    """weights, x, y, [weight], [penalty] -> loss"""

    op = "forward"
    objective: Objective = MEAN_SQUARED_ERROR

    def write(self, p: Builder) -> None:
        chain = Passes(p, self.structure)
        data = self.objective.declare(p, self.structure.n_in, self.structure.n_out)
        loss = p.vector("loss", 1, "write", WIDE)
        if isinstance(self, Gradient):
            p.gradient = p.vector("gradient", self.structure.n_params, "write")
        mean = self.objective.through(chain, data)
        p.finish()
        p.assign({loss.view(): self.objective.penalise(chain, data, mean)})


@dataclass(frozen=True)
class Gradient(Evaluate):
    """weights, x, y, [weight], [penalty] -> loss, gradient"""

    op = "grad"


@dataclass(frozen=True)
class Compare(ChainTask):
    """weights, outputs, y, [weight], [penalty] -> loss, cotangent, [the penalty's gradient]

    The objective of outputs that came from somewhere else than one pass of the chain.
    """

    op = "grad"
    objective: Objective = MEAN_SQUARED_ERROR

    def write(self, p: Builder) -> None:
        chain, n_out = Passes(p, self.structure), self.structure.n_out
        data = self.objective.declare(p, n_out, n_out)
        loss = p.vector("loss", 1, "write", WIDE)
        mean, cotangent = self.objective.mean_loss(p, p.read(data.x), data)
        p.write(p.rows("cotangent", n_out, "write"), cotangent)
        if self.objective.penalised:
            p.gradient = p.vector("gradient", self.structure.n_params, "write")
        p.finish()
        p.assign({loss.view(): self.objective.penalise(chain, data, mean)})


@dataclass(frozen=True)
class Vjp(RowTask):
    """weights, x, cotangent -> [dx], [gradient]"""

    op = "vjp"
    dx: bool = True
    dparams: bool = True

    def write(self, p: Builder) -> None:
        structure = self.structure
        chain = Passes(p, structure)
        x, cotangent = self.declare_x(p), p.rows("cotangent", structure.n_out)
        record = chain.rehearse(chain.scale_input(p.read(x)))
        pulled = chain.backward(record, p.read(cotangent), dx=self.dx, dparams=self.dparams)
        if self.dx:
            p.write(p.rows("dx", structure.n_in, "write"), pulled)
        if self.dparams:
            p.gradient = p.vector("gradient", structure.n_params, "write")


@dataclass(frozen=True)
class Jacobian(RowTask):
    """weights, x -> jacobian: one forward pass, and a backward pass for each output."""

    op = "jacobian"

    def write(self, p: Builder) -> None:
        n_in, n_out = self.structure.n_in, self.structure.n_out
        chain, record = Passes(p, self.structure), Record()
        x, jacobian = self.declare_x(p), p.rows("jacobian", n_out * n_in, "write")
        y = chain.forward(chain.scale_input(p.read(x)), record)
        with p.repeat(n_out) as output:
            # 0 y carries a NaN row through even a chain that is linear.
            seed = cast(equal(Feature(INDEX, n_out), output), p.dtype) + 0 * y
            pulled = chain.backward(record, seed, dx=True, dparams=False)
            p.write(jacobian, pulled, column=output * n_in)
