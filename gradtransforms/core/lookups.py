"""Differentiating a loss that looks up rows, without forming a dense gradient.

The loss is traced, and then replayed with a zero added to the result of each lookup. The gradient
with respect to that zero is the gradient of the rows that were read.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.typing import ArrayLike

from gradtransforms.core import trees
from gradtransforms.core.precision import get_dtype, is_inexact
from gradtransforms.core.sparse import SparseRows
from gradtransforms.core.trees import Mask


class _TracedTable(NamedTuple):
    """A table, or a cast of it, as an intermediate value of the traced loss."""

    array: jax.Array
    leaf_index: int
    path: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Lookup:
    indices: jax.Array
    leaf_index: int = dataclasses.field(metadata={"static": True})
    row_axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """The result's axes that index within a row. The others index `indices`."""


type _Operand = jax.Array | _TracedTable


def _unwrap_table(value: _Operand) -> jax.Array:
    return value.array if isinstance(value, _TracedTable) else value


def _match_lookup(
    equation: JaxprEqn, leaf_index: int, table: jax.Array, *starts: jax.Array
) -> _Lookup | None:
    """Return the lookup that `equation` performs, or None unless it reads entire rows."""
    name, params = equation.primitive.name, equation.params
    if name in ("slice", "dynamic_slice"):
        row_count, *row_shape = equation.outvars[0].aval.shape  # type: ignore[attr-defined]
        if tuple(row_shape) != table.shape[1:]:
            return None
        if name == "slice":
            first, stride = params["start_indices"][0], (params["strides"] or (1,))[0]
        else:
            start = jnp.clip(_upcast_indices(starts[0]), 0, len(table) - row_count)
            first, stride = start.astype(jnp.int32), 1
        indices = first + stride * jnp.arange(row_count, dtype=jnp.int32)
        return _Lookup(indices, leaf_index, tuple(range(1, table.ndim)))
    if name != "gather" or tuple(params["slice_sizes"]) != (1, *table.shape[1:]):
        return None
    axes = params["dimension_numbers"]
    if axes.start_index_map[:1] != (0,) or axes.operand_batching_dims:
        return None
    indices = _upcast_indices(starts[0][..., 0])
    if params["mode"] == jax.lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, len(table) - 1)
    return _Lookup(indices, leaf_index, axes.offset_dims)


def _upcast_indices(indices: ArrayLike) -> jax.Array:
    indices = jnp.asarray(indices)
    return indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)


def _replay_jaxpr(
    closed_jaxpr: ClosedJaxpr, inputs: Sequence[_Operand], on_lookup: Callable[..., jax.Array]
) -> list[_Operand]:
    """Evaluate `closed_jaxpr`, passing each lookup through `on_lookup(lookup, rows)`."""
    jaxpr = closed_jaxpr.jaxpr
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed_jaxpr.consts, *inputs]))

    def read_atom(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else environment[atom]

    for equation in jaxpr.eqns:
        results = _evaluate_equation(equation, list(map(read_atom, equation.invars)), on_lookup)
        environment.update(zip(equation.outvars, results))
    return list(map(read_atom, jaxpr.outvars))


def _evaluate_equation(
    equation: JaxprEqn, inputs: list[_Operand], on_lookup: Callable[..., jax.Array]
) -> list[_Operand]:
    primitive, arrays = equation.primitive, list(map(_unwrap_table, inputs))
    table = next((x for x in inputs if isinstance(x, _TracedTable)), None)
    if table is not None and primitive.name == "jit":
        return _replay_jaxpr(equation.params["jaxpr"], inputs, on_lookup)
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    results = result if primitive.multiple_results else [result]
    if table is None or primitive.name == "stop_gradient":
        return results
    if primitive.name in ("convert_element_type", "copy") and is_inexact(result.dtype):
        return [table._replace(array=result)]
    lookup = _match_lookup(equation, table.leaf_index, *arrays)
    if lookup is None:
        raise TypeError(
            f"The sparse table at {table.path} can only be read by whole rows, as in "
            f"table[indices] or jnp.take(table, indices, axis=0), but the loss passes it to "
            f"`{primitive.name}`. Look the rows up first, or leave this leaf out of `tables`."
        )
    return [on_lookup(lookup, result)]


def _concatenate_gradients(
    table: jax.Array, reads: Sequence[tuple[_Lookup, jax.Array]]
) -> SparseRows:
    """Concatenate the gradients of all lookups in `table`."""
    parts = [SparseRows([], table[:0])]
    for lookup, values in reads:
        indices, row_axes = lookup.indices, lookup.row_axes
        values = jnp.moveaxis(values, row_axes, range(-len(row_axes), 0))
        values = values.reshape(indices.size, *table.shape[1:]).astype(table.dtype)
        parts.append(SparseRows(indices.ravel(), values))
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *(parts[1:] or parts))


def sparse_value_and_grad(
    loss: Callable[..., Any], tables: Mask = True, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, but the gradients of `tables` are returned as `SparseRows`.

    The loss needs no change, and must be traceable by `jit`. It may read a table by
    whole rows any number of times: by indexing, by `jnp.take`, or through a Flax or Equinox
    embedding, also inside its own `jit` or `vmap`. Any other use of a table is an error.

    Args:
        loss: a function of the parameters and any further arguments.
        tables: a tree of booleans, a prefix of one, or a function of the parameters returning one.
            A scalar has no rows, so its gradient is always dense.
        has_aux: whether the loss returns a pair, as in JAX.

    >>> loss = lambda weights, words: weights[words].sum()
    >>> value, grad = gt.sparse_value_and_grad(loss)(jnp.zeros(1000), jnp.array([3, 7]))
    >>> grad.indices.tolist(), grad.values.tolist()
    ([3, 7], [1.0, 1.0])
    """
    selector = trees.LeafSelector.from_choices("tables", tables)

    @functools.wraps(loss)
    def value_and_grad(
        params: optax.Params, *args: object, **kwargs: object
    ) -> tuple[Any, optax.Updates]:
        leaves, structure = trees.flatten_tree(params)
        is_table, paths = selector.resolve_choices(params, structure), trees.get_paths(params)
        sparse = {
            i: _TracedTable(jnp.asarray(x), i, paths[i])
            for i, x in enumerate(leaves)
            if x is not None and is_table[i] and jnp.ndim(x) and is_inexact(get_dtype(x))
        }
        dense = [None if i in sparse else x for i, x in enumerate(leaves)]
        traced, shapes = jax.make_jaxpr(
            lambda leaves: loss(structure.unflatten(leaves), *args, **kwargs), return_shape=True
        )(leaves)
        if has_aux and not (isinstance(shapes, tuple | list) and len(shapes) == 2):
            raise TypeError(f"With has_aux=True the loss must return a pair, but gave {shapes}.")

        def replay_loss(dense: list[Any], zeros: list[jax.Array] | None) -> Any:
            lookups: list[_Lookup] = []
            row_arrays: list[jax.Array] = []

            def record_lookup(lookup: _Lookup, rows: jax.Array) -> jax.Array:
                lookups.append(lookup)
                row_arrays.append(rows)
                return rows if zeros is None else rows + zeros[len(row_arrays) - 1]

            inputs = [sparse.get(i, x) for i, x in enumerate(dense) if leaves[i] is not None]
            outputs = map(_unwrap_table, _replay_jaxpr(traced, inputs, record_lookup))
            output = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
            return output[0] if has_aux else output, (output, lookups, row_arrays)

        zeros = list(map(jnp.zeros_like, jax.eval_shape(lambda: replay_loss(dense, None)[1][2])))
        differentiate = jax.grad(replay_loss, (0, 1), has_aux=True, allow_int=True)
        (grads, values), (output, lookups, _) = differentiate(dense, zeros)
        for i, table in sparse.items():
            reads = [pair for pair in zip(lookups, values) if pair[0].leaf_index == i]
            grads[i] = _concatenate_gradients(table.array, reads)
        return output, structure.unflatten(grads)

    return value_and_grad
