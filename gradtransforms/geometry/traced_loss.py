"""A loss at fixed parameters, traced once, as a function of its floating-point leaves."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradtransforms.core import trees
from gradtransforms.core.precision import get_compute_dtype, get_dtype, is_inexact
from gradtransforms.core.trees import Mask
from gradtransforms.geometry import norms

Vector = list[jax.Array]


class TracedLoss:
    """`leaves` are the floating-point parameters, upcast, and `gradient` is a function of them.

    `gradient` is also a pytree of the arrays that the loss closes over. Passed to `jit` as an
    argument, it keeps a data set out of the program, where XLA would constant-fold it slowly.
    """

    def __init__(self, loss: Callable[[optax.Params], jax.Array], params: optax.Params) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function of the parameters, but is {loss!r}.")
        self._loss, self._params = loss, params
        self._all_leaves, self._structure = trees.flatten_tree(params)
        in_module = _find_module_leaves(params)
        self._indices = [
            i for i, x in enumerate(self._all_leaves) if _is_differentiable(x, in_module[i])
        ]
        if not self._indices:
            raise ValueError("params has no floating-point leaf.")
        stored_dtypes = [get_dtype(self._all_leaves[i]) for i in self._indices]
        compute_dtypes = list(map(get_compute_dtype, stored_dtypes))
        self.leaves = [
            jnp.asarray(self._all_leaves[i], dtype)
            for i, dtype in zip(self._indices, compute_dtypes)
        ]
        paths = trees.get_paths(params)
        self.paths = [paths[i] for i in self._indices]
        try:
            self.gradient = self._trace_gradient(compute_dtypes)
        except TypeError:  # a convolution or a scan may require its 16-bit dtype
            if compute_dtypes == stored_dtypes:
                raise
            self.gradient = self._trace_gradient(stored_dtypes)

    def _trace_gradient(self, dtypes: list[np.dtype]) -> Callable[[Vector], Vector]:
        def compute_loss(leaves: Vector) -> jax.Array:
            dynamic_leaves = {
                i: x.astype(dtype) for i, x, dtype in zip(self._indices, leaves, dtypes)
            }
            merged = [dynamic_leaves.get(i, x) for i, x in enumerate(self._all_leaves)]
            params = self._structure.unflatten(merged)
            value = self._loss(params)
            if isinstance(value, tuple | dict) or jnp.shape(value):
                shapes = jax.tree.map(jnp.shape, value)
                raise ValueError(f"loss must return one scalar, but returned shape {shapes}.")
            return value

        # An accelerator's default matmul precision is too low to measure curvature.
        with jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(jax.grad(compute_loss))(self.leaves)

        def compute_gradient(constants: Vector, leaves: Vector) -> Vector:
            return [g.conj() for g in jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)]

        return jax.tree_util.Partial(compute_gradient, jax.device_put(list(traced.consts)))

    def make_steepest_map(
        self, norm: norms.Norm | Mask
    ) -> Callable[[Vector], tuple[Vector, jax.Array]]:
        """Return the map from a gradient to its unit direction and dual norm."""
        tree_norm = norms.validate_norm(norm)
        leaf_norms = norms.resolve_leaf_norms(tree_norm, self._params)
        dynamic_norms = []
        for i, x, path in zip(self._indices, self.leaves, self.paths):
            with trees.add_leaf_error_context(path, x.shape):
                dynamic_norms.append(norms.validate_leaf_norm(leaf_norms[i], x.shape))
        return functools.partial(norms.compute_steepest_direction, tree_norm, dynamic_norms)


def _find_module_leaves(params: object) -> list[bool]:
    """For each leaf of `trees.flatten(params)`, whether it lies in a callable node at any depth."""
    nodes = jax.tree.leaves(params, is_leaf=lambda x: x is None or callable(x))
    return [callable(node) for node in nodes for _ in trees.flatten_tree(node)[0]]


def _is_differentiable(leaf: object, in_module: bool) -> bool:
    """In a module, such as Equinox's, a Python float is a constant like a dropout rate."""
    is_numeric = hasattr(leaf, "dtype") or (isinstance(leaf, float | complex) and not in_module)
    return is_numeric and is_inexact(get_dtype(leaf))
