"""What an executor takes and yields."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.training.hyperparams import Columns

_MAX_BUFFERED_LOSSES = 2**20


class BatchConfig(NamedTuple):
    width: int = 0
    """The runs in one `vmap`. With 0, the executor chooses."""
    mixes_seeds: bool = False
    """Otherwise a batch has one seed, and its runs share the work of making each minibatch."""

    @property
    def axis(self) -> tuple[int, ...]:
        """The leading shape of a batch's arrays. An axis of length 1 would cost XLA copies."""
        return () if self.width == 1 else (self.width,)

    @property
    def max_chunk_steps(self) -> int:
        return min(max(_MAX_BUFFERED_LOSSES // self.width, 64), 2048)

    def count_batches(self, trial_count: int, seed_count: int) -> int:
        if self.mixes_seeds:
            return math.ceil(trial_count * seed_count / self.width)
        return math.ceil(trial_count / self.width) * seed_count


class Stage(NamedTuple):
    trial_count: int
    step_count: int


class Workload(NamedTuple):
    """The training that a batch width is chosen for: this stage, then those expected to follow."""

    seed_count: int
    stages: Sequence[Stage]
    total_run_count: int = 1
    """Of the algorithm. It sets compiler options, which a replay must share to round alike."""


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingJob:
    """Runs of one traced algorithm, and how far to train them."""

    algorithm: TracedAlgorithm
    runs: np.ndarray
    """The IDs by which results and stored states refer to them."""
    seeds: np.ndarray
    hyperparams: Columns
    step_count: int
    """The full length of these runs."""
    stop: int
    """Runs that stop before `step_count` are evaluated there with averaged weights."""
    eval_interval: int
    """Runs are evaluated at its multiples and at `step_count`."""
    averaged: bool
    """Whether those evaluations are of the averaged weights."""
    workload: Workload
    batch_config: BatchConfig = BatchConfig()
    is_evaluated: bool = True

    def evaluates_at(self, step: int) -> bool:
        return self.is_evaluated and (step % self.eval_interval == 0 or step == self.step_count)


class ChunkResult(NamedTuple):
    """What some runs of a job did from step `start` to `stop`. Arrays have a row for each run."""

    job: TrainingJob
    runs: np.ndarray
    start: int
    stop: int
    scalars: np.ndarray
    """The loss and then the step metrics, by run, step and name."""
    non_finite_leaves: np.ndarray
    """The path of a leaf that has become non-finite, or else an empty string."""
    metrics: np.ndarray | None
    rung_metrics: np.ndarray | None
    """Set where the job stops before the runs' end."""
    seconds: float
    """Of training, for one run."""
    evaluation_seconds: float
