"""Adam."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core.moments import Decay, Root
from gradtransforms.core.rule import Rule
from gradtransforms.core.step import LeafResult, LeafView
from gradtransforms.core.transformation import Transformation, link, optimizer
from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule, validate_bool

type Corrections = tuple[Scalar, Scalar, Root]
"""The first moment's bias corrections at steps t and t + 1, and the corrected denominator."""


class Adam(Rule):
    b1: Decay
    b2: Decay
    root: Root
    nesterov: bool
    bias_correction: bool

    slots = ("mu", "nu")
    elementwise = propagates = True

    def init(self, zeros: Array) -> tuple[Array, Array]:
        return zeros, zeros.real

    def compute_corrections(self, t: Array) -> Corrections:
        """Fold the bias corrections into scalars. Forming ŝ would also overflow before s does."""
        if not self.bias_correction:
            return 1.0, 1.0, self.root
        mass = self.b2.mass(t)
        correction = jnp.sqrt(mass) / self.b1.mass(t)
        next_correction = jnp.sqrt(mass) / self.b1.mass(t + 1.0) if self.nesterov else correction
        return correction, next_correction, self.root.scaled(mass)

    def update_all(
        self, leaves: Sequence[LeafView], t: Array
    ) -> tuple[list[LeafResult], tuple[()]]:
        corrections = self.compute_corrections(t)  # a deep tree compiles faster with these shared
        return [leaf.update(corrections=corrections) for leaf in leaves], ()

    def update(
        self, g: Array, t: Array, m: Array, s: Array, *, corrections: Corrections | None = None
    ) -> tuple[Array, tuple[Array, Array]]:
        correction, next_correction, root = corrections or self.compute_corrections(t)
        m = self.b1.average(m, g)
        s = self.b2.average_square(s, g)
        if self.nesterov:
            mean = self.b1.average(next_correction * m, correction * g)
        else:
            mean = correction * m
        return root.divide(mean, s), (m, s)


def make_adam_rule(
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    nesterov: bool = False,
    bias_correction: bool = True,
    prefix: str = "",
) -> Adam:
    return Adam(
        Decay.of(f"{prefix}b1", b1),
        Decay.of(f"{prefix}b2", b2),
        Root.of(eps, eps_root),
        validate_bool("nesterov", nesterov),
        validate_bool("bias_correction", bias_correction),
    )


def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """Adam (Kingma and Ba 2015, arXiv:1412.6980): momentum over a root mean square.

    m ← β₁m + (1 − β₁) g and s ← β₂s + (1 − β₂) g². The step is −η m̂ / (√(ŝ + eps_root) + eps),
    where m̂ = m / (1 − β₁ᵗ) and ŝ = s / (1 − β₂ᵗ), or m and s without `bias_correction`.
    `nesterov` (Dozat 2016) uses m̂ = β₁m / (1 − β₁ᵗ⁺¹) + (1 − β₁) g / (1 − β₁ᵗ). `mu_dtype` stores
    m. See `optimizer` for the other arguments.

    >>> tx = gt.adam(0.1)
    >>> print(f"{tx.update(2.0, tx.init(2.0))[0]:.3f}")
    -0.100
    """
    rule = make_adam_rule(b1, b2, eps, eps_root, nesterov, bias_correction)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes={"mu": mu_dtype},
        lazy=lazy,
    )


def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """`adam` with decoupled weight decay on (Loshchilov and Hutter 2019, arXiv:1711.05101).

    >>> tx = gt.adamw(0.1, weight_decay=0.5)
    >>> print(f"{tx.update(2.0, tx.init(2.0), 2.0)[0]:.3f}")
    -0.200
    """
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        bias_correction=bias_correction,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        lazy=lazy,
    )


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """The direction of `adam` as a chain link.

    >>> tx = optax.chain(gt.scale_by_adam(), gt.sgd(0.1))
    """
    rule = make_adam_rule(b1, b2, eps, eps_root, nesterov, bias_correction)
    return link(rule, state_dtype=state_dtype, dtypes={"mu": mu_dtype}, lazy=lazy)
