"""Tests whether differences between trials exceed the variation between seeds."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from gradtransforms.reports.table_rendering import TextTable, format_count, format_optimizer_name
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.formatting import format_value

if TYPE_CHECKING:
    from gradtransforms.api.result import Result

CONFIDENCE = 0.95
_MARK_NOTES = {
    "= ": "= marks a tie with the best: these seeds do not tell them apart.",
    "? ": "? marks a trial that varies too much between seeds to be shown worse than the best, "
    "although a trial above it is. Add seeds with result.extend.",
}


def compute_paired_intervals(result: "Result", trials: np.ndarray) -> np.ndarray:
    """Return each trial's mean paired difference from the winner, and its interval's bounds.

    The intervals are Student's, widened to hold for every pair of optimizers at once (Bonferroni),
    since any of them might have been the winner.
    """
    scores, seed_count = result.seed_scores.astype(float), result.seed_scores.shape[1]
    with np.errstate(invalid="ignore"):
        differences = scores[trials] - scores[result.ranking[0]]
    differences[~np.isfinite(differences)] = np.nan
    margin = np.inf
    if seed_count > 1:
        from scipy import stats

        pair_count = max(1, math.comb(len(set(result.optimizers)), 2))
        quantile = stats.t.ppf(1 - (1 - CONFIDENCE) / (2 * pair_count), seed_count - 1)
        margin = quantile * differences.std(1, ddof=1) / math.sqrt(seed_count)
    mean = differences.mean(1)
    return np.array([mean, mean - margin, mean + margin])


def is_tied(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low <= 0) & (high >= 0)


def mark_ties(low: np.ndarray, high: np.ndarray, seed_count: int) -> tuple[list[str], list[str]]:
    """Return the rank prefix of each interval, winner first, and the notes that explain them.

    Only the contiguous sequence below the winner is marked as tied. Further down, an interval that
    contains zero shows a large variance, and not a close score.
    """
    contains_zero = is_tied(low, high) & (seed_count > 1)
    is_leading = np.logical_and.accumulate(contains_zero)
    marks = ["", *np.select([is_leading, contains_zero], list(_MARK_NOTES), "")[1:].tolist()]
    return marks, [note for mark, note in _MARK_NOTES.items() if mark in marks]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One entry for each optimizer, best first. A difference is its score minus the winner's."""

    optimizers: np.ndarray
    trials: np.ndarray
    score: np.ndarray
    difference: np.ndarray
    low: np.ndarray
    high: np.ndarray
    tied: np.ndarray
    """Whether the interval contains zero, so that these seeds do not show a difference."""
    metric: str
    seed_count: int
    is_fair: bool
    """False for a search that gave the leading optimizer a larger budget."""
    kind: str
    """What the table calls the things compared: "optimizer" or "algorithm"."""

    def _build_table(self) -> TextTable:
        rows = [[self.kind, "trial", "score", "difference", "95% interval", "verdict"]]
        for i, name in enumerate(self.optimizers):
            cells = [f"{self.difference[i]:+.3g}", f"{self.low[i]:+.3g} to {self.high[i]:+.3g}"]
            if not np.isfinite(self.score[i]):
                cells = ["", "", "no score"]
            elif i == 0:
                cells = ["", "", "best"]
            elif self.seed_count == 1:
                cells = [cells[0], "", "unknown"]
            else:
                cells.append("tied" if self.tied[i] else "worse")
            label = format_optimizer_name(name)
            rows.append([label, str(self.trials[i]), f"{self.score[i]:.4g}", *cells])
        caption = (
            f"Each {self.kind}'s best trial against the winner, by {format_value(self.metric)}, "
            f"paired over {format_count(self.seed_count, 'seed')}"
        )
        notes = [
            "These trials were chosen on these seeds, which flatters them, and the winner most. "
            "To confirm a difference, add seeds with result.extend."
        ]
        if self.seed_count == 1:
            notes = [
                "One seed shows nothing of which differences are real: use result.extend(seeds=5)."
            ]
        if not self.is_fair:
            notes.append("tune gave the winner more trials. To compare optimizers, use sweep.")
        return TextTable(caption, rows, notes)

    def __repr__(self) -> str:
        return self._build_table().render_text()

    def _repr_html_(self) -> str:
        return self._build_table().render_html()


def compare_best_trials(result: "Result", config: StudyConfig) -> Comparison:
    ranking = result.ranking
    trials = ranking[np.isin(ranking, list(result.leaders.values()))]
    difference, low, high = compute_paired_intervals(result, trials)
    return Comparison(
        result.optimizers[trials],
        trials,
        result.score[trials],
        difference,
        low,
        high,
        is_tied(low, high),
        result.metric,
        result.seed_scores.shape[1],
        not config.is_adaptive,
        "optimizer" if config.has_optimizer else "algorithm",
    )
