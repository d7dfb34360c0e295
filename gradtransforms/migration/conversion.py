"""Converts the state of optax, or of an earlier release, to continue a run."""

import collections
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtransforms.core.precision import get_dtype, is_inexact, is_low_precision
from gradtransforms.core.rule import get_all_slots
from gradtransforms.core.rule_transformation import InitCall, RuleTransformation, record_init_calls
from gradtransforms.core.state import is_state, make_state
from gradtransforms.core.tree_paths import (
    ConversionError,
    Path,
    flatten_by_path,
    get_children,
    restore_array,
)
from gradtransforms.migration.matrix_states import migrate_slots
from gradtransforms.migration.optax_states import convert_optax_fields, is_chain
from gradtransforms.optimizers.rmsprop import RMSProp


def convert_state(
    state: optax.OptState, tx: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """Return the state with which `tx` continues a run that had reached `state` and `params`.

    What cannot be converted raises a `ValueError` that names it. No state records its optimizer's
    hyperparameters, so `tx` must have the same ones.

    Args:
        state: the state of `tx`'s equivalent in optax, or of `tx` in any release and with any
            dtypes. It may be the dicts and lists that a checkpoint library restores when it has no
            target. From release 0.1.0, it may also be the list `jax.tree.leaves(state)`.
        tx: an optimizer, a link, or any optax chain or wrapper of them.
        params: the parameters as `tx.init` would get them.

    >>> optax_tx, tx, params = optax.sgd(0.5, 0.5), gt.sgd(0.5, 0.5), jnp.zeros(())
    >>> _, state = optax_tx.update(4.0, optax_tx.init(params))
    >>> float(tx.update(0.0, gt.convert_state(state, tx, params))[0])
    -1.0
    """
    with record_init_calls() as init_calls:
        template = tx.init(params)
    if isinstance(state, list) and all(map(_is_array, state)):
        state = _unflatten_v1_state(state, template, init_calls)
    with jax.numpy_dtype_promotion("standard"):
        return _convert_node(state, template, init_calls, "state", is_injected=False)


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)


def _unflatten_v1_state(
    arrays: list[Any], template: optax.OptState, init_calls: dict[int, InitCall]
) -> optax.OptState:
    """Return the 0.1.0 state whose leaves are `arrays`."""
    queue = collections.deque(arrays)

    def pop_array(_: object = None) -> optax.OptState:
        if not queue:
            raise ConversionError("state", f"its {len(arrays)} arrays are too few for `tx`.")
        return queue.popleft()

    def unflatten_node(node: object) -> optax.OptState:
        if id(node) not in init_calls:
            return pop_array()
        transformation, params, _ = init_calls[id(node)]
        fields = {}
        # Some links had no count in 0.1.0.
        if transformation.counted and (not queue or not is_inexact(get_dtype(queue[0]))):
            fields["count"] = pop_array()
        for name in get_all_slots(transformation.rule):
            fields[name] = jax.tree.map(pop_array, params)
        if transformation.learning_rate is not None:
            masters = jax.tree.map(
                lambda x: pop_array() if is_low_precision(get_dtype(x)) else None, params
            )
            fields["master"] = masters if jax.tree.leaves(masters) else pop_array()
        return make_state(fields)

    state = jax.tree.map(unflatten_node, template, is_leaf=lambda node: id(node) in init_calls)
    if queue:
        raise ConversionError("state", f"its {len(arrays)} arrays are too many for `tx`.")
    return state


def _convert_node(
    saved: optax.OptState,
    template: optax.OptState,
    init_calls: dict[int, InitCall],
    location: str,
    is_injected: bool,
) -> optax.OptState:
    """Convert the rules' states in `template`, and copy those of chains and wrappers."""
    if id(template) in init_calls:
        return _convert_rule_state(saved, init_calls[id(template)], location, is_injected)
    if _is_array(template) and _is_array(saved):
        return restore_array(saved, template, location)
    saved_children, expected = get_children(saved), get_children(template)
    if not _is_same_node_type(saved, template) or not set(saved_children) <= set(expected):
        raise ConversionError(
            location, f"it is {_describe_node(saved)}, but `tx` has {_describe_node(template)}."
        )
    is_injected = is_injected or "hyperparams" in expected
    child_nodes, structure = jax.tree.flatten(template, is_leaf=lambda x: x is not template)
    names = iter(expected)

    def convert_child(child: optax.OptState) -> optax.OptState:
        if not jax.tree.leaves(child):
            return child
        name = next(names)
        return _convert_node(
            saved_children.get(name), child, init_calls, f"{location}/{name}", is_injected
        )

    return jax.tree.unflatten(structure, map(convert_child, child_nodes))


def _is_same_node_type(saved: optax.OptState, template: optax.OptState) -> bool:
    if hasattr(saved, "_fields") and hasattr(template, "_fields"):
        return type(saved).__name__ == type(template).__name__
    return _is_array(saved) == _is_array(template)


def _describe_node(node: object) -> str:
    if node is None:
        return "missing"
    if _is_array(node):
        return "an array"
    return f"a {type(node).__name__} with arrays under {list(get_children(node))}"


def _convert_rule_state(
    saved: optax.OptState, init_call: InitCall, location: str, is_injected: bool
) -> optax.OptState:
    transformation, params, template = init_call
    if not jax.tree.leaves(params):
        return template
    fields = _get_saved_fields(saved, transformation, location, is_injected)
    count, masters = fields.pop("count", None), flatten_by_path(fields.pop("master", None))
    has_schedule = callable(transformation.learning_rate) or callable(transformation.weight_decay)
    if count is None and has_schedule:
        raise ConversionError(location, "it has no `count` at which to continue the schedule.")
    slots = {name: flatten_by_path(tree) for name, tree in fields.items()}
    slots = migrate_slots(transformation.rule, slots, params, count)

    required = {*get_children(template)} - {"count", "master"}
    if not required <= set(slots) <= set(template._fields):
        rule_name = type(transformation.rule).__name__
        raise ConversionError(
            location, f"it holds {sorted(slots)}, but {rule_name} needs {sorted(required)}."
        )
    converted = {}
    for name in sorted(required):
        known_paths = {*flatten_by_path(params), *flatten_by_path(getattr(template, name))}
        if unknown := set(slots[name]) - known_paths:
            raise ConversionError("/".join((location, name, *min(unknown))), "no such parameter.")
        converted[name] = _restore_tree(getattr(template, name), slots[name], f"{location}/{name}")
    if count is not None and transformation.counted:
        converted["count"] = restore_array(count, template.count, f"{location}/count")
    if "master" in template._fields:
        # A weight with no saved copy keeps its initial one, as does the placeholder.
        saved_masters = {path: x for path, x in masters.items() if is_inexact(get_dtype(x))}
        initial_masters = flatten_by_path(template.master)
        if all(is_inexact(x.dtype) for x in initial_masters.values()):
            converted["master"] = _restore_tree(
                template.master, initial_masters | saved_masters, f"{location}/master"
            )
    return template._replace(**converted)


def _get_saved_fields(
    saved: optax.OptState, transformation: RuleTransformation, location: str, is_injected: bool
) -> dict[str, chex.ArrayTree]:
    if is_chain(saved) or not (is_state(saved) or isinstance(saved, dict)):
        return convert_optax_fields(saved, transformation, location, is_injected)
    is_centered = isinstance(transformation.rule, RMSProp) and transformation.rule.centered
    if is_centered and isinstance(saved, dict) and set(saved) == {"mu", "nu"}:
        raise ConversionError(
            location,
            "`nu` is a mean square in optax and a variance here, and a dict does not say which. "
            "Restore it with its own optimizer's init(params) as the target.",
        )
    # Adam and centered RMSProp have the same fields, in another order.
    slot_names = get_all_slots(transformation.rule)
    common_fields = [name for name in getattr(saved, "_fields", ()) if name in slot_names]
    if common_fields != [name for name in slot_names if name in common_fields]:
        raise ConversionError(location, f"its fields {saved._fields} are another optimizer's.")
    return get_children(saved)


def _restore_tree(
    template: chex.ArrayTree, arrays: dict[Path, jax.Array], location: str
) -> chex.ArrayTree:
    """Return a tree like `template` whose leaves come from `arrays`."""
    leaves = []
    for path, leaf in flatten_by_path(template).items():
        name = "/".join((location, *path))
        if path not in arrays:
            raise ConversionError(name, "it was not saved.")
        # optax stores the second moment of a complex weight as a complex number.
        array = arrays[path] if jnp.iscomplexobj(leaf) else np.real(arrays[path])
        leaves.append(restore_array(array, leaf, name))
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
