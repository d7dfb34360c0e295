"""The interface between a study and the sampler that drives it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gradtransforms.study.decision_log import DecisionLog
from gradtransforms.study.run_table import RunTable
from gradtransforms.study.trials import Trials


class TimingEstimate(NamedTuple):
    step_seconds: float
    evaluation_seconds: float
    parallel_trials: float
    """The trials that advance together in those seconds."""


class StudyProtocol(Protocol):
    """A sampler asks for training through these methods, and reads the results in `table`."""

    decisions: DecisionLog

    @property
    def table(self) -> RunTable:
        """Read-only. `add_trials` replaces it."""

    @property
    def can_restart_runs(self) -> bool:
        """Whether a pruned run can be trained again from step 0."""

    def add_trials(
        self,
        trials: Trials,
        step_counts: ArrayLike,
        eval_intervals: ArrayLike,
        replace_table: bool = False,
    ) -> np.ndarray:
        """Add the trials that the table lacks, and return the indices of all of `trials`.

        With `replace_table`, the table takes their order, and may hold no others.
        """

    def train_trials(
        self,
        trials: np.ndarray,
        rung: int | None = None,
        future_stages: Sequence[tuple[float, float]] = (),
    ) -> None:
        """Train trials to a rung and score them there, or else to their end.

        Work that the table already has is skipped. `future_stages` are the expected later calls, as
        fractions of these trials and of their steps.
        """

    def prune_trials(self, trials: np.ndarray, discard_scores: bool = False) -> None:
        """Mark their unfinished runs as pruned, or with `discard_scores` all of their runs."""

    def save_branch_points(self, trials: np.ndarray) -> None:
        """Keep the paused states of these trials, and of the best trial, for `continue_trial`."""

    def has_branch_point(self, trial: int) -> bool:
        """Whether any trial that continues from this one is spared its steps so far."""

    def continue_trial(self, parent: int, child: int) -> None:
        """Start a new trial from its parent's branch point, if that is still in memory.

        The caller guarantees that the two compute the same up to there.
        """

    def stop_all_runs(self) -> None:
        """Prune every unfinished run, unless it has a best evaluation to keep."""

    def is_finished(self) -> bool:
        """Whether an earlier call finished, and no trial or seed has been added since."""

    def estimate_timing(self, trials: Sequence[int]) -> TimingEstimate:
        """Estimate the speed of trials like these, from those of their runs that have trained."""


type Sampler = Callable[[StudyProtocol], None]
