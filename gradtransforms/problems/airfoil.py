"""A surrogate network for potential flow past Joukowski airfoils."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax

from gradtransforms.data.minibatches import minibatches
from gradtransforms.training.definitions import Task

_LOW = np.array([0.12, 0.0, np.radians(-3)])
_HIGH = np.array([0.25, 0.12, np.radians(8)])
"""The ranges of thickness, camber and angle of attack."""


class Flow(NamedTuple):
    """Points on an airfoil's surface, and the pressure coefficient at each."""

    x: np.ndarray
    y: np.ndarray
    pressure: np.ndarray


def joukowski(
    thickness: npt.ArrayLike,
    camber: npt.ArrayLike,
    attack: float | np.ndarray,
    position: npt.ArrayLike,
) -> Flow:
    """Ideal flow past the image under z = ζ + 1/ζ of a circle through ζ = 1.

    The circle's center is −`thickness` + i·`camber`, and `attack` is in radians. `position` runs
    from 0 at the trailing edge, over the top and back along the bottom, to 1. Arguments broadcast.

    >>> flow = gt.problems.joukowski(0.1, 0.0, 0.0, position=0.5)
    >>> round(float(flow.pressure), 6)  # the stagnation point
    1.0
    """
    center = -np.asarray(thickness) + 1j * np.asarray(camber)
    radius, edge, angle = abs(1 - center), np.angle(1 - center), 2 * np.pi * np.asarray(position)
    zeta = center + radius * np.exp(1j * (edge + angle))
    # With the Kutta condition the speed on the circle is 4 |sin(angle/2) cos(angle/2 + edge − α)|.
    # The map divides it by |ζ − 1| |ζ + 1| / |ζ|², and |ζ − 1| = 2 radius |sin(angle/2)|.
    speed = 2 * abs(np.cos(angle / 2 + edge - attack) * zeta**2 / (zeta + 1)) / radius
    z = zeta + 1 / zeta
    return Flow(z.real, z.imag, 1 - speed**2)


def surrogate(params: optax.Params, inputs: npt.ArrayLike) -> jax.Array:
    """The pressure that `airfoil`'s network predicts for rows of `joukowski`'s four arguments.

    >>> params = gt.problems.airfoil().init(jax.random.key(0))
    >>> gt.problems.surrogate(params, [[0.15, 0.05, 0.1, 0.25]]).shape
    (1,)
    """
    low, high = (np.append(*pair).astype(np.float32) for pair in ((_LOW, 0), (_HIGH, 1)))
    h = (jnp.asarray(inputs) - (low + high)[None] / 2) * (12**0.5 / (high - low))[None]
    for layer in params[:-1]:
        h = jnp.tanh(h @ layer["w"] + layer["b"][None])
    return (h @ params[-1]["w"] + params[-1]["b"][None])[:, 0]


def airfoil(width: int = 32, depth: int = 3, batch_size: int = 64) -> Task:
    """Fit `surrogate`, a tanh network, to `joukowski`'s pressure by mean squared error.

    It trains on 32 random points of each of 256 airfoils, which are `task.data.arrays`.
    `task.evaluate` gives the error on 64 other airfoils.

    >>> inputs, pressure = gt.problems.airfoil().data.arrays
    >>> inputs.shape, pressure.shape
    ((8192, 4), (8192,))
    """
    rng, sizes = np.random.default_rng(0), [4, *[width] * depth, 1]

    def sample_airfoils(airfoil_count: int) -> tuple[np.ndarray, np.ndarray]:
        shapes = rng.uniform(_LOW, _HIGH, (airfoil_count, 3)).repeat(32, axis=0)
        inputs = np.column_stack([shapes, rng.uniform(size=len(shapes))])
        return inputs.astype(np.float32), joukowski(*inputs.T).pressure.astype(np.float32)

    def init(key: jax.Array) -> list[dict[str, jax.Array]]:
        draws = jax.random.normal(key, (depth + 1, max(sizes), max(sizes)))
        return [
            {"w": draw[:rows, :columns] / rows**0.5, "b": jnp.zeros(columns)}
            for draw, rows, columns in zip(draws, sizes, sizes[1:])
        ]

    def loss(params: optax.Params, batch: tuple[np.ndarray, np.ndarray]) -> jax.Array:
        return jnp.mean((surrogate(params, batch[0]) - batch[1]) ** 2)

    train_data, validation_data = sample_airfoils(256), sample_airfoils(64)
    data = minibatches(train_data, batch_size)
    return Task(init, loss, data, lambda params: loss(params, validation_data))
