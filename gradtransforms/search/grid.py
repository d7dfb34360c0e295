"""The sampler of `sweep` and `extend`: a fixed table of trials."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from gradtransforms.study.run_table import Status
from gradtransforms.study.sampler import Sampler, StudyProtocol
from gradtransforms.study.trials import Trials


def run_all_trials(study: StudyProtocol) -> None:
    study.train_trials(np.arange(len(study.table.trials)))


def run_unpruned_trials(study: StudyProtocol) -> None:
    is_pruned = study.table.has_status(slice(None), Status.PRUNED, Status.DIVERGED).any(1)
    study.prune_trials(np.flatnonzero(is_pruned))
    study.train_trials(np.flatnonzero(~is_pruned))


@dataclasses.dataclass(frozen=True)
class GridSampler:
    """Sets the table to exactly these trials, and calls `schedule` to train unfinished runs."""

    trials: Trials
    step_counts: ArrayLike
    eval_intervals: ArrayLike
    schedule: Sampler = run_all_trials

    def __call__(self, study: StudyProtocol) -> None:
        study.add_trials(self.trials, self.step_counts, self.eval_intervals, replace_table=True)
        if not study.is_finished():
            self.schedule(study)
