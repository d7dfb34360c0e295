"""AdaGrad."""

from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core.moments import Root, square_magnitude
from gradtransforms.core.rule import Rule
from gradtransforms.core.transformation import Transformation, link, optimizer, remove_count
from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule, validate_non_negative


class AdaGrad(Rule):
    initial: Scalar
    root: Root

    slots = ("sum_of_squares",)
    elementwise = propagates = rests = True

    def init(self, zeros: Array) -> tuple[Array]:
        return ((zeros.real + self.initial).astype(zeros.real.dtype),)

    def update(self, g: Array, t: Array, s: Array) -> tuple[Array, tuple[Array]]:
        s = s + square_magnitude(g)
        return self.root.divide(g, s), (s,)


def _make_rule(initial: Scalar, eps: Scalar, eps_root: Scalar) -> AdaGrad:
    initial = validate_non_negative("initial_accumulator_value", initial)
    return AdaGrad(initial, Root.of(eps, eps_root))


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """AdaGrad (Duchi, Hazan and Singer 2011): rarely updated coordinates keep a large rate.

    s ← s + g², from `initial_accumulator_value`, and the step is −η g / (√(s + eps_root) + eps).
    See `optimizer` for the other arguments.

    >>> tx = gt.adagrad(0.1)
    >>> print(f"{tx.update(2.0, tx.init(2.0))[0]:.3f}")
    -0.100
    """
    rule = _make_rule(initial_accumulator_value, eps, eps_root)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        lazy=lazy,
    )


def scale_by_rss(
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    state_dtype: DTypeLike | None = None,
) -> Transformation:
    """The direction of `adagrad` as a chain link.

    >>> tx = optax.chain(gt.scale_by_rss(), gt.sgd(0.1))
    """
    rule = _make_rule(initial_accumulator_value, eps, eps_root)
    return remove_count(link(rule, state_dtype=state_dtype))
