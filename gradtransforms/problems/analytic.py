"""Losses with closed-form behavior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from gradtransforms.core.validation import validate_non_negative
from gradtransforms.training.definitions import Task


def _make_task(
    compute_objective: Callable[[jax.Array], jax.Array], start: npt.ArrayLike, noise: float
) -> Task:
    """Return a task whose gradients have Gaussian noise added, and whose evaluation has none."""
    start, noise = np.asarray(start, float), validate_non_negative("noise", noise)

    def loss(theta: jax.Array, batch: jax.Array | None = None) -> jax.Array:
        if batch is None:
            return compute_objective(theta)
        return compute_objective(theta) + jnp.sum(batch * (theta - jax.lax.stop_gradient(theta)))

    def data(key: jax.Array, step: jax.Array) -> jax.Array:
        return noise * jax.random.normal(key, start.shape)

    return Task(lambda key: jnp.asarray(start), loss, data if noise else None, compute_objective)


def quadratic(hessian: npt.ArrayLike = 1.0, start: npt.ArrayLike = 2.0, noise: float = 0.0) -> Task:
    """L(θ) = θᵀAθ / 2 from θ = `start`, with gradient noise of standard deviation `noise`.

    `hessian` is the matrix A, its diagonal, or a number. The default is the parabola from θ = 2.
    `task.evaluate` is the loss as a function of θ alone.

    >>> float(gt.problems.quadratic([1, 10], start=[2, 1]).evaluate(jnp.ones(2)))
    5.5
    """
    hessian = np.asarray(hessian, float)
    if hessian.ndim > 2 or len(set(hessian.shape + np.shape(start))) > 1:
        raise ValueError(
            f"A hessian of shape {hessian.shape} does not fit a {np.shape(start)} start."
        )

    def compute_objective(theta: jax.Array) -> jax.Array:
        return jnp.sum(theta * (hessian @ theta if hessian.ndim == 2 else hessian * theta)) / 2

    return _make_task(
        compute_objective, np.broadcast_to(start, hessian.shape[:1] or np.shape(start)), noise
    )


def ravine(condition: float = 50.0, angle: float = 0.0, noise: float = 0.0) -> Task:
    """A `quadratic` with curvatures 1 and `condition`, rotated by `angle` radians.

    It starts at (−4, 1), rotated likewise.

    >>> task = gt.problems.ravine(50)
    >>> float(task.evaluate(task.init(None)))
    33.0
    """
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return quadratic(rotation @ np.diag([1, condition]) @ rotation.T, rotation @ [-4, 1], noise)


def saddle(noise: float = 0.0) -> Task:
    """L(x, y) = x²/2 + (y² − 1)²/4, started on its saddle at the origin. Its minima are (0, ±1).

    >>> float(gt.problems.saddle().evaluate(jnp.zeros(2)))
    0.25
    """
    return _make_task(lambda theta: theta[0] ** 2 / 2 + (theta[1] ** 2 - 1) ** 2 / 4, [0, 0], noise)
