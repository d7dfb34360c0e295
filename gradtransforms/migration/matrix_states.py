"""Migrates the states of Muon and SOAP from earlier releases to the current layout.

Release 0.1.0 inferred no layouts. Muon merged all axes but the last, and orthogonalized every leaf
with two axes. SOAP gave each short axis of each leaf a basis. Release 0.2.0 had the current slots,
but inferred different matrices for some leaves, or matrices for leaves that now use Adam.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gradtransforms.core import trees
from gradtransforms.core.moments import square_magnitude
from gradtransforms.core.precision import get_dtype, is_inexact
from gradtransforms.core.rule import Rule, Slot
from gradtransforms.core.slots import SlotTrees, copy_to_compute_dtype
from gradtransforms.core.tree_paths import ConversionError, Path, flatten_by_path
from gradtransforms.layout.inference import infer_layouts
from gradtransforms.layout.matrices import (
    MatrixAxes,
    reshape_from_matrices,
    reshape_to_matrices,
    vmap_over_stack,
)
from gradtransforms.optimizers.adam import Adam
from gradtransforms.optimizers.muon import Muon
from gradtransforms.optimizers.soap import Soap

Slots = dict[str, dict[Path, jax.Array]]
"""The arrays of each slot, by their paths."""
_V1_MAX_SIZE = 512


def migrate_slots(rule: Rule, slots: Slots, params: optax.Params, count: ArrayLike | None) -> Slots:
    """Convert `slots`, saved by any release, to the current layout."""
    if isinstance(rule, Muon):
        return _migrate_muon_slots(rule, slots, params, count)
    if isinstance(rule, Soap):
        return _reset_changed_bases(rule, _migrate_soap_slots(rule, slots, params), params)
    return slots


def _get_leaf_rules(
    rule: Muon | Soap, params: optax.Params
) -> dict[Path, tuple[tuple[int, ...], Any]]:
    """Return the shape and the current rule of each floating-point leaf."""
    rules = trees.align_tree(jax.tree.structure(params), rule.for_leaves(params), "rules")
    return {
        path: (jnp.shape(param), leaf_rule)
        for (path, param), leaf_rule in zip(flatten_by_path(params).items(), rules)
        if is_inexact(get_dtype(param))
    }


def _migrate_muon_slots(
    rule: Muon, slots: Slots, params: optax.Params, count: ArrayLike | None
) -> Slots:
    """Give a second moment to each leaf that was orthogonalized and now follows Adam."""
    if set(slots) not in ({"mu"}, {"mu", "nu"}) or count is None:
        return slots
    mu, nu, adam = dict(slots["mu"]), dict(slots.get("nu", {})), rule.adam.rule
    assert isinstance(adam, Adam)
    t = jnp.maximum(jnp.asarray(count, jnp.float32), 1)
    for path, (shape, leaf_rule) in _get_leaf_rules(rule, params).items():
        # Instead of a matrix's second moment, 0.1.0 stored a scalar and 0.2.0 stored None.
        was_matrix = path in mu and len(shape) > 1 and jnp.ndim(nu.get(path, 0)) == 0
        if isinstance(leaf_rule, Muon) or not was_matrix:
            continue
        # A moving average of noise keeps a known fraction of its variance. Estimating nu from m on
        # that assumption, with the mean as a floor, biases steps to be small. Zero would make them
        # huge.
        m, complement = copy_to_compute_dtype(mu[path]), rule.beta.complement
        variance_fraction = complement / (2 - complement) * rule.beta.mass(2 * t)
        squares = square_magnitude(m)
        nu[path] = jnp.maximum(squares, squares.mean()) / variance_fraction * adam.b2.mass(t)
        mu[path] = m / rule.beta.mass(t) * adam.b1.mass(t)
    return {"mu": mu, "nu": nu} if nu else slots


def _migrate_soap_slots(rule: Soap, slots: Slots, params: optax.Params) -> Slots:
    """Keep each basis that is still used, and rotate the moments out of the others."""
    leaf_rules = _get_leaf_rules(rule, params)
    if set(slots) != set(rule.slots) or any(not set(leaf_rules) <= set(x) for x in slots.values()):
        return slots  # current bases are in tuples, so are not at their parameter's path
    max_size = _V1_MAX_SIZE if rule.max_size is None else rule.max_size
    leaves, structure = trees.flatten_tree(params)
    paths = iter(flatten_by_path(params))
    states = []
    for leaf in leaves:
        path = None if leaf is None else next(paths)
        state = [slots[name].get(path) for name in rule.slots]  # type: ignore[arg-type]
        if path in leaf_rules:
            state = _migrate_soap_leaf(*leaf_rules[path], max_size, state, "/".join(path))
        states.append(state)
    return {
        name: flatten_by_path(SlotTrees(structure).build_tree(list(values), leaves))
        for name, values in zip(rule.slots, zip(*states))
    }


def _migrate_soap_leaf(
    shape: tuple[int, ...], rule: Soap | Adam, max_size: int, state: list[Slot], location: str
) -> list[Slot]:
    m, s, joined_covariances, joined_bases = map(copy_to_compute_dtype, state)
    sizes = get_rotated_sizes(shape, max_size)
    lengths = [n * n for n in sizes.values()]
    if m.shape != shape or joined_bases.size != max(sum(lengths), 1):
        raise ConversionError(
            f"the state of {location or 'the parameter'}",
            f"it does not fit the shape {shape} with max_precondition_size={max_size}.",
        )

    old_covariances = split_squares(joined_covariances, sizes)
    old_bases = split_squares(joined_bases, sizes)
    covariances = bases = None
    if isinstance(rule, Soap):
        covariances, bases = map(list, rule.init(jnp.zeros_like(m))[2:])
        matrix_count = rule.axes.stack_shape(shape)[0]
        for block, axis in _find_single_axis_blocks(rule, shape).items():
            if axis in old_bases:
                stack_shape = bases[block].shape
                bases[block] = jnp.broadcast_to(old_bases.pop(axis), stack_shape)
                covariances[block] = jnp.broadcast_to(
                    old_covariances[axis] / matrix_count, stack_shape
                )
    for axis, basis in old_bases.items():
        m = multiply_along_axis(axis, basis, m)
        s = multiply_along_axis(axis, square_magnitude(basis), s)
    return [m, s, covariances, bases]


def _find_single_axis_blocks(rule: Soap, shape: tuple[int, ...]) -> dict[int, int]:
    """Map the index of each block that covers exactly one axis to that axis."""
    blocks, axis_by_block = rule.get_blocks(rule.axes, shape), {}
    side_axes = rule.axes.groups(len(shape))[1:]
    for block_index, sizes, axes in zip((0, len(blocks.rows)), blocks, side_axes):
        non_unit_axes = [axis for axis in axes if shape[axis] > 1]
        if len(sizes) == len(non_unit_axes) == 1:
            axis_by_block[block_index] = non_unit_axes[0]
    return axis_by_block


def multiply_along_axis(axis: int, matrix: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis), precision="highest"), 0, axis)


def get_rotated_sizes(shape: tuple[int, ...], max_size: int) -> dict[int, int]:
    """Return the size of each axis to which 0.1.0's SOAP gave a basis."""
    return {axis: n for axis, n in enumerate(shape) if 1 < n <= max_size and all(shape)}


def split_squares(joined: jax.Array, sizes: dict[int, int]) -> dict[int, jax.Array]:
    """Split one of 0.1.0's flat `basis` or `covariance` arrays into a matrix for each axis."""
    parts = jax.lax.split(joined, [n * n for n in sizes.values()]) if sizes else []
    return {axis: part.reshape(n, n) for (axis, n), part in zip(sizes.items(), parts)}


def _reset_changed_bases(rule: Soap, slots: Slots, params: object) -> Slots:
    """Rotate the moments out of the bases of each leaf whose matrices have changed."""
    if set(slots) != set(rule.slots):
        return slots
    slots = {name: dict(arrays) for name, arrays in slots.items()}
    leaves = trees.flatten_tree(params)[0]
    stacks = [x.stack_axes for leaf, x in zip(leaves, infer_layouts(params)) if leaf is not None]
    stack_by_path = dict(zip(flatten_by_path(params), stacks))
    for path, (shape, leaf_rule) in _get_leaf_rules(rule, params).items():
        bases: list[jax.Array] = []
        while (key := (*path, str(len(bases)))) in slots["basis"]:
            bases.append(slots["basis"][key])
        basis_shapes = [jnp.shape(x) for x in bases]
        if not bases or basis_shapes == _get_basis_shapes(leaf_rule, shape):
            continue
        if any(jnp.shape(slots[name].get(path, 0)) != shape for name in Adam.slots):
            continue  # the caller reports the mismatch
        axes = _find_stored_axes(rule, shape, stack_by_path[path], basis_shapes, path)
        rotate_matrix = rule.get_blocks(axes, shape).rotate_matrix
        bases = list(map(copy_to_compute_dtype, bases))
        for name, factors in ("mu", bases), ("nu", list(map(square_magnitude, bases))):
            with jax.default_matmul_precision("highest"):
                matrices = reshape_to_matrices(axes, copy_to_compute_dtype(slots[name][path]))
                matrices = vmap_over_stack(rotate_matrix, matrices, factors)
            slots[name][path] = reshape_from_matrices(axes, matrices, shape)

        initial = leaf_rule.init(jnp.zeros_like(slots["mu"][path]))[2:] or ((), ())
        for name, arrays in zip(("covariance", "basis"), initial):
            for index in range(len(bases)):
                slots[name].pop((*path, str(index)), None)
            slots[name] |= {(*path, str(index)): x for index, x in enumerate(arrays)}
    return slots


def _get_basis_shapes(rule: Rule, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    if not isinstance(rule, Soap):
        return []
    stack_shape = [shape[axis] for axis in rule.axes.groups(len(shape))[0]]
    return [(*stack_shape, size, size) for size in rule.get_blocks(rule.axes, shape).sizes]


def _find_stored_axes(
    rule: Soap,
    shape: tuple[int, ...],
    stack_axes: tuple[int, ...],
    basis_shapes: list[tuple[int, ...]],
    path: Path,
) -> MatrixAxes:
    """Return the one layout that gives `basis_shapes`. 0.2.0 never reordered a layer's axes."""
    stack_axes = stack_axes[: len(basis_shapes[0]) - 2]
    layer_axes = [axis for axis in range(len(shape)) if axis not in stack_axes]
    splits = (MatrixAxes(layer_axes[:i], layer_axes[i:]) for i in range(len(layer_axes)))
    # Splits on either side of an axis of size 1 give the same matrices.
    matches = {
        axes.stack_shape(shape): axes
        for axes in splits
        if _get_basis_shapes(dataclasses.replace(rule, axes=axes), shape) == basis_shapes
    }
    if len(matches) != 1:
        raise ConversionError(
            f"the state of {'/'.join(path) or 'the parameter'}",
            f"its bases have the shapes {basis_shapes}, which identify no layout of {shape}. Give "
            "gt.soap the block_size and the `matrices=` with which the state was made.",
        )
    return next(iter(matches.values()))
