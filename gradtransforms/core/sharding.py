"""Keeping state sharded like its parameter, also for rules that mix entries."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _add_dependency(x: jax.Array, template: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """Make `x` depend on `template`, since `jit` propagates no sharding from unused arguments."""
    if not isinstance(template, jax.core.Tracer) or x.shape != template.shape:
        return x
    mesh = jax.typeof(template).sharding.mesh
    if not (mesh.auto_axes or mesh.explicit_axes):
        return x
    return jnp.where(True, x, template.real.astype(x.dtype))


def make_sharded_zeros(param: jax.Array | jax.ShapeDtypeStruct, dtype: DTypeLike) -> jax.Array:
    """Return zeros that are sharded like `param`, also under `jit`."""
    return _add_dependency(jnp.zeros_like(param, dtype), param)


def call_with_auto_axes(
    function: Callable[[chex.ArrayTree], chex.ArrayTree],
    inputs: chex.ArrayTree,
    output_template: chex.ArrayTree,
) -> chex.ArrayTree:
    """Call `function(inputs)` with automatic mesh axes. Shard the result like `output_template`.

    JAX rejects a product or a reshape over an explicitly sharded axis unless it is told how to
    shard the result, which a rule cannot know.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(inputs))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(inputs)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, output_template)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(inputs)


def propagate_sharding(tree: chex.ArrayTree, templates: chex.ArrayTree) -> chex.ArrayTree:
    """Make `jit` shard each array of `tree` like the corresponding array of `templates`."""

    def propagate_to_leaf(x: chex.ArrayTree, template: chex.ArrayTree) -> chex.ArrayTree:
        are_arrays = isinstance(x, jax.Array) and isinstance(template, jax.Array)
        return _add_dependency(x, template) if are_arrays else x

    return jax.tree.map(propagate_to_leaf, tree, templates, is_leaf=lambda x: x is None)
