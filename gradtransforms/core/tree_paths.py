"""Access to a saved tree by key path, since a checkpoint library may change its containers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

type Path = tuple[str, ...]


class ConversionError(ValueError):
    def __init__(self, location: str, reason: str) -> None:
        super().__init__(f"Cannot convert {location}: {reason}")


def _format_key(key: object) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def get_children(node: object) -> dict[str, chex.ArrayTree]:
    """Return the children of `node` that contain an array, by key or index."""
    entries = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {_format_key(path[0]): x for path, x in entries if path and jax.tree.leaves(x)}


def flatten_by_path(tree: chex.ArrayTree) -> dict[Path, jax.Array]:
    """Return the arrays of `tree` in order, by path, omitting the `value` key of Flax boxes."""
    arrays = {}
    for keys, array in jax.tree.leaves_with_path(tree):
        path = tuple(map(_format_key, keys))
        while path[-1:] == ("value",):
            path = path[:-1]
        arrays[path] = array
    return arrays


def restore_array(array: jax.Array, template: ArrayLike, location: str) -> jax.Array:
    """Return a copy of `array` with the dtype and the sharding of `template`."""
    template = jnp.asarray(template)
    if jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(array) if is_key else array
        return jax.random.wrap_key_data(jnp.array(data), impl=jax.random.key_impl(template))
    if np.shape(array) != template.shape:
        raise ConversionError(
            location, f"its shape is {np.shape(array)}, and must be {template.shape}."
        )
    copy = jnp.array(array, template.dtype)
    if isinstance(template, jax.core.Tracer) or not template.committed:
        return copy
    return jax.device_put(copy, template.sharding)
