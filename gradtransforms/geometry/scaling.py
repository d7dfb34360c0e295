"""Array arithmetic that avoids overflow, underflow and loss of precision."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

multiply_precisely = functools.partial(jnp.matmul, precision="highest")


def compute_safe_scale(x: jax.Array, axis: tuple[int, ...] | None = None) -> jax.Array:
    """Return a positive divisor near max |x|, for use where the result does not depend on it."""
    largest = jnp.max(abs(jax.lax.stop_gradient(x)), axis, keepdims=axis is not None, initial=0)
    tiny = float(jnp.finfo(largest.dtype).tiny)
    # XLA may multiply by the reciprocal, which must not be subnormal.
    return jnp.where(largest > 0, jnp.clip(largest, tiny, 0.25 / tiny), 1)


def compute_shared_scale(arrays: Sequence[jax.Array]) -> jax.Array:
    """Return one `compute_safe_scale` for the entries of all `arrays`."""
    return compute_safe_scale(jnp.stack([jnp.max(abs(x), initial=0) for x in arrays]))


def compute_safe_power(x: jax.Array, exponent: ArrayLike) -> jax.Array:
    """Return xᵉ for x ≥ 0, with value 0 and derivative 0 at x = 0. A NaN stays NaN."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** exponent)


def compute_inner_product(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return ⟨x, y⟩, which is real also for complex arrays."""
    return jnp.sum((x.conj() * y).real)
