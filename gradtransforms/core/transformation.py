"""The public `(init, update)` pair, and the two functions that build one from a rule."""

import dataclasses
from collections.abc import Mapping

import jax
import optax
from jax.typing import DTypeLike

from gradtransforms.core import validation
from gradtransforms.core.rule import (
    Rule,
    get_all_slots,
    get_keyword_only_names,
    get_subrules,
    validate_rule,
)
from gradtransforms.core.rule_transformation import RuleTransformation
from gradtransforms.core.state_dtypes import StateDtypes
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.core.validation import ScalarOrSchedule


@jax.tree_util.register_pytree_node_class
class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that is also a value: it compares, hashes, pickles and is a pytree.

    >>> init, update = gt.adam(0.1)
    >>> gt.adam(0.1) == gt.adam(0.1)
    True
    """

    __slots__ = ()

    def __new__(cls, rule_transformation: RuleTransformation) -> "Transformation":
        return tuple.__new__(cls, (rule_transformation.init, rule_transformation.update))

    @property
    def rule_transformation(self) -> RuleTransformation:
        return self.init.__self__  # type: ignore[attr-defined]

    def tree_flatten(self) -> tuple[tuple[RuleTransformation], None]:
        return (self.rule_transformation,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[RuleTransformation]) -> "Transformation":
        return cls(*children)

    def _replace(self, **functions: object) -> optax.GradientTransformationExtraArgs:  # type: ignore[override]
        return optax.GradientTransformationExtraArgs(*self)._replace(**functions)

    def __reduce__(self) -> tuple[type, tuple[RuleTransformation]]:
        return Transformation, (self.rule_transformation,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Transformation):
            return False
        return self.rule_transformation == other.rule_transformation

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.rule_transformation)

    def __repr__(self) -> str:
        # A checkpoint identifies a swept optimizer by this text, so it keeps 0.2.0's class names.
        rule = str(self.rule_transformation.rule).replace("=RuleOverride(", "=Paced(")
        rule = rule.replace("=LeafSelector(", "=Selection(")
        return f"Transformation({rule}, learning_rate={self.rule_transformation.learning_rate})"


def optimizer(
    rule: Rule,
    learning_rate: ScalarOrSchedule,
    *,
    weight_decay: ScalarOrSchedule | None = None,
    mask: Mask | None = None,
    state_dtype: DTypeLike | None = None,
    dtypes: Mapping[str, DTypeLike | None] | None = None,
    lazy: bool = False,
) -> Transformation:
    """Make an optimizer whose step is −η (direction + λθ).

    Args:
        rule: gives the direction.
        learning_rate: η, any finite number, or a schedule that is first read at count 0.
        weight_decay: λ, a number or a schedule. It needs `params` in `update`.
        mask: which leaves decay: a tree of booleans, a prefix of one, or a function of the
            parameters that returns one.
        state_dtype: `jnp.bfloat16` halves the state that has its parameter's shape. That state is
            then rounded stochastically, and so are 16-bit parameters, which get no float32 copy.
        dtypes: how to store single slots, by name, whatever `state_dtype` is.
        lazy: for `SparseRows` gradients, update only the indexed rows.

    >>> class Sign(gt.Rule):
    ...     def update(self, g, t):
    ...         return jnp.sign(g), ()
    >>> tx = gt.optimizer(Sign(), 0.5)
    >>> float(tx.update(3.0, tx.init(1.0))[0])
    -0.5
    """
    rule = _normalize_rule(rule, lazy)
    rule_transformation = RuleTransformation(
        rule=rule,
        learning_rate=validation.validate_learning_rate("learning_rate", learning_rate),
        weight_decay=validation.drop_if_zero(
            validation.validate_weight_decay("weight_decay", weight_decay)
        ),
        mask=None if mask is None else LeafSelector.from_choices("mask", mask),
        storage=StateDtypes.from_arguments(get_all_slots(rule), state_dtype, dtypes),
        lazy=bool(lazy),
    )
    return Transformation(rule_transformation)


def link(
    rule: Rule,
    *,
    state_dtype: DTypeLike | None = None,
    dtypes: Mapping[str, DTypeLike | None] | None = None,
    lazy: bool = False,
) -> Transformation:
    """Make a chain link that returns the rule's direction, with no learning rate or sign.

    >>> class Halve(gt.Rule):
    ...     def update(self, g, t):
    ...         return g / 2, ()
    >>> tx = optax.chain(gt.link(Halve()), gt.sgd(1.0))
    >>> float(tx.update(3.0, tx.init(1.0))[0])
    -1.5
    """
    rule = _normalize_rule(rule, lazy)
    methods = (method for x in get_subrules(rule) for method in (x.update, x.update_all))
    if any("rate" in get_keyword_only_names(method) for method in methods):
        raise TypeError(
            f"{type(rule).__name__} takes `rate`, and a link has none. Use gt.optimizer."
        )
    storage = StateDtypes.from_arguments(get_all_slots(rule), state_dtype, dtypes)
    return Transformation(RuleTransformation(rule, None, None, None, storage, bool(lazy)))


def remove_count(tx: Transformation) -> Transformation:
    """Drop the count of a link that never reads it, so that `optax.tree.get` finds its chain's."""
    if tx.rule_transformation.storage.rounds_slots:  # stochastic rounding reads it
        return tx
    return Transformation(dataclasses.replace(tx.rule_transformation, counted=False))


def _normalize_rule(rule: Rule, lazy: bool) -> Rule:
    """Validate `rule`, and return a copy whose hyperparameters are Python values."""
    validate_rule(rule)
    if validation.validate_bool("lazy", lazy) and not rule.elementwise:
        raise ValueError(f"lazy=True needs an elementwise rule; {type(rule).__name__} is not one.")
    return validation.convert_to_python(rule)
