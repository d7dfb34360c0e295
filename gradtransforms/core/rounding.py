"""Rounding float32 values to 16 bits without losing small updates."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN_RATIO = 0x9E3779B9
"""2³² over the golden ratio. Its multiples spread evenly over the 32-bit integers."""


def _hash_step(t: jax.Array, stream: int) -> jax.Array:
    """Return 32 random bits that depend only on `t` and `stream`, by MurmurHash3's finalizer."""
    stream_offset = np.uint32((stream + 1) * 0x632BE5AB % 2**32)
    x = t.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO) + stream_offset
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _generate_noise(
    random_bits: jax.Array, shape: tuple[int, ...], rows: jax.Array | None
) -> jax.Array:
    """Return random bits for each entry from its index in the full array.

    `rows` are the row indices if `shape` is a subset of that array. Across steps, an entry's bits
    are as random as `random_bits`, which suffices for unbiased rounding.
    """
    noise = jnp.broadcast_to(random_bits, shape)
    for axis in range(len(shape)):
        index = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        if axis == 0 and rows is not None:
            index = jax.lax.broadcast_in_dim(rows.astype(jnp.uint32), shape, (0,))
        noise = noise + index * np.uint32(math.prod(shape[axis + 1 :]) * _GOLDEN_RATIO % 2**32)
    return noise


def round_stochastically(
    x: jax.Array, dtype: np.dtype, random_bits: jax.Array, rows: jax.Array | None
) -> jax.Array:
    """Round `x` to an adjacent value of `dtype`, without bias. The result keeps `x.dtype`."""
    noise = _generate_noise(random_bits, x.shape, rows)
    return _round_with_noise(dtype, x.astype(jnp.float32), noise).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round_with_noise(dtype: np.dtype, x: jax.Array, noise: jax.Array) -> jax.Array:
    dropped_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + (noise >> (32 - dropped_bits))
    rounded = jax.lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**dropped_bits), jnp.float32)
    uniform = (noise >> 16).astype(jnp.float32) / 2**16
    rounded = _round_subnormals(rounded, x, dtype, lambda units: jnp.floor(units + uniform))
    return jnp.where(jnp.isnan(x), x, rounded)  # the carry can wrap a NaN's bits to zero


@_round_with_noise.defjvp
def _compute_rounding_jvp(
    dtype: np.dtype, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _round_with_noise(dtype, *primals), tangents[0]


def round_to_nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a cast down and back up, but never `reduce_precision`.
    info = jnp.finfo(dtype)
    rounded = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    return _round_subnormals(rounded, x, dtype, jnp.round)


def _round_subnormals(
    rounded: jax.Array, x: jax.Array, dtype: np.dtype, round_to_integer: Callable[..., jax.Array]
) -> jax.Array:
    """Correct `rounded` where `x` is subnormal in `dtype`, where the spacing is constant."""
    info = jnp.finfo(dtype)
    if info.nexp == jnp.finfo(jnp.float32).nexp:
        return rounded
    spacing = float(info.smallest_subnormal)
    return jnp.where(abs(x) < float(info.tiny), round_to_integer(x / spacing) * spacing, rounded)


def compute_rounding_residual(master: jax.Array, dtype: np.dtype) -> jax.Array:
    """Return the rounding residual `master - round_to_nearest(master, dtype)`, or 0 if not finite.

    Only the residual is read from `master`, since the caller may have overwritten the weight.
    Storing only the residual would make XLA copy both arrays at every step.
    """
    residual = jax.lax.stop_gradient(master - round_to_nearest(master, dtype))
    return jnp.where(jnp.isfinite(residual), residual, 0)


def round_straight_through(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Round `x` to the nearest value of `dtype`, with the derivative of the identity."""
    return x + jax.lax.stop_gradient(round_to_nearest(x, dtype) - x)


def _compute_dither(t: jax.Array) -> jax.Array:
    """Return the zero-mean offset of step `t`'s 16-bit updates, in units of the float spacing.

    Adding the update rounds the offset away. If a later link scales an update of one spacing by c,
    the weight changes if c·(1 + dither) > ½. Under this distribution that happens in a fraction c
    of the steps, for c from 1/e to 1. Without dither it would happen in all steps or in none.
    """
    uniform = (t.astype(jnp.uint32) * np.uint32(_GOLDEN_RATIO)).astype(jnp.float32) / 2.0**32
    return jnp.clip(0.5 / uniform, 0.53, math.e / 2) - 1


def compute_update_to_target(target: jax.Array, param: jax.Array, dither: jax.Array) -> jax.Array:
    """Return an update such that `param + update` rounds to the representable `target`."""
    # `Leaf.upcast_param` rounds by other operations, or XLA would share a temporary array.
    unrounded = param.astype(jnp.float32)
    rounded = _round_with_noise(param.dtype, unrounded, jnp.uint32(2**31))
    update = target - rounded
    info = jnp.finfo(param.dtype)
    # At a power of two this is the smaller of the two spacings.
    bits = jax.lax.bitcast_convert_type(target.astype(jnp.float32), jnp.uint32) - np.uint32(1)
    power = jax.lax.bitcast_convert_type(bits & np.uint32(0x7F800000), jnp.float32)
    spacing = power * float(info.eps)
    # Outside these bounds, casting the update to 16 bits could increase the offset.
    min_spacing = 32 * max(float(info.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    is_safe = (abs(update) < 4.5 * spacing) & (spacing >= min_spacing) & (target != 0)
    offset = jnp.where(is_safe, jnp.sign(update) * spacing * dither, 0)
    # If XLA skipped the last rounding, the sum may start from `unrounded` or from `rounded`.
    # Subtracting half their difference rounds to `target` in both cases.
    offset = jnp.where(unrounded == rounded, offset, (rounded - unrounded) / 2)
    return update + jax.lax.stop_gradient(offset)


class RoundingNoise(NamedTuple):
    """The random values for one step's rounding."""

    dither: Any
    weight: Any
    slots: Sequence[jax.Array | None]

    @classmethod
    def from_step(cls, t: jax.Array | None, slot_count: int) -> "RoundingNoise":
        """Pass `t=None` for a step that rounds nothing, to shorten tracing and compilation."""
        if t is None:
            return cls(None, None, [None] * slot_count)
        weight, *slot_bits = (_hash_step(t, stream) for stream in range(1 + slot_count))
        return cls(_compute_dither(t), weight, slot_bits)
