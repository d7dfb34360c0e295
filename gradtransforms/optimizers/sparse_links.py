"""Chain links that accept `SparseRows`."""

import jax
import jax.numpy as jnp
import optax

from gradtransforms.core import trees
from gradtransforms.core.slots import copy_to_compute_dtype
from gradtransforms.core.sparse import SparseRows
from gradtransforms.core.validation import Scalar, validate_scalar
from gradtransforms.geometry.scaling import compute_inner_product, compute_shared_scale


def _get_row_counts(
    link_name: str, updates: optax.Updates, params: optax.Params
) -> list[int | None]:
    """Return the number of rows in the table of each sparse leaf, and None for the other leaves."""
    leaves, structure = trees.flatten_tree(updates)
    if not any(isinstance(leaf, SparseRows) for leaf in leaves):
        return [None] * len(leaves)
    if params is None:
        raise ValueError(
            f"{link_name} needs the size of each table: call update(grads, state, params)."
        )

    def get_row_count(gradient: jax.Array | SparseRows, param: jax.Array, path: str) -> int | None:
        if not isinstance(gradient, SparseRows):
            return None
        trees.assert_compatible(gradient, param, "parameter", path)
        return len(param)

    aligned = trees.align_tree(structure, params, "parameters")
    return list(map(get_row_count, leaves, aligned, trees.get_paths(updates)))


def densify() -> optax.GradientTransformation:
    """Turn `SparseRows` into dense tables, so that any optax link can follow. It needs `params`.

    >>> tx = optax.chain(gt.densify(), optax.adam(0.1))
    >>> table = jnp.zeros(3)
    >>> tx.update(gt.SparseRows([1], [2.0]), tx.init(table), table)[0].shape
    (3,)
    """

    def transform_updates(updates: optax.Updates, params: optax.Params) -> optax.Updates:
        leaves, structure = trees.flatten_tree(updates)
        row_counts = _get_row_counts("densify", updates, params)
        return structure.unflatten(
            g if n is None else g.to_dense(n) for g, n in zip(leaves, row_counts)
        )

    return optax.stateless(transform_updates)


def clip_by_global_norm(max_norm: Scalar) -> optax.GradientTransformation:
    """Scale dense and sparse gradients by min(1, max_norm / ‖g‖₂), after adding repeated rows.

    Sparse gradients need `params`, whose row counts identify the padding indices.

    >>> tx, table = gt.clip_by_global_norm(1.0), jnp.zeros(3)
    >>> tx.update(gt.SparseRows([1, 1], [2.0, 2.0]), tx.init(table), table)[0].values.tolist()
    [0.5, 0.5]
    """
    limit = validate_scalar("max_norm", max_norm, "in [0, inf]", lambda x: x >= 0)

    def get_entries(gradient: jax.Array | SparseRows, row_count: int | None) -> jax.Array:
        if isinstance(gradient, SparseRows):
            return gradient.merged(row_count).values
        return copy_to_compute_dtype(jnp.asarray(gradient))

    def scale_array(x: jax.Array, factor: jax.Array) -> jax.Array:
        return (factor * x).astype(jnp.result_type(x, 1.0))

    def scale_gradient(
        gradient: jax.Array | SparseRows, factor: jax.Array
    ) -> jax.Array | SparseRows:
        if isinstance(gradient, SparseRows):
            return gradient.replace_values(scale_array(gradient.values, factor))
        return gradient if trees.is_absent(gradient) else scale_array(gradient, factor)

    def transform_updates(updates: optax.Updates, params: optax.Params) -> optax.Updates:
        leaves, structure = trees.flatten_tree(updates)
        row_counts = _get_row_counts("clip_by_global_norm", updates, params)
        arrays = [get_entries(g, n) for g, n in zip(leaves, row_counts) if not trees.is_absent(g)]
        if not arrays:
            return updates
        with jax.numpy_dtype_promotion("standard"):
            scale = compute_shared_scale(arrays)
            total = sum(compute_inner_product(x / scale, x / scale) for x in arrays)
            norm, bound = jnp.sqrt(jnp.where(total == 0, 1, total)), limit / scale
            factor = jnp.where(norm <= bound, 1, jnp.minimum(bound, norm) / norm)
            return structure.unflatten([scale_gradient(g, factor) for g in leaves])

    return optax.stateless(transform_updates)
