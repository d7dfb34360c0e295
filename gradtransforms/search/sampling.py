"""Draws candidates with SciPy: Sobol points, screened by a radial basis surrogate."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gradtransforms.search.dimensions import Choices
from gradtransforms.search.history import History
from gradtransforms.search.space import Candidate, SearchSpace

_POOL_SIZE = 128
_STATIC_LEVELS = 6


def _draw_sobol_points(dimension_count: int, count: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # it is slow to import, and a short search does not need it

    return qmc.Sobol(dimension_count, rng=seed).random_base2(math.ceil(math.log2(count)))[:count]


def sample_settings(space: SearchSpace, starts: Sequence[Candidate], count: int) -> list[Candidate]:
    """Return `count` copies of `starts` that cover the user's settings, or `starts` without any."""
    axes = space.axes[starts[0].optimizer].values()
    is_setting = np.array([not axis.is_built_in for axis in axes])
    if not is_setting.any():
        return list(starts)
    positions = np.full((count, len(is_setting)), np.nan)
    positions[:, is_setting] = _draw_sobol_points(is_setting.sum(), count, 0)
    levels = (np.floor(positions * _STATIC_LEVELS) + 0.5) / _STATIC_LEVELS
    is_coarse = [x.is_static and not isinstance(x.dimension, Choices) for x in axes]
    positions = np.where(is_coarse, levels, positions)
    return list(map(space.move_candidate, itertools.cycle(starts), positions))


def sample_neighbors(
    space: SearchSpace, history: History, center: Candidate, scale: float, count: int
) -> list[Candidate]:
    """Return untried candidates within `scale` times each axis's radius of `center`.

    Every other one is the best that a surrogate predicts, if there are trials to fit it to.
    """
    axes = space.axes[center.optimizer].values()
    radii = scale * np.array([axis.dimension.radius for axis in axes])
    origin = space.encode_candidate(center)
    pool = _draw_sobol_points(len(radii), max(_POOL_SIZE, 4 * count), len(history.rounds))
    offsets = np.where([x.is_static for x in axes], np.floor(3 * pool - 1) / 1.5, 2 * pool - 1)
    positions = np.where(offsets == 0, np.nan, origin + radii * offsets)
    order = np.arange(len(pool))
    known = [x for x in history.trials if x[:2] == center[:2]]
    points = np.array([(space.encode_candidate(x) - origin) / radii for x in known])
    if len(known) > 2 and (is_near := abs(points).max(1) <= 2).sum() > 2:
        from scipy.interpolate import RBFInterpolator

        ranks = history.compute_ranks([x for x, flag in zip(known, is_near) if flag])
        epsilon = 0.7 / math.sqrt(len(radii))
        surrogate = RBFInterpolator(
            points[is_near], ranks, smoothing=0.1, kernel="gaussian", epsilon=epsilon
        )
        order = np.column_stack([surrogate(offsets).argsort(kind="stable"), order]).ravel()
    neighbors: dict[Candidate, None] = {}
    for index in order:
        if (candidate := space.move_candidate(center, positions[index])) not in history.trials:
            neighbors[candidate] = None
        if len(neighbors) == count:
            break
    return list(neighbors)
