"""Combines a model's inferred layout with the user's `matrices` argument."""

import functools
from collections.abc import Callable

import chex
import optax

from gradtransforms.core import trees
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.layout.inference import LeafLayout, infer_layouts
from gradtransforms.layout.matrices import MatrixAxes


def validate_matrices(matrices: Mask | None) -> LeafSelector | None:
    """Check the `matrices` argument of `muon` or `soap`."""
    return None if matrices is None else LeafSelector.from_choices("matrices", matrices, MatrixAxes)


def map_matrices(
    make_matrix_value: Callable[[MatrixAxes, tuple[int, ...]], object],
    default: object,
    params: optax.Params,
    matrices: LeafSelector | None,
    is_eligible: Callable[[LeafLayout, bool], bool],
) -> chex.ArrayTree:
    """Return a tree like `params` of `make_matrix_value(axes, shape)` or `default`.

    `is_eligible(layout, is_requested)` decides for a leaf that `matrices` sets to True
    (`is_requested`) or to None.
    """
    leaves, structure = trees.flatten_tree(params)
    choices = (
        [None] * len(leaves) if matrices is None else matrices.resolve_choices(params, structure)
    )
    # Leaves with equal layouts then share one trace.
    make_matrix_value = functools.cache(make_matrix_value)
    layouts, paths = infer_layouts(params), trees.get_paths(params)
    results = []
    for leaf, choice, layout, path in zip(leaves, choices, layouts, paths):
        if choice is False or 0 in getattr(leaf, "shape", (0,)):
            results.append(default)
            continue
        with trees.add_leaf_error_context(path, leaf.shape):
            if isinstance(choice, MatrixAxes):
                choice.stack_shape(leaf.shape)
                results.append(make_matrix_value(choice, leaf.shape))
            elif layout.kind != "scalar" and is_eligible(layout, choice is True):
                results.append(make_matrix_value(layout.get_matrix_axes(), leaf.shape))
            else:
                results.append(default)
    return structure.unflatten(results)
