"""Distinguishes a run that diverged from one whose loss is noisy, or is meant to rise."""

import numpy as np

_GROWTH_THRESHOLD = 10
_EXTREME_GROWTH = 1e6
_RECENT_STEPS = 5


def _exceeds_growth_threshold(values: np.ndarray, start: np.ndarray) -> np.ndarray:
    """For a positive `start`, whether `values` exceed `_GROWTH_THRESHOLD` times it."""
    start = start.astype(float)
    with np.errstate(invalid="ignore"):
        return values - start > (_GROWTH_THRESHOLD - 1) * np.where(start == 0, 1, abs(start))


def compute_recent_loss(loss: np.ndarray, runs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return runs' training losses just before `steps`, ignoring a single spike."""
    columns = np.maximum(steps[:, None] - np.arange(_RECENT_STEPS, 0, -1), 0)
    recent = np.nan_to_num(loss[runs[:, None], columns], nan=np.inf, posinf=np.inf)
    return np.minimum(recent[:, -1], np.median(recent, axis=1))


def has_loss_increased(recent_loss: np.ndarray, first_loss: np.ndarray) -> np.ndarray:
    """Whether the training loss has risen enough to be worth evaluating the untrained model."""
    return _exceeds_growth_threshold(recent_loss, first_loss)


def has_diverged(
    recent_loss: np.ndarray, first_loss: np.ndarray, score: np.ndarray, untrained: np.ndarray
) -> np.ndarray:
    """Whether the score confirms an increased training loss. Lower scores are better."""
    # A bounded score such as an accuracy cannot get ten times worse.
    is_extreme = recent_loss > _EXTREME_GROWTH * np.maximum(abs(first_loss.astype(float)), 1)
    is_confirmed = _exceeds_growth_threshold(score, untrained) | (is_extreme & (score >= untrained))
    return has_loss_increased(recent_loss, first_loss) & is_confirmed


def find_curve_end(loss: np.ndarray) -> int:
    """Return the length of `loss` up to the first of its trailing non-finite values."""
    finite = np.flatnonzero(np.isfinite(loss))
    return min(len(loss), int(finite[-1]) + 2 if finite.size else 1)
