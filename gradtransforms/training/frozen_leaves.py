"""Parameters that never have a gradient, which weight decay must not move."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax

from gradtransforms.tracing.flat_jaxpr import FlatJaxpr
from gradtransforms.training.definitions import as_gradient_transformation

_ZERO_PRESERVING_PRIMITIVES = {
    "add_any", "broadcast_in_dim", "convert_element_type", "neg", "reduce_sum", "reshape",
    "reshard", "transpose",
}  # fmt: skip


def find_zero_outputs(flat: FlatJaxpr) -> list[bool]:
    """Return whether each output is zero for every input."""
    zeros = {i for i, x in flat.constants.items() if not flat.get_shape(i) and np.all(x == 0)}
    for operation in flat.operations:
        is_zero = [index in zeros for index in operation.inputs]
        if (operation.name in _ZERO_PRESERVING_PRIMITIVES and all(is_zero)) or (
            operation.name == "mul" and any(is_zero)
        ):
            zeros.update(operation.outputs)
    return [index in zeros for index in flat.outputs]


def get_leaf_name(path: str) -> str:
    """Flax NNX's optimizer unwraps variables, which removes `.value` from their paths."""
    return path.removesuffix(".value")


def freeze_leaves(tx: Any, names: Collection[str]) -> Any:
    """Return `tx`, with the updates of the leaves of these names set to zero."""
    if not names:
        return tx
    freeze = optax.freeze(functools.partial(_mask_leaves, names))
    return optax.chain(as_gradient_transformation(tx), freeze)


def _mask_leaves(names: Collection[str], tree: Any) -> Any:
    start = int(isinstance(tree, optax.LookaheadParams))  # skips the key `.fast` or `.slow`
    return jax.tree.map_with_path(
        lambda path, _: get_leaf_name(jax.tree_util.keystr(path[start:])) in names, tree
    )


def format_frozen_optimizer(code: str, names: list[str]) -> str:
    """Return the Python expression for `freeze_leaves`, given that of its optimizer."""
    path = "path[isinstance(tree, optax.LookaheadParams):]"
    test = f"jax.tree_util.keystr({path}).removesuffix('.value') in {names}"
    mask = f"lambda tree: jax.tree.map_with_path(lambda path, _: {test}, tree)"
    return f"optax.chain({code}, optax.freeze({mask}))" if names else code
