"""Gradient descent and momentum."""

from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core import validation
from gradtransforms.core.rule import Rule
from gradtransforms.core.transformation import Transformation, link, optimizer, remove_count
from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule


class Gradient(Rule):
    elementwise = propagates = rests = True

    def update(self, g: Array, t: Array) -> tuple[Array, tuple[()]]:
        return g, ()


class Momentum(Rule):
    beta: Scalar
    nesterov: bool

    slots = ("trace",)
    elementwise = propagates = True

    def update(self, g: Array, t: Array, u: Array) -> tuple[Array, tuple[Array]]:
        u = self.beta * u + g
        return g + self.beta * u if self.nesterov else u, (u,)


def make_momentum_rule(momentum: Scalar | None, nesterov: bool, name: str = "momentum") -> Rule:
    nesterov = validation.validate_bool("nesterov", nesterov)
    if momentum is not None:
        return Momentum(validation.validate_unit_interval(name, momentum), nesterov)
    if nesterov:
        raise ValueError(f"nesterov=True needs {name} in [0, 1), but {name} is None.")
    return Gradient()


def get_momentum_dtypes(
    rule: Rule, accumulator_dtype: DTypeLike | None
) -> dict[str, DTypeLike | None]:
    return {"trace": accumulator_dtype} if "trace" in rule.slots else {}


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """Gradient descent, with optional momentum (Polyak 1964; Nesterov 1983).

    The step is −η g. With momentum β, u ← βu + g and the step is −η u, or −η (g + βu) with
    `nesterov`. `accumulator_dtype` stores u. See `optimizer` for the other arguments.

    >>> tx = gt.sgd(0.1)
    >>> update, state = tx.update(3.0, tx.init(5.0))
    >>> print(f"{5.0 + update:.1f}")
    4.7
    """
    rule = make_momentum_rule(momentum, nesterov)
    dtypes = get_momentum_dtypes(rule, accumulator_dtype)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes=dtypes,
        lazy=lazy,
    )


def trace(
    decay: Scalar,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """The momentum of `sgd` as a chain link: u ← βu + g, with β = `decay`.

    >>> tx = optax.chain(gt.trace(0.9), gt.sgd(0.1))
    """
    rule = make_momentum_rule(decay, nesterov, "decay")
    dtypes = get_momentum_dtypes(rule, accumulator_dtype)
    return remove_count(link(rule, state_dtype=state_dtype, dtypes=dtypes, lazy=lazy))
