"""Verifies that an unnamed metric, which is minimized by default, falls as training succeeds."""

import functools

import numpy as np

from gradtransforms.execution.executor import Executor
from gradtransforms.execution.jobs import ChunkResult
from gradtransforms.study.run_table import RunTable
from gradtransforms.training.gradient_state import interpolate_parameters

_MIN_LOSS_DECREASE, _MIN_METRIC_CHANGE = 0.1, 0.02
_CONFIRMING_MARGIN = 3
_MAX_VOTERS = 256
_PATH_FRACTIONS = 1 / 512, 1 / 64


class DirectionCheck:
    """Each run votes once, at its first evaluation after a clear decrease of its training loss."""

    def __init__(self) -> None:
        self._voted: set[int] = set()
        self._margin = 0
        """The runs whose metric fell, less those whose metric rose."""

    def check_result(self, table: RunTable, executor: Executor, result: ChunkResult) -> None:
        metrics = result.rung_metrics if result.metrics is None else result.metrics
        has_choice = len(table.trials) > 1 or table.config.keep == "best"
        if metrics is None or not has_choice or self._margin >= _CONFIRMING_MARGIN:
            return
        is_voting = ~np.isin(result.runs, list(self._voted))
        is_voting[np.arange(len(is_voting)) % (1 + len(is_voting) // _MAX_VOTERS) > 0] = False
        runs = result.runs[is_voting]
        is_voting[is_voting] = _has_loss_decreased(table.runs.loss, runs, result.stop)
        if not is_voting.any():
            return
        runs, index = result.runs[is_voting], table.config.ranking_index
        before = executor.evaluate_runs(runs, False, lambda initial, _: initial)[:, index]
        after = metrics[is_voting, index]
        with np.errstate(invalid="ignore"):
            has_changed = abs(after - before) > _MIN_METRIC_CHANGE * abs(before)
        if (has_risen := has_changed & (after > before)).any():
            # An overfitted loss also ends higher, but falls at the start of the path there.
            near, far = (
                executor.evaluate_runs(runs, False, functools.partial(interpolate_parameters, x))
                for x in _PATH_FRACTIONS
            )
            has_risen &= ~((before > near[:, index]) & (near[:, index] > far[:, index]))
        self._voted.update(runs[has_changed].tolist())
        self._margin += int(has_changed.sum() - 2 * has_risen.sum())
        if self._margin < 0:
            row = has_risen.argmax()
            raise ValueError(
                f"Training lowered the loss of trial {runs[row] // table.seed_count}, but raised "
                f"its evaluation from {before[row]:.4g} to {after[row]:.4g}. Is a higher "
                "evaluation better? Pass maximize=True or maximize=False."
            )


def _has_loss_decreased(loss: np.ndarray, runs: np.ndarray, step: int) -> np.ndarray:
    """Whether the first loss lies far above the recent ones, allowing for their noise."""
    window = min(max(8, step // 10), step // 2, 256)
    if window < 3:
        return np.zeros(len(runs), bool)
    first, recent = loss[runs, 0], loss[runs, step - window : step].astype(float)
    with np.errstate(all="ignore"):
        noise = np.diff(recent).std(axis=1) / np.sqrt(2)
        return first - recent.mean(1) > np.maximum(3 * noise, _MIN_LOSS_DECREASE * abs(first))
