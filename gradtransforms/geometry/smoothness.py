"""The smoothness constant of a loss in a norm, from Hessian-vector products."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gradtransforms.core.precision import get_compute_dtype
from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import validate_int
from gradtransforms.geometry import norms
from gradtransforms.geometry.factorizations import compute_eigenvalues
from gradtransforms.geometry.scaling import compute_inner_product, compute_shared_scale
from gradtransforms.geometry.traced_loss import TracedLoss, Vector

_ITERATIONS = 40
_LARGE_MODEL_SIZE = 100_000
"""With more parameters, ascents from different starts end close together, and each is costly."""


def smoothness(
    loss: Callable[[optax.Params], jax.Array],
    params: optax.Params,
    norm: norms.Norm | Mask,
    *,
    iterations: int = _ITERATIONS,
    restarts: int | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Estimate H, the largest ΔᵀAΔ over ‖Δ‖ ≤ 1, where A is the Hessian of `loss` at `params`.

    The estimate is a lower bound, and is 0 where the loss has no positive curvature. For `L2` it
    is the top eigenvalue, by Lanczos iteration. For other norms the problem is NP-hard in general,
    and this takes the best of several ascents. The Hessian is never formed.

    Args:
        loss: maps parameters to a scalar.
        params: any tree. Leaves that are not floating-point are held fixed.
        norm: a norm, or a choice of one per leaf, as in `steepest_descent`.
        iterations: Hessian-vector products for Lanczos, or at most for each ascent.
        restarts: ascents from random starts, besides one from the gradient. If None, 16, or 2
            beyond 100,000 parameters. `L2` needs none.
        key: seeds the starts.

    >>> loss = lambda x: (x[0] ** 2 + 9 * x[1] ** 2) / 2
    >>> for norm in (gt.norms.L2(), gt.norms.Linf()):
    ...     print(f"{gt.smoothness(loss, jnp.ones(2), norm):.3f}")
    9.000
    10.000
    """
    iterations = validate_int("iterations", iterations)
    restarts = None if restarts is None else validate_int("restarts", restarts)
    return estimate_smoothness(TracedLoss(loss, params), norm, iterations, restarts, key)


def estimate_smoothness(
    traced_loss: TracedLoss,
    norm: norms.Norm | Mask,
    iterations: int = _ITERATIONS,
    restarts: int | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Compute `smoothness` for a loss that is already traced."""
    steepest = traced_loss.make_steepest_map(norm)
    is_large = sum(x.size for x in traced_loss.leaves) > _LARGE_MODEL_SIZE
    start_count = 1 + (restarts or (2 if is_large else 16))
    tolerance = 1e-3 if is_large else 1e-6

    @jax.jit
    def estimate_curvature(
        compute_gradient: Callable[[Vector], Vector], leaves: Vector, key: jax.Array
    ) -> jax.Array:
        gradient, hvp = jax.linearize(compute_gradient, leaves)
        probe = _sample_normal_like(key, leaves)
        rounding_error = _estimate_rounding_error(hvp, probe)
        if isinstance(norm, norms.L2):
            lowest, highest = _estimate_extreme_eigenvalues(hvp, probe, iterations)
            return jnp.where(highest <= rounding_error * abs(lowest), 0, highest)

        def run_ascent(i: jax.Array) -> tuple[jax.Array, jax.Array]:
            # The first start is the gradient. Every second random start is multiplied by the
            # Hessian, since a random vertex of a high-dimensional ball misses the directions of
            # high curvature.
            noise = _sample_normal_like(jax.random.fold_in(key, i), leaves)
            start = jax.lax.cond(i % 2 == 1, hvp, list, noise)
            start = [jnp.where(i == 0, g, x) for g, x in zip(gradient, start)]
            return _maximize_quadratic(hvp, steepest, start, iterations, tolerance)

        lowest, highest = jax.lax.map(run_ascent, jnp.arange(start_count))
        return jnp.where(highest.max() <= rounding_error * -lowest.min(), 0, highest.max())

    with jax.numpy_dtype_promotion("standard"):
        key = jax.random.key(0) if key is None else key
        return estimate_curvature(traced_loss.gradient, traced_loss.leaves, key)


def _compute_dot(x: Vector, y: Vector) -> jax.Array:
    return functools.reduce(jnp.add, map(compute_inner_product, x, y))


def _add_scaled(x: Vector, weight: ArrayLike, y: Vector) -> Vector:
    return [(a + weight * b).astype(a.dtype) for a, b in zip(x, y)]


def _sample_normal_like(key: jax.Array, leaves: Vector) -> Vector:
    # One draw for all leaves compiles much faster than one for each.
    sizes = [x.size for x in leaves]
    flat = jax.random.normal(key, (sum(sizes),), get_compute_dtype(*(x.dtype for x in leaves)))
    parts = jax.lax.split(flat, sizes)
    return [
        (p if x.dtype.kind == "c" else p.real).astype(x.dtype).reshape(x.shape)
        for p, x in zip(parts, leaves)
    ]


def _normalize_vector(x: Vector) -> tuple[Vector, jax.Array]:
    scale = compute_shared_scale(x)
    scaled = [a / scale for a in x]
    length = jnp.sqrt(_compute_dot(scaled, scaled))
    safe_length = jnp.where(length > 0, length, 1)
    return [(a / safe_length).astype(old.dtype) for a, old in zip(scaled, x)], length * scale


def _estimate_extreme_eigenvalues(
    hvp: Callable[[Vector], Vector], start: Vector, step_count: int
) -> tuple[jax.Array, jax.Array]:
    """Lanczos iteration. It keeps three vectors: lost orthogonality only repeats eigenvalues."""

    def run_lanczos_step(carry: chex.ArrayTree, _: None) -> chex.ArrayTree:
        previous, current, beta = carry
        product = _add_scaled(hvp(current), -beta, previous)
        alpha = _compute_dot(current, product)
        following, beta = _normalize_vector(_add_scaled(product, -alpha, current))
        return (current, following, beta), (alpha, beta)

    first, length = _normalize_vector(start)
    initial = first, first, 0 * length
    _, (alphas, betas) = jax.lax.scan(run_lanczos_step, initial, length=step_count)
    tridiagonal = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    values = compute_eigenvalues(tridiagonal)
    return values[0], values[-1]


def _estimate_rounding_error(hvp: Callable[[Vector], Vector], probe: Vector) -> jax.Array:
    """Return the fraction of a negative curvature that rounding can make positive.

    A loss may round more than its dtype shows, so this measures the nonlinearity of `hvp`.
    """
    gain = 1.37  # a power of 2 would be rounded as 1 is
    products = jax.lax.map(hvp, [jnp.stack([x, gain * x]) for x in probe])
    unscaled, scaled = ([x[i] for x in products] for i in range(2))
    _, error = _normalize_vector(_add_scaled(scaled, -gain, unscaled))
    _, size = _normalize_vector(scaled)
    return 32 * jnp.finfo(size.dtype).eps + 4 * error / jnp.where(size > 0, size, 1)


def _maximize_quadratic(
    hvp: Callable[[Vector], Vector],
    steepest: Callable[[Vector], tuple[Vector, jax.Array]],
    start: Vector,
    step_count: int,
    tolerance: float,
) -> tuple[jax.Array, jax.Array]:
    """Frank-Wolfe ascent of ΔᵀAΔ on the unit ball. Return the lowest and the last value."""

    def run_ascent_step(carry: chex.ArrayTree) -> chex.ArrayTree:
        i, delta, product, value, _, lowest = carry
        is_first = i == 0  # the first iteration moves to the vertex that `start` selects
        vertex = [d.astype(x.dtype) for d, x in zip(steepest(product)[0], delta)]
        product = [jnp.where(is_first, 0, x) for x in product]
        direction, change = _add_scaled(vertex, -1, delta), _add_scaled(hvp(vertex), -1, product)
        gradient, curvature = _compute_dot(direction, product), _compute_dot(direction, change)
        # With negative curvature the best point can lie inside the ball.
        is_interior = (curvature < -gradient) & ~is_first
        optimum = gradient / jnp.where(curvature < 0, -curvature, 1)
        step_size = jnp.where(is_interior, optimum, 1).clip(0, 1)
        delta = _add_scaled(delta, step_size, direction)
        product = _add_scaled(product, step_size, change)
        lowest = jnp.minimum(lowest, value)
        return i + 1, delta, product, _compute_dot(delta, product), value, lowest

    def is_improving(carry: chex.ArrayTree) -> jax.Array:
        i, _, _, value, previous_value, _ = carry
        return (i < 2) | ((i < step_count) & (value - previous_value > tolerance * abs(value)))

    origin = list(map(jnp.zeros_like, start))
    zero = _compute_dot(origin, origin)
    initial = (0, origin, start, zero, zero, zero)
    *_, value, _, lowest = jax.lax.while_loop(is_improving, run_ascent_step, initial)
    return lowest, value
