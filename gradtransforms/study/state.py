"""All that a study has done, which a checkpoint stores and a result reads."""

import copy
import dataclasses
from typing import Any

import numpy as np

from gradtransforms.execution.state_store import RunStateStore
from gradtransforms.study.run_table import RunTable
from gradtransforms.study.trials import Trials, disambiguate_keys
from gradtransforms.training.interface import BoundAlgorithm

UNRECORDED = -1


class StudyMismatchError(ValueError):
    """The stored runs came from another call."""


@dataclasses.dataclass
class Metadata:
    """JSON values that identify the algorithms, or that samplers and reports need later."""

    decisions: list[Any] = dataclasses.field(default_factory=list)
    elapsed_seconds: float = 0
    is_extended: bool = False
    is_direction_assumed: bool = False
    optimizer_hyperparams: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """By optimizer, the names that it takes."""
    objective_hyperparams: list[str] = dataclasses.field(default_factory=list)
    frozen_leaves: list[list[Any]] = dataclasses.field(default_factory=list)
    """Pairs of leaf names and the trials that freeze them."""
    non_finite_leaf: str | None = None
    non_finite_training_cell: str | None = None
    non_finite_validation_cell: str | None = None
    data_checksum: int | None = UNRECORDED
    validation_checksum: int | None = UNRECORDED
    probes: dict[str, Any] = dataclasses.field(default_factory=dict)
    code_templates: dict[str, str] = dataclasses.field(default_factory=dict)
    """By optimizer, the Python line that builds it, with `<name>` for each value."""
    hyperparam_codes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    skipped_optimizers: dict[str, str] = dataclasses.field(default_factory=dict)
    """The reason for each."""
    sampler_warnings: list[str] = dataclasses.field(default_factory=list)
    scoring_version: int = 2
    is_from_format_1: bool = False
    is_scored_by_last_batch: bool = False

    def describe_algorithm(self, name: str, functions: BoundAlgorithm, trials: list[int]) -> None:
        """Record what a result needs to know of these trials without tracing them."""
        known = self.optimizer_hyperparams.get(name, ())
        self.optimizer_hyperparams[name] = sorted(functions.optimizer_names.union(known))
        self.objective_hyperparams = sorted(
            functions.objective_names.union(self.objective_hyperparams)
        )
        if functions.frozen_leaves and [functions.frozen_leaves, trials] not in self.frozen_leaves:
            self.frozen_leaves.append([functions.frozen_leaves, trials])

    def get_frozen_leaves(self, trial: int) -> list[str]:
        return next((names for names, trials in self.frozen_leaves if trial in trials), [])


@dataclasses.dataclass
class StudyState:
    table: RunTable
    paused_states: RunStateStore = dataclasses.field(default_factory=RunStateStore)
    retained_states: RunStateStore = dataclasses.field(default_factory=RunStateStore)
    """The first seed of each of the best trials, as it was when it was scored."""
    is_finished: bool = False
    metadata: Metadata = dataclasses.field(default_factory=Metadata)
    batch_checksums: list[int] = dataclasses.field(default_factory=list)

    def with_table(self, table: RunTable, new_ids: np.ndarray) -> "StudyState":
        """Return a copy in which run r is run `new_ids[r]` of `table`."""
        paused, retained = (
            RunStateStore(dataclasses.replace(x, runs=new_ids[x.runs]) for x in store.list_states())
            for store in (self.paused_states, self.retained_states)
        )
        metadata, checksums = copy.deepcopy(self.metadata), list(self.batch_checksums)
        return StudyState(table, paused, retained, self.is_finished, metadata, checksums)


def extend_study_state(
    state: StudyState,
    trials: Trials,
    seed_count: int,
    step_counts: np.ndarray,
    eval_intervals: np.ndarray,
    replace_table: bool,
) -> tuple[StudyState, np.ndarray]:
    """Return a copy that has these trials and seeds, and the trials' indices in it.

    New trials go last. With `replace_table`, the table takes the order of `trials` instead.
    """
    old, old_count = state.table, len(state.table.trials)
    if seed_count < old.seed_count:
        raise StudyMismatchError(f"seeds was {old.seed_count} and is now {seed_count}")
    stored = {key: index for index, key in enumerate(list_trial_keys(old.trials, old.step_counts))}
    indices = np.array([stored.get(key, -1) for key in list_trial_keys(trials, step_counts)])
    is_new, others = indices < 0, np.setdiff1d(np.arange(old_count), indices)
    if replace_table and others.size:
        example = f"{old.trials.algorithms[others[0]]} with {old.trials.get_hyperparams(others[0])}"
        raise StudyMismatchError(f"it has {len(others)} trials that this lacks, such as {example}")
    # A trial keeps its interval, which says at what steps its stored metrics were measured.
    eval_intervals = np.where(is_new, eval_intervals, old.eval_intervals[indices])
    indices[is_new] = old_count + np.arange(is_new.sum())

    new_indices = np.arange(old_count)
    if replace_table:
        new_indices, indices = np.argsort(indices)[:old_count], np.arange(len(trials))
    # The provided values replace stored ones, which have only the names of objects.
    order = np.argsort(np.append(others, indices))
    table = RunTable.create_empty(
        old.config,
        Trials.concatenate([old.trials[others], trials])[order],
        seed_count,
        np.append(old.step_counts[others], step_counts)[order],
        np.append(old.eval_intervals[others], eval_intervals)[order],
        old.runs.loss.dtype,
    )
    new_ids = (new_indices[:, None] * seed_count + np.arange(old.seed_count)).ravel()
    table.runs.set_rows(new_ids, vars(old.runs))
    state = state.with_table(table, new_ids)
    if is_new.any() or seed_count > old.seed_count:
        state.is_finished, state.metadata.is_extended = False, True
    return state, indices


def list_trial_keys(trials: Trials, step_counts: np.ndarray) -> list[Any]:
    """Return what identifies each trial in a checkpoint."""
    return disambiguate_keys(zip(trials.list_keys(stored=True), step_counts.tolist()))
