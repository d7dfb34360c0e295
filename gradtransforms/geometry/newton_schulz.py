"""The polar factor UVᵀ of a matrix UΣVᵀ, approximated with matrix products alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.core.moments import square_magnitude
from gradtransforms.geometry.scaling import compute_safe_scale

_MIN_SINGULAR_VALUE_RATIO = 0.83
"""The minimum ratio between output singular values, for inputs in the fitted range."""
_INPUT_UPPER_BOUND = 1.02
"""A margin over 1 for bfloat16 rounding, since a quintic grows rapidly outside its range."""
_MIN_BFLOAT16_SIZE = 384
"""The smallest dimension at which bfloat16 products save more than the casts cost."""


def _fit_minimax_quintic(low: float, high: float) -> tuple[np.ndarray, float]:
    """Return the odd quintic closest to 1 on [low, high] and its error, by Remez exchange."""
    points = np.linspace(low, high, 4)
    for _ in range(12):
        system = np.column_stack([points, points**3, points**5, [1, -1, 1, -1]])
        a, b, c, error = np.linalg.solve(system, np.ones(4))
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c]), error


@functools.cache
def compute_quintic_coefficients(step_count: int) -> list[list[float]]:
    """Return `step_count` quintics whose composition maps the widest range [low, 1] close to 1.

    Each is minimax on the output range of the previous one (Amsel et al., arXiv:2505.16932).
    """

    def compose_quintics(low: float) -> tuple[list[np.ndarray], float]:
        fits = []
        for _ in range(step_count):
            if low > 0.98:  # converged: Remez is singular, and Newton's step is best
                fit = np.array([15 / 8, -10 / 8, 3 / 8])
            else:
                # Fitting very close to zero would send some large singular values there too.
                fit, _ = _fit_minimax_quintic(max(low, 0.02), _INPUT_UPPER_BOUND)
            inputs = np.geomspace(low, _INPUT_UPPER_BOUND, 2000)
            values = np.polyval([fit[2], 0, fit[1], 0, fit[0], 0], inputs)
            peak = 1 if low > 0.98 else values.max()
            fits.append(fit / peak)
            low = values.min() / peak
        return fits, low

    for low in np.geomspace(1e-4, 0.5, 100):
        fits, min_ratio = compose_quintics(low)
        if min_ratio >= _MIN_SINGULAR_VALUE_RATIO:
            break
    fits[-1] = fits[-1] * 2 / (1 + min_ratio)  # from [min_ratio, 1] to a range centered on 1
    return [fit.tolist() for fit in fits]


def _multiply_matrices(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return xy at the default precision, or from bfloat16 factors where that is faster."""
    is_default_precision = jax.default_matmul_precision.value is None
    is_large = min(*x.shape, *y.shape) >= _MIN_BFLOAT16_SIZE
    if is_default_precision and is_large and x.dtype == jnp.float32:
        # A CPU's bfloat16 kernel is used only if no transpose is folded into the product.
        x, y = jax.lax.optimization_barrier((x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)))
        return jnp.matmul(x, y, preferred_element_type=jnp.float32)
    return x @ y


@functools.partial(jax.jit, static_argnames="step_count")
def approximate_polar(g: jax.Array, step_count: int | None = None) -> jax.Array:
    """Compute UVᵀ by iterating X ← (a + bA + cA²) X, with A = XXᵀ on the shorter side."""
    is_tall = g.shape[0] > g.shape[1]
    short_size, long_size = sorted(g.shape)
    if step_count is None:  # the singular values of a wider layer span a longer range
        step_count = 4 if short_size < 1024 else 5
    eye = jnp.eye(short_size, dtype=g.dtype)

    x = g / compute_safe_scale(g)
    pending = None  # the product of the steps not yet applied to x
    coefficients: list[Any] = compute_quintic_coefficients(step_count)
    for i, (a, b, c) in enumerate(coefficients):
        if pending is None:
            gram = _multiply_matrices(*((x.T.conj(), x) if is_tall else (x, x.T.conj())))
        squared = _multiply_matrices(gram, gram)
        if i == 0:
            top_eigenvalue = _bound_top_eigenvalue(gram, squared)
            a, b, c = a / top_eigenvalue**0.5, b / top_eigenvalue**1.5, c / top_eigenvalue**2.5
        factor = a * eye + b * gram + c * squared
        pending = factor if pending is None else _multiply_matrices(factor, pending)
        # For a high aspect ratio, updating A is cheaper than updating X. That amplifies rounding
        # errors, so it is safe only when no step with a large slope remains.
        if long_size > 1.5 * short_size and i == step_count - 2:
            gram = _multiply_matrices(_multiply_matrices(factor, gram), factor)
        else:
            x = _multiply_matrices(x, pending) if is_tall else _multiply_matrices(pending, x)
            pending = None
    return x


def _bound_top_eigenvalue(gram: jax.Array, squared: jax.Array) -> jax.Array:
    """Return ‖A²‖_F^½, a far tighter bound than the trace of A that needs no further product."""
    trace = jnp.maximum(jnp.trace(gram).real, 1e-6)
    fourth_powers = jnp.sum(square_magnitude(squared / trace**2))
    return trace * jnp.where(fourth_powers > 0, fourth_powers, 1) ** 0.25
