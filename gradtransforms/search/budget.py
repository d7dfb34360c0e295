"""Sizes a round: by a fixed number of steps, or from the timings of the runs so far."""

import math
from collections.abc import Sequence

import numpy as np

from gradtransforms.search.history import History, Round
from gradtransforms.search.space import Candidate
from gradtransforms.study.run_table import RUNG_DIVISORS

MIN_RUN_STEPS, _MAX_RUN_STEPS = 4, 200_000
TIME_MARGIN = 0.93
"""The fraction of the remaining time to plan for. A run that is cut off misses its decay."""
_MAX_EVALUATIONS, _EVALUATION_FRACTION = 20, 0.1
_MIN_RUNG_STEPS = 12
_BRACKET_SIZE, _MAX_BRACKET_SIZE = 8, 64
_BRACKET_RUNS = 3.5
"""A bracket costs about as much as this many complete runs."""


def round_steps(step_count: float) -> int:
    """Round down to three digits, within the limits of a run's length."""
    count = int(np.clip(np.nan_to_num(step_count), MIN_RUN_STEPS, _MAX_RUN_STEPS))
    return count - count % 10 ** max(0, int(math.log10(count)) - 2)


class Budget:
    def __init__(self, history: History, step_count: int | None) -> None:
        """With a `step_count`, no round depends on the machine. With None, time is the budget."""
        self._history, self.step_count = history, step_count

    def make_round(
        self, kind: str, candidates: Sequence[Candidate], max_divisor: int | None = None
    ) -> Round:
        """With `max_divisor`, it is first ranked no earlier than at that fraction of its steps."""
        candidates, rung = list(dict.fromkeys(candidates)), None
        counts = [1 if kind == "timing" else self._count_evaluations(x) for x in candidates]
        intervals = [math.ceil(x.step_count / count) for x, count in zip(candidates, counts)]
        if max_divisor is not None:
            limit = min(max_divisor, candidates[0].step_count // _MIN_RUNG_STEPS)
            rung = min(sum(x > limit for x in RUNG_DIVISORS), len(RUNG_DIVISORS) - 1)
        pauses = self.step_count is None and kind not in ("timing", "scan", "finish")
        return Round(kind, candidates, intervals, rung, pauses)

    def _count_evaluations(self, candidate: Candidate) -> int:
        if self.step_count is not None:
            return _MAX_EVALUATIONS
        step, evaluation, _ = self._history.estimate_timing(candidate.optimizer)
        count = _EVALUATION_FRACTION * step * candidate.step_count / evaluation
        return int(np.clip(np.nan_to_num(count), 1, _MAX_EVALUATIONS))

    def count_parallel_trials(self, name: str) -> float:
        return self._history.estimate_timing(name).parallel_trials

    def count_bracket_trials(self, name: str) -> int:
        if self.step_count is not None:
            return _BRACKET_SIZE
        return int(np.clip(2 * self.count_parallel_trials(name), _BRACKET_SIZE, _MAX_BRACKET_SIZE))

    def count_bracket_waves(self, name: str) -> float:
        """Return a bracket's duration, in units of one complete run's."""
        return max(1, _BRACKET_RUNS / self.count_parallel_trials(name))

    def count_steps(self, name: str, seconds: float) -> int:
        """Return the length of a run that takes `seconds`, including its evaluations."""
        step, evaluation, _ = self._history.estimate_timing(name)
        max_overhead = _MAX_EVALUATIONS * evaluation
        seconds -= np.clip(_EVALUATION_FRACTION * seconds, evaluation, max_overhead)
        return round_steps(seconds / step)

    def estimate_seconds(self, candidate: Candidate) -> float:
        step, evaluation, _ = self._history.estimate_timing(candidate.optimizer)
        return candidate.step_count * step + self._count_evaluations(candidate) * evaluation

    def estimate_bracket_seconds(self, candidate: Candidate) -> float:
        return self.count_bracket_waves(candidate.optimizer) * self.estimate_seconds(candidate)
