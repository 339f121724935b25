"""An optimizer's update, and the training step that computes a gradient and applies it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from autodispatch._spec.builder import Builder
from autodispatch._spec.expr import (
    INDEX,
    WIDE,
    Expr,
    as_expr,
    cast,
    equal,
    is_finite,
    minimum,
    sqrt,
    where,
)
from autodispatch._spec.objective import MEAN_SQUARED_ERROR, Objective
from autodispatch._spec.passes import Passes
from autodispatch._spec.problem import ChainTask, VectorTask
from autodispatch._spec.program import BATCH, ITERATION, ROW, Operand, View
from autodispatch._spec.rules import RULES, Rule

#: A member's clock is its count of steps, then its status. Only a running member is updated.
STEPS, STATUS = 0, 1
RUNNING, DIVERGED, STOPPED = 0, 1, 2
_CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


class State(NamedTuple):
    """The operands of an update. It reads the old weights and moments, and writes the new."""

    weights: Operand
    new_weights: Operand
    moments: Operand
    new_moments: Operand
    settings: Operand
    clock: Operand

    @staticmethod
    def declare(p: Builder, weights: Operand, n_params: int, rule: Rule) -> "State":
        """`settings` holds the bound on the gradient's norm, and then the rule's own."""
        n_moments = rule.n_moments * n_params
        return State(
            weights,
            p.vector("new_weights", weights.width, "write"),
            p.vector("moments", n_moments),
            p.vector("new_moments", n_moments, "write"),
            p.vector("settings", 1 + rule.n_settings, dtype=WIDE),
            p.vector("clock", 2, "update", INDEX),
        )

    @property
    def running(self) -> Expr:
        return equal(self.clock.view(STATUS, 1), RUNNING)


def update(p: Builder, rule: Rule, state: State, gradient: View, loss: Expr) -> Expr:
    """Clip the gradient and apply the rule. Returns whether the update was committed.

    It is not, and the new state equals the old, unless it is finite throughout.
    """
    n = gradient.width
    max_norm, *settings = state.settings.scalars()
    steps, status = state.clock.scalars()
    shrink = p.full(1, 1)
    with p.when(is_finite(max_norm)):
        wide = cast(gradient, WIDE)
        norm = sqrt(p.reduce("sum", wide * wide))
        p.assign({shrink: cast(minimum(max_norm / (norm + _CLIP_EPS), 1), p.dtype)})

    def parts(weights: Operand, moments: Operand) -> list[View]:
        return [weights.view(0, n), *(moments.view(i * n, n) for i in range(rule.n_moments))]

    old, new = parts(state.weights, state.moments), parts(state.new_weights, state.new_moments)
    w, moments = rule.formula(old[0], gradient * shrink, old[1:], cast(steps + 1, WIDE), settings)
    # 0 x is 0 for a finite x and NaN for any other, and a sum of those cannot overflow.
    poison = sum((0 * moment for moment in moments), 0 * w)
    poisoned = p.reduce("sum", poison, assigning=dict(zip(new, [w, *moments], strict=True)))
    committed = p.let(state.running & is_finite(poisoned) & is_finite(loss))
    with p.when(~committed):
        p.assign({to: where(committed, to, was) for to, was in zip(new, old, strict=True)})
    if state.weights.width > n:
        p.assign({state.new_weights.view(n): state.weights.view(n)})
    failed = state.running & ~committed
    p.assign({steps: steps + cast(committed, INDEX), status: where(failed, DIVERGED, status)})
    return committed


@dataclass(frozen=True)
class Update(VectorTask):
    """weights, *State, gradient: apply a gradient that the caller supplies."""

    op = "step"
    kept = frozenset(State._fields)
    rules: ClassVar[Mapping[str, Rule]] = RULES
    rule: str

    def write(self, p: Builder) -> None:
        rule = self.rules[self.rule]
        state = State.declare(p, p.vector("weights", self.n_weights), self.n_params, rule)
        gradient = p.vector("gradient", self.n_params)
        p.finish()
        update(p, rule, state, gradient.view(), as_expr(0, WIDE))


@dataclass(frozen=True)
class Step(ChainTask):
    """weights, *State, gradient, losses, x, y, [weight], [penalty], [order]; first, stop.

    Iterations count batches through consecutive epochs. Epoch e visits the rows in `order[e]`,
    or as they lie, and adds its mean loss to `losses[member, e]`. `gradient` is scratch.
    """

    op = "step"
    kept = frozenset({*State._fields, "gradient", "penalty", "order"})
    rules: ClassVar[Mapping[str, Rule]] = RULES
    objective: Objective = MEAN_SQUARED_ERROR
    rule: str = "adam"
    shuffled: bool = False

    def write(self, p: Builder) -> None:
        structure, rule = self.structure, self.rules[self.rule]
        chain = Passes(p, structure)
        state = State.declare(p, chain.weights, structure.n_params, rule)
        gradient = p.gradient = p.vector("gradient", structure.n_params, "write")
        losses = p.vector("losses", 1, "update", WIDE)
        data = self.objective.declare(p, structure.n_in, structure.n_out)
        p.repeats = True
        p.swaps = [(state.weights, state.new_weights), (state.moments, state.new_moments)]

        epoch_rows = data.x.n_rows
        batches = (epoch_rows + BATCH - 1) // BATCH
        epoch = ITERATION // batches
        p.first_row = ITERATION % batches * BATCH
        p.n_rows = minimum(BATCH, epoch_rows - p.first_row)
        with p.when(state.running):
            order = p.rows("order", 1, dtype=INDEX) if self.shuffled else None
            row = ROW if order is None else p.read(order, slot=epoch)
            mean = self.objective.through(chain, data, row)

        p.finish()
        loss = p.stored(self.objective.penalise(chain, data, mean))
        committed = update(p, rule, state, gradient.view(), loss)
        share = cast(p.n_rows, WIDE) / cast(epoch_rows, WIDE)
        so_far = p.read(losses, row=epoch)
        p.write(losses, where(committed, so_far + loss * share, float("nan")), row=epoch)


@dataclass(frozen=True)
class Blend(VectorTask):
    """weights, source, tau -> new_weights: move the parameters a fraction tau towards source's."""

    op = "blend"
    kept = frozenset({"weights", "source", "tau", "new_weights"})

    def write(self, p: Builder) -> None:
        n = self.n_params
        weights, source = p.vector("weights", self.n_weights), p.vector("source", self.n_weights)
        tau = p.vector("tau", 1).view()
        blended = p.vector("new_weights", self.n_weights, "write")
        p.finish()
        mixed = (1 - tau) * weights.view(0, n) + tau * source.view(0, n)
        p.assign({blended.view(0, n): where(equal(tau, 1), source.view(0, n), mixed)})
        if self.n_weights > n:
            p.assign({blended.view(n): weights.view(n)})
