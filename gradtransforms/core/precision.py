"""Dtypes for computing in at least float32 with 16-bit parameters."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def get_dtype(leaf: object) -> Any:
    """Return the dtype that JAX gives an array, a Python number or a `ShapeDtypeStruct`."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_low_precision(dtype: np.dtype) -> bool:
    return is_inexact(dtype) and dtype.itemsize < 4


def is_16_bit(leaf: object) -> bool:
    """Whether `leaf`, which may be of any type, is an array of low-precision floats."""
    return hasattr(leaf, "dtype") and leaf.dtype.itemsize < 4 and is_low_precision(leaf.dtype)


def get_compute_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return the promotion of float32 and the floating-point members of `dtypes`."""
    candidates = (x for x in dtypes if is_inexact(x) and not is_low_precision(x))
    return np.result_type(np.float32, *candidates)


def cast_tree(tree: chex.ArrayTree, compute_dtype: np.dtype) -> chex.ArrayTree:
    """Cast each floating-point leaf to `compute_dtype`'s precision. Real leaves stay real."""
    real_dtype = jnp.finfo(compute_dtype).dtype
    complex_dtype = np.result_type(real_dtype, np.complex64)

    def cast_leaf(x: ArrayLike) -> ArrayLike:
        dtype = get_dtype(x)
        if not is_inexact(dtype):
            return x
        return jnp.asarray(x, complex_dtype if dtype.kind == "c" else real_dtype)

    return jax.tree.map(cast_leaf, tree)
