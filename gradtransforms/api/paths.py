"""One run's path through parameter space, and paths drawn over a loss's contours."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtransforms.core.validation import validate_int
from gradtransforms.execution import trajectory
from gradtransforms.reports import plots
from gradtransforms.training.definitions import GradientAlgorithm, Task

_RESOLUTION = 160
_MAX_EXTENT_RATIO = 10
"""The view excludes a diverged run's points beyond this multiple of the largest initial value."""


class Path(NamedTuple):
    params: Any
    """The parameters, with a leading axis for the start and each step."""
    loss: np.ndarray
    """The loss before each step."""


def record_path(task: Task, optimizer: Any, steps: int, seed: int = 0) -> Path:
    """Train once, as `sweep` would for that seed, and keep the parameters after every step.

    `optimizer` is a built one. The result has `.params` and `.loss`. Under `jax_debug_nans` or
    `jax_disable_jit` it calls the task's functions step by step, so that they can be debugged.

    >>> gt.record_path(gt.problems.quadratic(), gt.sgd(0.5), steps=3).params.tolist()
    [2.0, 1.0, 0.5, 0.25]
    """
    steps, seed = validate_int("steps", steps), validate_int("seed", seed, minimum=0)
    algorithm = GradientAlgorithm.from_task(task, optimizer)
    return Path(*trajectory.record_trajectory(algorithm, steps, seed))


def plot_paths(
    loss: Callable[[Any], Any], paths: Mapping[str, Any], ax: Any = None, *, include: Any = ()
) -> Any:
    """Draw named paths over the contours of a loss of two numbers, or the graph of a loss of one.

    `loss` takes the parameters alone. Each path comes from `record_path`, or is an array with one
    row for each position. The view also takes in the positions in `include`, such as a minimum.
    It draws on `ax`, or on new matplotlib axes, and returns them.

    >>> task = gt.problems.ravine()
    >>> ax = gt.plot_paths(task.evaluate, {"Adam": gt.record_path(task, gt.adam(0.3), steps=40)})
    """
    if not paths:
        raise ValueError("paths is empty. Give a dict from names to paths.")
    from jax.flatten_util import ravel_pytree

    trees = [p.params if isinstance(p, Path) else np.asarray(p, float) for p in paths.values()]
    first, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], trees[0]))
    if first.size not in (1, 2):
        raise ValueError(f"Paths can be drawn for one or two parameters, not {first.size}.")
    curves = [
        np.column_stack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(t)]) for t in trees
    ]
    ax = ax or plots.create_axes()

    def compute_losses(points: np.ndarray) -> np.ndarray:
        return np.asarray(jax.vmap(lambda p: loss(unravel(p)))(points.astype(first.dtype)))

    limits = _compute_view_limits(curves + list(np.reshape(include, (-1, 1, first.size))))
    ticks = [np.linspace(low, high, _RESOLUTION) for low, high in zip(*limits)]
    if first.size == 1:
        ax.plot(ticks[0], compute_losses(ticks[0][:, None]), color="0.7")
        curves = [np.column_stack([path, compute_losses(path)]) for path in curves]
    else:
        losses = compute_losses(np.stack(np.meshgrid(*ticks), -1).reshape(-1, 2))
        levels = np.unique(np.nanquantile(losses, np.linspace(0.06, 0.98, 12) ** 2))
        ax.contour(*ticks, losses.reshape(_RESOLUTION, -1), levels, colors="0.75", linewidths=0.7)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    ax.set(xlabel="θ", ylabel="loss") if first.size == 1 else ax.set(xlabel="θ₁", ylabel="θ₂")
    lines = [ax.plot(*path.T, "o-", ms=3, lw=1)[0] for path in curves]
    ax.plot(*np.transpose([path[0] for path in curves]), "ko", ms=5)
    plots.add_legend(ax, dict(zip(map(plots.escape_label, paths), lines)))
    return ax


def _compute_view_limits(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper corners of a bounding box of the paths."""
    max_extent = _MAX_EXTENT_RATIO * max(1, *(abs(path[0]).max() for path in curves))
    # Points beyond `max_extent` are included only if their path's step size is not growing.
    visible = [t if _is_converging(t) else t[abs(t).max(1) < max_extent] for t in curves]
    low, high = np.concatenate(visible).min(0), np.concatenate(visible).max(0)
    margin = 0.15 * np.maximum(high - low, 0.3 * (high - low).max() or 5)
    return low - margin, high + margin


def _is_converging(path: np.ndarray) -> bool:
    if not np.isfinite(path).all():
        return False
    step_sizes = abs(np.diff(path.astype(float), axis=0)).max(1)
    return not step_sizes.size or step_sizes[-1] <= step_sizes[: len(step_sizes) // 2 + 1].max()
