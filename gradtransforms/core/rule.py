"""The interface between an optimizer's mathematics and `RuleTransformation`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chex
import jax
import optax

from gradtransforms.core import validation
from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.validation import Scalar, ScalarOrSchedule

type Slot = Any
"""One leaf's value of one slot: an array of any shape, a tuple of arrays, or None."""


class Rule(PyTreeDataclass):
    """An optimizer's mathematics on one array.

    A subclass lists its hyperparameters as fields, names its state in `slots`, and defines
    `update`. Fields annotated with `bool`, `int` or `str` are static; the others may be traced.
    `optimizer` or `link` then adds trees, checks, precision and the learning rate.

    >>> class Smoothed(gt.Rule):
    ...     beta: float
    ...     slots = ("mu",)
    ...     def update(self, g, t, mu):
    ...         mu = self.beta * mu + (1 - self.beta) * g
    ...         return mu, (mu,)
    >>> tx = gt.optimizer(Smoothed(0.5), learning_rate=1.0)
    >>> float(tx.update(4.0, tx.init(0.0))[0])
    -2.0
    """

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of a leaf's state. The weights to evaluate are θ plus a slot `eval_offset`."""
        return ()

    @property
    def scalars(self) -> Mapping[str, Scalar]:
        """The name and initial value of each scalar that `update_all` keeps for the whole tree."""
        return {}

    elementwise = False
    """Whether each entry is updated independently, which allows `lazy=True`."""

    rests = False
    """Whether a zero gradient gives a zero direction and changes no state, so rows are skipped."""

    propagates = False
    """Whether a non-finite gradient always gives a non-finite direction, which saves a check."""

    def init(self, zeros: jax.Array) -> tuple[Slot, ...]:
        """Return each slot's initial value, given zeros like the parameter but at least float32.

        A value is an array of any shape, a tuple of arrays, or None. The method may also take
        `param`, as a keyword-only argument.
        """
        return (zeros,) * len(self.slots)

    # Typed loosely, because each subclass has a different signature.
    def update(self, g: jax.Array, t: jax.Array, *state: Slot, **asked: Any) -> Any:
        """Return the direction (the step is its negative) and the new state. `t` counts from 1.

        The method may also take `param`, `rate` and `weight_decay`, as keyword-only arguments.
        If it takes `weight_decay`, it applies the decay itself.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(g, t, *state).")

    def update_all(self, leaves: Sequence[Any], t: jax.Array, *scalars: Any, **asked: Any) -> Any:
        """Return a `(direction, state)` for each leaf that has a gradient, and the new scalars.

        A leaf has `g`, `param`, `state` and `rule`. `leaf.update(**shared)` runs its `update`,
        which gets those of `shared` that it takes as keyword-only arguments. This method may take
        `rate` in that way.
        """
        return [leaf.update() for leaf in leaves], scalars

    def for_leaves(self, params: optax.Params) -> chex.ArrayTree:
        """Return a tree like `params` with the rule for each leaf, chosen by paths and shapes.

        It is this rule, one of its fields, or a copy of either with other hyperparameters. A leaf
        holds state only in the slots of its rule.
        """
        return jax.tree.map(lambda _: self, params)


class RuleOverride(PyTreeDataclass):
    """A result of `for_leaves` that overrides the leaf's learning rate or weight decay."""

    rule: Rule
    learning_rate: ScalarOrSchedule | None
    weight_decay: ScalarOrSchedule | None

    @classmethod
    def from_arguments(
        cls,
        rule: Rule,
        learning_rate: ScalarOrSchedule | None,
        weight_decay: ScalarOrSchedule | None,
        prefix: str = "",
    ) -> "RuleOverride":
        """Validate the arguments, whose names start with `prefix`. None keeps the default."""
        if learning_rate is not None:
            learning_rate = validation.validate_learning_rate(
                f"{prefix}learning_rate", learning_rate
            )
        weight_decay = validation.validate_weight_decay(f"{prefix}weight_decay", weight_decay)
        return cls(rule, learning_rate, weight_decay)


def overrides_for_leaves(rule: Rule) -> bool:
    return type(rule).for_leaves is not Rule.for_leaves


def is_built_in(rule: Rule) -> bool:
    return type(rule).__module__.startswith("gradtransforms.")


def get_subrules(rule: Rule) -> list[Rule]:
    """Return `rule`, and the rules in its fields that `for_leaves` may select."""
    if not overrides_for_leaves(rule):
        return [rule]
    field_leaves = jax.tree.leaves(list(vars(rule).values()), is_leaf=lambda x: isinstance(x, Rule))
    return [rule, *(x for x in field_leaves if isinstance(x, Rule))]


def get_all_slots(rule: Rule) -> tuple[str, ...]:
    """Return the union of the subrules' slots."""
    return tuple(dict.fromkeys(name for member in get_subrules(rule) for name in member.slots))


@functools.lru_cache(maxsize=256)
def _get_parameters(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(function).parameters.values())


def get_keyword_only_names(method: Callable[..., object]) -> set[str]:
    """Return the names of `method`'s keyword-only parameters."""
    parameters = _get_parameters(getattr(method, "__func__", method))
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


def call_with_supported_kwargs(
    method: Callable[..., Any], *arguments: object, **kwargs: object
) -> Any:
    """Call `method` with those of `kwargs` that it declares as keyword-only parameters."""
    names = get_keyword_only_names(method)
    return method(*arguments, **{name: x for name, x in kwargs.items() if name in names})


_OPTIONAL_KEYWORDS = ("param", "rate", "weight_decay")
_REMOVED_HOOKS = {"clock": "update_all", "couple": "update_all", "for_leaf": "for_leaves"}


def validate_rule(rule: object) -> None:
    """Raise if `rule` has invalid slot names, or a method that would never be called."""
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of a Rule subclass, but is {rule!r}.")
    name, fields = type(rule).__name__, ["count", "master", *rule.slots, *rule.scalars]
    if isinstance(rule.slots, str) or len(set(fields)) != len(fields):
        raise ValueError(
            f"{name}.slots must be a tuple of distinct names other than 'count', 'master' and "
            f"those of its scalars, but is {rule.slots!r}."
        )
    for subrule in get_subrules(rule):
        _validate_hooks(subrule)
        # Built-in rules are also correct without their `update_all`.
        needs_hook = type(subrule).update_all is not Rule.update_all and not is_built_in(subrule)
        if needs_hook and type(rule).update_all is Rule.update_all:
            raise TypeError(
                f"{type(subrule).__name__}.update_all would never be called from within {name}. "
                f"Define {name}.update_all, or combine the two with optax.partition."
            )


def _validate_hooks(rule: Rule) -> None:
    name = type(rule).__name__
    for hook, successor in _REMOVED_HOOKS.items():
        if callable(getattr(rule, hook, None)):
            raise TypeError(f"{name}.{hook} would never be called. Define {successor} instead.")
    for method in "init", "update", "update_all":
        for p in _get_parameters(getattr(type(rule), method)):
            is_positional = p.kind is not p.KEYWORD_ONLY
            if p.name in _OPTIONAL_KEYWORDS and is_positional and p.default is not p.empty:
                raise TypeError(f"{name}.{method} gets `{p.name}` only if it comes after a `*`.")
