"""Learning-rate schedules whose arguments can all be traced."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from gradtransforms.core.pytree_dataclass import PyTreeDataclass
from gradtransforms.core.validation import Scalar, validate_finite, validate_non_negative


class WarmupSchedule(PyTreeDataclass):
    peak: Scalar
    warmup_steps: Scalar
    total_steps: Scalar
    end: Scalar

    def __mul__(self, factor: Scalar) -> Self:
        return dataclasses.replace(self, peak=self.peak * factor, end=self.end * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Scalar) -> Self:
        return self * (1 / divisor)

    def compute_decayed_rate(self, count: Scalar) -> jax.Array:
        raise NotImplementedError

    def compute_progress(self, count: Scalar, decay_start: Scalar) -> jax.Array:
        decay_steps = self.total_steps - decay_start
        progress = (count - decay_start) / jnp.where(decay_steps > 0, decay_steps, 1)
        return jnp.where(count >= self.total_steps, 1, progress)

    @jax.jit
    def __call__(self, count: Scalar) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            warmup = self.warmup_steps
            warmup_rate = self.peak * (count / jnp.where(warmup > 0, warmup, 1))
            return jnp.where(count < warmup, warmup_rate, self.compute_decayed_rate(count))


class WarmupCosine(WarmupSchedule):
    def compute_decayed_rate(self, count: Scalar) -> jax.Array:
        progress = self.compute_progress(count, self.warmup_steps)
        return self.end + (self.peak - self.end) * (1 + jnp.cos(jnp.pi * progress)) / 2


class WarmupStableDecay(WarmupSchedule):
    decay_steps: Scalar

    def compute_decayed_rate(self, count: Scalar) -> jax.Array:
        progress = self.compute_progress(count, self.total_steps - self.decay_steps)
        return jnp.where(
            progress > 0, self.end + (self.peak - self.end) * (1 - progress), self.peak
        )


def _validate_peak(peak: Scalar, name: str, phase_steps: Scalar, total_steps: Scalar) -> Scalar:
    """Return `peak`, if the phases that `name` describes fit in `total_steps`."""
    peak = validate_finite("peak", peak)
    if not (isinstance(phase_steps, float) and isinstance(total_steps, float)):
        return jnp.where(phase_steps <= total_steps, peak, jnp.nan)  # a tracer cannot raise
    if phase_steps > total_steps:
        raise ValueError(
            f"{name} must be in [0, total_steps = {total_steps:g}], but is {phase_steps:g}."
        )
    return peak


def warmup_cosine(
    peak: Scalar, warmup_steps: Scalar, total_steps: Scalar, end: Scalar = 0.0
) -> WarmupCosine:
    """A rate that rises linearly from 0 to `peak`, then falls along half a cosine to `end`.

    It peaks at count `warmup_steps`, and stays at `end` from `total_steps` on. Every argument may
    be traced, and the schedule can be multiplied or divided by a number. The cosine is from
    Loshchilov and Hutter 2017, arXiv:1608.03983.

    >>> schedule = gt.warmup_cosine(1.0, warmup_steps=4, total_steps=12)
    >>> [round(float(schedule(count)), 3) for count in (0, 2, 4, 8, 12)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    warmup = validate_non_negative("warmup_steps", warmup_steps)
    total = validate_non_negative("total_steps", total_steps)
    with jax.numpy_dtype_promotion("standard"):
        peak = _validate_peak(peak, "warmup_steps", warmup, total)
    return WarmupCosine(peak, warmup, total, validate_finite("end", end))


def warmup_stable_decay(
    peak: Scalar, warmup_steps: Scalar, total_steps: Scalar, decay_steps: Scalar, end: Scalar = 0.0
) -> WarmupStableDecay:
    """A rate that rises linearly from 0 to `peak`, stays there, and then falls linearly to `end`.

    Runs of different lengths are identical until the shorter one starts to decay, so one can
    continue from the other (Hägele et al. 2024, arXiv:2405.18392). Every argument may be traced,
    and the schedule can be multiplied or divided by a number.

    Args:
        peak: the constant rate.
        warmup_steps: the count at which the rate reaches `peak`.
        total_steps: the count from which on the rate is `end`.
        decay_steps: the length of the decay. Where it overlaps the warm-up, the warm-up applies.
        end: the final rate.

    Returns:
        A function from the count of updates to the rate.

    >>> schedule = gt.warmup_stable_decay(1.0, warmup_steps=2, total_steps=12, decay_steps=4)
    >>> [float(schedule(count)) for count in (0, 1, 2, 8, 10, 12)]
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.0]
    """
    warmup = validate_non_negative("warmup_steps", warmup_steps)
    total = validate_non_negative("total_steps", total_steps)
    decay = validate_non_negative("decay_steps", decay_steps)
    with jax.numpy_dtype_promotion("standard"):
        peak = _validate_peak(peak, "warmup_steps", warmup, total)
        peak = _validate_peak(peak, "decay_steps", decay, total)
    return WarmupStableDecay(peak, warmup, total, validate_finite("end", end), decay)
