"""Steepest descent under a norm, and its ℓ∞ cases: sign descent and Lion."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import chex
import optax
from jax import Array
from jax.typing import DTypeLike

from gradtransforms.core import trees
from gradtransforms.core.moments import Decay
from gradtransforms.core.rule import Rule
from gradtransforms.core.step import LeafResult
from gradtransforms.core.transformation import Transformation, optimizer
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.core.validation import Scalar, ScalarOrSchedule, validate_bool
from gradtransforms.geometry import norms
from gradtransforms.optimizers.sgd import get_momentum_dtypes, make_momentum_rule


class Steepest(Rule):
    norm: norms.Norm | LeafSelector
    momentum: Rule
    normalize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return self.momentum.slots

    def for_leaves(self, params: optax.Params) -> chex.ArrayTree:
        make_leaf_rule = functools.cache(lambda norm: dataclasses.replace(self, norm=norm))
        leaf_norms = norms.resolve_leaf_norms(self.norm, params)
        rules = [self if norm is self.norm else make_leaf_rule(norm) for norm in leaf_norms]
        return trees.flatten_tree(params)[1].unflatten(rules)

    def init(self, zeros: Array) -> tuple[Array, ...]:
        norms.validate_leaf_norm(self.norm, zeros.shape)
        return self.momentum.init(zeros)

    def update(self, g: Array, t: Array, *velocity: Array) -> tuple[Array, tuple[Array, ...]]:
        return self.momentum.update(g, t, *velocity)

    def update_all(self, leaves: Sequence[Any], t: Array) -> tuple[list[LeafResult], tuple[()]]:
        results = [leaf.update() for leaf in leaves]
        if isinstance(self.norm, norms.L2) and not self.normalize:
            return results, ()  # ‖g‖₂ · g / ‖g‖₂
        velocities, states = zip(*results)
        leaf_norms = [leaf.rule.norm for leaf in leaves]
        units, dual = norms.compute_steepest_direction(self.norm, leaf_norms, velocities)
        directions = units if self.normalize else [dual * unit for unit in units]
        return list(zip(directions, states)), ()


class Sign(Rule):
    elementwise = rests = True

    def update(self, g: Array, t: Array) -> tuple[Array, tuple[()]]:
        return norms.Linf().direction(g), ()


class Lion(Rule):
    b1: Decay
    b2: Decay

    slots = ("mu",)
    elementwise = True

    def update(self, g: Array, t: Array, m: Array) -> tuple[Array, tuple[Array]]:
        return norms.Linf().direction(self.b1.average(m, g)), (self.b2.average(m, g),)


def steepest_descent(
    learning_rate: ScalarOrSchedule,
    norm: norms.Norm | Mask,
    *,
    momentum: Scalar | None = None,
    normalize: bool = False,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
) -> Transformation:
    """Steepest descent under any norm (Bernstein and Newhouse 2024, arXiv:2409.20325).

    The step is −η ‖g‖* d, where d is the unit-norm direction best aligned with g and ‖g‖* = ⟨g, d⟩.
    `normalize` drops the factor ‖g‖*. With `momentum`, g is first accumulated as in `sgd`.

    `norm` is one of `norms`, a tree of them that is a prefix of the parameters, or a function of
    the parameters that returns one. An ℓp norm treats the tree as one vector; otherwise the tree's
    norm is the largest of its leaves'. See `optimizer` for the other arguments.

    >>> tx = gt.steepest_descent(0.5, gt.norms.Linf())
    >>> g = jnp.array([3.0, -4.0])
    >>> tx.update(g, tx.init(g))[0].tolist()
    [-3.5, 3.5]
    """
    rule = Steepest(
        norms.validate_norm(norm),
        make_momentum_rule(momentum, nesterov),
        validate_bool("normalize", normalize),
    )
    dtypes = get_momentum_dtypes(rule, accumulator_dtype)
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes=dtypes,
    )


def sign_sgd(
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """Sign descent (Bernstein et al. 2018, arXiv:1802.04434): the step is −η sign(g).

    It is normalized steepest descent under ℓ∞. See `optimizer` for the arguments.

    >>> tx = gt.sign_sgd(0.5)
    >>> float(tx.update(-4.0, tx.init(0.0))[0])
    0.5
    """
    return optimizer(
        Sign(),
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        lazy=lazy,
    )


def lion(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule | None = 1e-3,
    mask: Mask | None = None,
    *,
    state_dtype: DTypeLike | None = None,
    lazy: bool = False,
) -> Transformation:
    """Lion (Chen et al. 2023, arXiv:2302.06675): sign descent on a moving average.

    The step is −η sign(β₁m + (1 − β₁) g), and then m ← β₂m + (1 − β₂) g. `mu_dtype` stores m. See
    `optimizer` for the other arguments.

    >>> tx = gt.lion(0.5)
    >>> float(tx.update(-4.0, tx.init(0.0), 0.0)[0])
    0.5
    """
    rule, dtypes = Lion(Decay.of("b1", b1), Decay.of("b2", b2)), {"mu": mu_dtype}
    return optimizer(
        rule,
        learning_rate,
        weight_decay=weight_decay,
        mask=mask,
        state_dtype=state_dtype,
        dtypes=dtypes,
        lazy=lazy,
    )
