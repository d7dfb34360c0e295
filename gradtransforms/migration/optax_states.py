"""Maps the state of each optax optimizer to the fields of the equivalent rule."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gradtransforms.core.moments import square_magnitude
from gradtransforms.core.rule import Rule, is_built_in
from gradtransforms.core.rule_transformation import RuleTransformation
from gradtransforms.core.slots import copy_to_compute_dtype
from gradtransforms.core.tree_paths import ConversionError, get_children
from gradtransforms.core.validation import Scalar, evaluate_schedule
from gradtransforms.optimizers.adagrad import AdaGrad
from gradtransforms.optimizers.adam import Adam
from gradtransforms.optimizers.rmsprop import RMSProp
from gradtransforms.optimizers.sgd import Momentum
from gradtransforms.optimizers.steepest import Lion

# Each of optax's states, with its fields and the rules that continue it.
_OPTAX_STATES: dict[str, tuple[set[str], tuple[type[Rule], ...]]] = {
    "TraceState": ({"trace"}, (Momentum, RMSProp)),
    "ScaleByRssState": ({"sum_of_squares"}, (AdaGrad,)),
    "ScaleByRmsState": ({"nu"}, (RMSProp,)),
    "ScaleByRStdDevState": ({"mu", "nu"}, (RMSProp,)),
    "ScaleByRmsWithCountState": ({"count", "nu"}, (Adam,)),
    "ScaleByAdamState": ({"count", "mu", "nu"}, (Adam,)),
    "ScaleByLionState": ({"count", "mu"}, (Lion,)),
}


def convert_optax_fields(
    state: optax.OptState, transformation: RuleTransformation, location: str, is_injected: bool
) -> dict[str, chex.ArrayTree]:
    """Return the fields of optax's `state`, converted to `transformation`'s conventions."""
    rule = transformation.rule
    fields: dict[str, chex.ArrayTree] = {}
    for link in _flatten_chain(state):
        link_fields = get_children(link)
        if set(link_fields) != {"count"}:  # a count alone belongs to a schedule
            _assert_equivalent(rule, link, location)
        if duplicates := set(link_fields) & set(fields) - {"count"}:
            raise ConversionError(
                location, f"more than one of its links holds {sorted(duplicates)}."
            )
        fields = link_fields | fields

    if isinstance(rule, Adam) and "nu" in fields and "mu" not in fields and _has_zero_b1(rule):
        fields["mu"] = optax.tree.zeros_like(fields["nu"])
    if isinstance(rule, RMSProp) and rule.centered and {"mu", "nu"} <= set(fields):
        fields["nu"] = jax.tree.map(_compute_variance, fields["nu"], fields["mu"])
    if isinstance(rule, RMSProp) and "trace" in fields and "trace" in rule.slots:
        if is_injected:
            raise ConversionError(location, "`trace` holds a rate that inject_hyperparams hides.")
        count = fields.get("count", 0)
        rate = evaluate_schedule("learning_rate", transformation.learning_rate, count)
        fields["trace"] = _divide_by_rate(fields["trace"], rate, location)
    return fields


def is_chain(state: optax.OptState) -> bool:
    """Whether this is a tuple of links' states, which Flax saves under the keys "0", "1", …"""
    if isinstance(state, dict):
        return all(str(key).isdigit() for key in state)
    return type(state) in (tuple, list) or state is None


def _flatten_chain(state: optax.OptState) -> list[optax.OptState]:
    child_nodes = get_children(state)
    if is_chain(state):
        return [link for child in child_nodes.values() for link in _flatten_chain(child)]
    # `optax.masked` around a schedule of weight decay.
    if set(get_children(child_nodes.get("inner_state"))) == {"count"}:
        return [child_nodes["inner_state"]]
    return [state] if child_nodes else []


def _assert_equivalent(rule: Rule, link: optax.OptState, location: str) -> None:
    fields, state_name = set(get_children(link)), type(link).__name__
    if isinstance(link, dict):
        state_name = next((name for name, x in _OPTAX_STATES.items() if x[0] == fields), state_name)
    # A user's rule may have any optax link within it, so only its slots' names are checked.
    if state_name not in _OPTAX_STATES or (
        is_built_in(rule) and not isinstance(rule, _OPTAX_STATES[state_name][1])
    ):
        raise ConversionError(
            location,
            f"{type(rule).__name__} cannot continue from a {state_name} of {sorted(fields)}.",
        )


def _has_zero_b1(adam: Adam) -> bool:
    return not isinstance(adam.b1.complement, jax.core.Tracer) and adam.b1.complement == 1


def _compute_variance(mean_square: ArrayLike, mean: ArrayLike) -> jax.Array:
    mean_square, mean = copy_to_compute_dtype(mean_square), copy_to_compute_dtype(mean)
    return jnp.maximum(mean_square.real - square_magnitude(mean), 0)


def _divide_by_rate(trace: chex.ArrayTree, rate: Scalar, location: str) -> chex.ArrayTree:
    """optax's RMSProp accumulates steps, where `RMSProp` accumulates directions."""
    if rate != 0:
        return jax.tree.map(lambda x: copy_to_compute_dtype(x) / -float(rate), trace)
    if any(jnp.any(x) for x in jax.tree.leaves(trace)):
        raise ConversionError(
            location, "`trace` holds past steps, which a rate of 0 cannot continue."
        )
    return trace
