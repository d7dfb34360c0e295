"""RMSProp."""

from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core import validation
from gradtransforms.core.moments import Decay, Root
from gradtransforms.core.rule import Rule
from gradtransforms.core.transformation import Transformation, link, optimizer, remove_count
from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule
from gradtransforms.optimizers.sgd import get_momentum_dtypes, make_momentum_rule


class RMSProp(Rule):
    decay: Decay
    root: Root
    initial_scale: Scalar
    centered: bool
    momentum: Rule

    elementwise = propagates = True

    @property
    def slots(self) -> tuple[str, ...]:
        return ("nu", *("mu",) * self.centered, *self.momentum.slots)

    def init(self, zeros: Array) -> tuple[Array, ...]:
        s = (zeros.real + self.initial_scale).astype(zeros.real.dtype)
        return (s, *super().init(zeros)[1:])

    def update(self, g: Array, t: Array, s: Array, *rest: Array) -> tuple[Array, tuple[Array, ...]]:
        if self.centered:
            # s is the variance itself. E[g²] − E[g]² would cancel, and can come out negative.
            m, *velocity = rest
            s = self.decay.fade(s + self.decay.weighted_square(g - m))
            moments: tuple[Array, ...] = (s, self.decay.average(m, g))
        else:
            s = self.decay.average_square(s, g)
            moments, velocity = (s,), list(rest)
        scaled = self.root.divide(g, s)
        direction, new_velocity = self.momentum.update(scaled, t, *velocity)
        return direction, (*moments, *new_velocity)


def _make_rule(
    decay: Scalar, eps: Scalar, eps_root: Scalar, initial: Scalar, centered: bool, momentum: Rule
) -> RMSProp:
    return RMSProp(
        Decay.of("decay", decay),
        Root.of(eps, eps_root),
        validation.validate_non_negative("initial_scale", initial),
        validation.validate_bool("centered", centered),
        momentum,
    )


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    *,
    eps_root: Scalar = 0.0,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """RMSProp (Tieleman and Hinton 2012): AdaGrad with an exponential moving average.

    s ← βs + (1 − β) g², from `initial_scale` and with β = `decay`, and the step is
    −η g / (√(s + eps_root) + eps). `centered` makes s the moving variance of g (Graves 2013).
    `momentum`, `nesterov` and `accumulator_dtype` act on the scaled gradient as they do in `sgd`.
    See `optimizer` for the other arguments.

    >>> tx = gt.rmsprop(0.1)
    >>> print(f"{tx.update(2.0, tx.init(2.0))[0]:.4f}")
    -0.3162
    """
    rule = _make_rule(
        decay, eps, eps_root, initial_scale, centered, make_momentum_rule(momentum, nesterov)
    )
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


def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    *,
    eps_root: Scalar = 0.0,
    centered: bool = False,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """The direction of `rmsprop` as a chain link.

    >>> tx = optax.chain(gt.scale_by_rms(), gt.sgd(0.1))
    """
    rule = _make_rule(
        decay, eps, eps_root, initial_scale, centered, make_momentum_rule(None, False)
    )
    return remove_count(link(rule, state_dtype=state_dtype, lazy=lazy))
