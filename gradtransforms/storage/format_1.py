"""Reads the checkpoints of release 0.1.0."""

import itertools
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gradtransforms.execution.state_store import StackedRunState
from gradtransforms.storage import archives
from gradtransforms.storage.tree_serialization import Description, SerializedTreeSpec
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.earlier_releases import FLAT_ARRAYS
from gradtransforms.study.formatting import from_json_value
from gradtransforms.study.run_table import ENDED, RUNG_DIVISORS, RunTable, Status
from gradtransforms.study.state import Metadata, StudyState
from gradtransforms.study.trials import Trials, make_column
from gradtransforms.training.interface import TRAINING_LOSS


def read_state(directory: Path, marker: dict[str, Any]) -> StudyState | None:
    stored = marker["plan"]
    if marker["checksum"] != zlib.crc32(json.dumps(stored).encode()):
        raise ValueError("sweep.json fails its checksum.")
    files = [x for x in directory.glob("*/default/arrays.npz") if x.parts[-3].isdigit()]
    if not files:
        return None
    arrays, manifest = archives.read_archive(max(files, key=lambda file: int(file.parts[-3])))

    def list_arrays(prefix: str) -> list[np.ndarray]:
        names = (f"{prefix}_{i}" for i in itertools.count())
        return [arrays[name] for name in itertools.takewhile(arrays.__contains__, names)]

    table = _read_table(stored, arrays, manifest["finished"])
    metadata = Metadata(
        is_from_format_1=True, is_scored_by_last_batch=stored["metric"] == TRAINING_LOSS
    )
    if stored["data_checksum"] is not None:
        metadata.data_checksum = stored["data_checksum"]
    state = StudyState(table, is_finished=manifest["finished"], metadata=metadata)
    state.batch_checksums = np.trim_zeros(arrays.get("batch_checksums", np.zeros(0)), "b").tolist()
    for i, runs in enumerate(list_arrays("runs")):
        steps = np.full(len(runs), manifest["step"])
        state.paused_states.add_states(
            StackedRunState(runs, steps, {FLAT_ARRAYS: list_arrays(f"held_{i}")}, {})
        )
    state.paused_states.remove_runs(np.flatnonzero(table.runs.status != Status.RUNNING).tolist())
    if best := [x[None] for x in list_arrays("best")]:
        state.retained_states.add_states(_read_winner(table, best, manifest["outline"]))
    return state


def _read_table(
    stored: dict[str, Any], arrays: dict[str, np.ndarray], is_finished: bool
) -> RunTable:
    parts = []
    for name in stored["optimizers"]:
        columns = {k: make_column(k, from_json_value(x)) for k, x in stored["trials"][name].items()}
        parts.append(Trials(np.full(len(next(iter(columns.values()))), name, object), columns))
    step_count, seed_count = stored["steps"], stored["seeds"]
    metrics = stored["metrics"] + [TRAINING_LOSS] * (stored["metric"] == TRAINING_LOSS)
    options = {k: stored[k] for k in ("metric", "maximize", "steps", "eval_every", "prune")}
    config = StudyConfig(**options, metrics=metrics, process_count=stored["processes"])
    eval_interval = stored["eval_every"] or step_count
    trials, dtype = Trials.concatenate(parts), arrays["loss"].dtype
    table = RunTable.create_empty(config, trials, seed_count, step_count, eval_interval, dtype)

    runs, run_count = table.runs, len(table.runs.status)
    loss, evaluations, rung_score = (
        arrays[name].reshape(run_count, *arrays[name].shape[2:])
        for name in ("loss", "metrics", "standing")
    )
    runs.set_rows(np.arange(run_count), {"loss": loss, "metrics": evaluations})
    steps = np.where(np.isnan(loss), 0, np.arange(1, step_count + 1)).max(1)
    runs.step[:] = runs.last_callback_step[:] = steps
    # Its rung scores were NaN until measured, and +inf once a run had diverged.
    final = rung_score[:, -1]
    runs.status[runs.step > 0] = Status.RUNNING
    runs.status[np.isinf(final)], runs.status[np.isfinite(final)] = Status.DIVERGED, Status.FINISHED
    runs.score[np.isfinite(final)] = final[np.isfinite(final)]
    runs.scored_step[:] = step_count
    rungs = sorted({step_count >> k for k in range(5 if config.prune else 1)} - {0})
    if is_finished:
        runs.status[np.isnan(final)] = Status.PRUNED
    else:  # a trial was pruned if it stopped at or before a rung that others have passed
        max_steps = table.group_by_trial(runs.step).max(1)
        last_rung_step = max([step for step in rungs if step < max_steps.max()][:-1], default=0)
        is_pruned = np.repeat((max_steps <= last_rung_step) & (max_steps > 0), seed_count)
        runs.status[is_pruned & ~np.isin(runs.status, ENDED)] = Status.PRUNED
    for values, step in zip(rung_score.T[:-1], rungs):
        rung = [step_count // divisor for divisor in RUNG_DIVISORS].index(step)
        if is_finished or step < runs.step.max():  # an incomplete rung is measured again
            runs.rung_score[:, rung], runs.has_rung_score[:, rung] = values, np.isfinite(values)
    return table


def _read_winner(table: RunTable, arrays: list[np.ndarray], description: Any) -> StackedRunState:
    runs, steps = np.array([table.get_scores().argmin() * table.seed_count]), table.step_counts[:1]
    if description is None:
        return StackedRunState(runs, steps, {FLAT_ARRAYS: arrays}, {})
    _, params, state = description
    leaf_count = len(SerializedTreeSpec(params).get_leaves())
    specs: Any = {
        "params": SerializedTreeSpec(params),
        "state": SerializedTreeSpec(_shift_leaf_indices(state, leaf_count)),
    }
    leaves = {"params": arrays[:leaf_count], "state": arrays[leaf_count:]}
    return StackedRunState(runs, steps, leaves, specs)


def _shift_leaf_indices(description: Description, offset: int) -> Description:
    if description is None:
        return None
    kind, *parts = description
    if kind in ("array", "key"):
        return [kind, parts[0] - offset, *parts[1:]]
    if kind == "dict":
        return [kind, *([name, _shift_leaf_indices(child, offset)] for name, child in parts)]
    return [kind, *(_shift_leaf_indices(child, offset) for child in parts)]
