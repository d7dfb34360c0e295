"""Norms, each defined by the direction of steepest ascent for a gradient."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy.typing as npt
import optax

from gradtransforms.core import trees
from gradtransforms.core.moments import square_magnitude
from gradtransforms.core.precision import get_compute_dtype, get_dtype
from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.trees import LeafSelector, Mask
from gradtransforms.core.validation import Scalar, validate_scalar
from gradtransforms.geometry import scaling
from gradtransforms.geometry.polar import compute_polar_factor
from gradtransforms.layout.inference import infer_layouts
from gradtransforms.layout.matrices import MatrixAxes

__all__ = ["L1", "L2", "Linf", "Lp", "Norm", "Spectral"]


class Norm(PyTreeDataclass):
    """A norm on arrays. To add one, subclass this and define `unit`.

    >>> class LargestRow(gt.norms.Norm):
    ...     def unit(self, g):
    ...         return jax.vmap(gt.norms.L2().direction)(g)
    >>> float(LargestRow().dual([[3.0, 4.0], [0.0, 2.0]]))
    7.0
    """

    spans_tree = False
    """Whether a tree's norm is this norm of its leaves' norms, and not their maximum."""

    def unit(self, g: jax.Array) -> jax.Array:
        """Return the unit-norm array best aligned with `g`, whose largest entry is near 1."""
        raise NotImplementedError(f"{type(self).__name__} must define unit(g).")

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` if the norm is not defined on arrays of this shape."""

    def direction(self, g: npt.ArrayLike) -> jax.Array:
        """The d of norm 1 that maximizes ⟨g, d⟩, for g of any size. It is zero if g is."""
        g = _to_compute_array(g)
        if not g.size:
            return g
        with jax.numpy_dtype_promotion("standard"):
            is_zero = jnp.all(g == 0)
            scaled = jnp.where(is_zero, 1, g / scaling.compute_safe_scale(g))
            return jnp.where(is_zero, 0, self.unit(scaled))

    def dual(self, g: npt.ArrayLike) -> jax.Array:
        """The dual norm ‖g‖* = ⟨g, direction(g)⟩."""
        return scaling.compute_inner_product(_to_compute_array(g), self.direction(g))


def _to_compute_array(g: npt.ArrayLike) -> jax.Array:
    g = jnp.asarray(g)
    return g.astype(get_compute_dtype(get_dtype(g)))


class L2(Norm):
    """The Euclidean norm, whose direction is g / ‖g‖₂.

    >>> float(gt.norms.L2().dual([3, -4, 0]))
    5.0
    """

    spans_tree = True

    def unit(self, g: jax.Array) -> jax.Array:
        return g / jnp.sqrt(jnp.sum(square_magnitude(g)))


class Linf(Norm):
    """The largest absolute entry, whose direction is sign(g).

    >>> gt.norms.Linf().direction([3, -4, 0]).tolist()
    [1.0, -1.0, 0.0]
    """

    def direction(self, g: npt.ArrayLike) -> jax.Array:
        # Rescaling first could flush small entries to zero.
        return _compute_sign(_to_compute_array(g))


class L1(Norm):
    """The sum of absolute entries, whose direction is the sign of the first largest entry alone.

    >>> float(gt.norms.L1().dual([3, -4, 0]))
    4.0
    """

    spans_tree = True

    def unit(self, g: jax.Array) -> jax.Array:
        is_largest = jnp.arange(g.size).reshape(g.shape) == jnp.argmax(abs(g))
        return jnp.where(is_largest, _compute_sign(g), 0)


class Lp(Norm):
    """The ℓp norm for p in [1, inf], whose direction is along sign(g) |g|^(q−1), 1/p + 1/q = 1.

    >>> round(float(gt.norms.Lp(2).dual([3, -4, 0])), 4)
    5.0
    """

    p: Scalar

    spans_tree = True

    def __post_init__(self) -> None:
        vars(self)["p"] = validate_scalar("p", self.p, "in [1, inf]", lambda p: p >= 1)

    def direction(self, g: npt.ArrayLike) -> jax.Array:
        return jnp.where(self.p == math.inf, Linf().direction(g), super().direction(g))

    def unit(self, g: jax.Array) -> jax.Array:
        magnitudes = abs(g)
        p = jnp.asarray(self.p, magnitudes.dtype)
        interior_p = jnp.where((p == 1) | (p == math.inf), 2, p)
        largest = magnitudes.max()
        # Near p = 1 the exponent is huge, so the largest entry must come out as exactly 1.
        ratios = jnp.where(magnitudes == largest, 1, magnitudes / largest)
        weight = scaling.compute_safe_power(ratios, 1 / (interior_p - 1))
        length = jnp.sum(scaling.compute_safe_power(weight, interior_p)) ** (1 / interior_p)
        return jnp.where(p == 1, L1().unit(g), _compute_sign(g) * weight / length)


class Spectral(Norm):
    """The largest singular value, whose direction is UVᵀ for g = UΣVᵀ, computed from an SVD.

    On a model, each leaf has the layout that `muon` infers, unless `axes` is set. For one array
    given to `direction` or `dual`, the last axis is by default the columns and all others are the
    rows.

    >>> round(float(gt.norms.Spectral().dual([[2, 0], [0, -3]])), 4)
    5.0
    """

    axes: MatrixAxes | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.axes, MatrixAxes | None):
            raise TypeError(f"axes must be a MatrixAxes, but is {self.axes!r}.")

    def check(self, shape: tuple[int, ...]) -> None:
        try:
            (self.axes or MatrixAxes()).stack_shape(shape)
        except ValueError as error:
            raise ValueError(
                f"the Spectral norm does not fit: {error} Choose a norm per leaf."
            ) from None

    def direction(self, g: npt.ArrayLike) -> jax.Array:
        g = _to_compute_array(g)
        self.check(g.shape)
        return (self.axes or MatrixAxes()).map(compute_polar_factor, g) if g.size else g


def _compute_sign(g: jax.Array) -> jax.Array:
    """Return g / |g|, and 0 at 0. Unlike `jnp.sign`, its derivative is correct for complex g."""
    if not jnp.iscomplexobj(g):
        return jnp.sign(g)
    magnitudes = jnp.where(g == 0, 1, abs(jnp.where(g == 0, 1, g)))
    return jax.lax.complex(g.real / magnitudes, g.imag / magnitudes)


def validate_norm(norm: Norm | Mask) -> Norm | LeafSelector:
    """Validate `norm`: one norm for the tree, or a choice of one for each leaf."""
    if isinstance(norm, Norm):
        return norm
    if isinstance(norm, type | str) or norm is None:
        raise TypeError(f"norm must be an instance such as norms.L2(), but is {norm!r}.")
    return LeafSelector.from_choices("norm", norm, Norm)


def resolve_leaf_norms(tree_norm: Norm | LeafSelector, params: optax.Params) -> list[Any]:
    """Return the norm of each leaf. A `Spectral` without `axes` gets the inferred layout."""
    leaves, structure = trees.flatten_tree(params)
    leaf_norms: list[Any] = [tree_norm] * len(leaves)
    if isinstance(tree_norm, LeafSelector):
        leaf_norms = tree_norm.resolve_choices(params, structure)
    needs_axes = [isinstance(norm, Spectral) and norm.axes is None for norm in leaf_norms]
    if not any(needs_axes):
        return leaf_norms
    layouts, paths = infer_layouts(params), trees.get_paths(params)
    for i, (leaf, layout, path) in enumerate(zip(leaves, layouts, paths)):
        if needs_axes[i] and layout.kind != "scalar" and len(leaf.shape) > 1:
            with trees.add_leaf_error_context(path, leaf.shape):
                leaf_norms[i] = dataclasses.replace(leaf_norms[i], axes=layout.get_matrix_axes())
    return leaf_norms


def validate_leaf_norm(norm: object, shape: tuple[int, ...]) -> Norm:
    """Return `norm` after checking that it is a `Norm` defined on `shape`."""
    if not isinstance(norm, Norm):
        raise ValueError(f"the choice {norm!r} is not a norm.")
    norm.check(shape)
    return norm


@jax.jit
def _compute_direction(norm: Norm, g: jax.Array) -> jax.Array:
    return norm.direction(g)


def compute_steepest_direction(
    tree_norm: Norm | LeafSelector, norms: Sequence[Norm], leaves: Sequence[jax.Array]
) -> tuple[list[jax.Array], jax.Array]:
    """Return the unit-norm direction best aligned with all `leaves`, and their dual norm."""
    directions = list(map(_compute_direction, norms, leaves))
    if isinstance(tree_norm, Norm) and tree_norm.spans_tree and len(leaves) > 1:
        # The ℓp norm of a tree is the ℓp norm of its leaves' ℓp norms, so no leaf is copied.
        scale = scaling.compute_shared_scale(leaves)
        duals = [scaling.compute_inner_product(g / scale, d) for g, d in zip(leaves, directions)]
        weights = tree_norm.direction(jnp.stack(duals))
        directions = [weight * d for weight, d in zip(jnp.unstack(weights), directions)]
    dual = sum(map(scaling.compute_inner_product, leaves, directions), jnp.zeros((), jnp.float32))
    return directions, dual
