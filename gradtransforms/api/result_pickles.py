"""Loads a `Result` or a `Run` that release 0.2.0 pickled. Importing this installs the mapping."""

import types
from typing import Any

from gradtransforms.api.result import Result
from gradtransforms.api.run import Run
from gradtransforms.execution.state_store import RunStateStore, StackedRunState
from gradtransforms.migration.pickle_migration import install_moved_names
from gradtransforms.storage import snapshots
from gradtransforms.storage.tree_serialization import SerializedTreeSpec
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.run_table import RunColumns, RunTable
from gradtransforms.study.state import Metadata, StudyState
from gradtransforms.study.trials import SingleTrial, Trials
from gradtransforms.training.hyperparams import ABSENT


class _PickledObject(types.SimpleNamespace):
    """Takes the fields of any internal class of that release."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def _convert_states(states: _PickledObject) -> StackedRunState:
    specs: Any = {
        name: SerializedTreeSpec(outline.described) for name, outline in vars(states.forms).items()
    }
    return StackedRunState(states.runs, states.steps, states.arrays, specs)


def _convert_result(record: _PickledObject) -> Result:
    old, read_fields = record.table, snapshots.read_fields
    table = RunTable(
        StudyConfig(**read_fields(vars(old.plan), snapshots.CONFIG_KEYS)),
        Trials(old.trials.optimizers, old.trials.columns),
        old.seeds,
        old.lengths,
        old.intervals,
        RunColumns(**read_fields(vars(old.runs), snapshots.COLUMN_KEYS)),
    )
    retained = RunStateStore(map(_convert_states, record.kept._counts))
    metadata = Metadata(**read_fields(record.notes, snapshots.METADATA_KEYS))
    checksums = record.batch_checksums
    return Result(StudyState(table, RunStateStore(), retained, True, metadata, checksums))


install_moved_names({
    "runs": {},
    "runs.functions": {"Forms": _PickledObject},
    "runs.groups": {"ABSENT": ABSENT},
    "runs.states": {"Shelf": _PickledObject, "States": _PickledObject},
    "sweeps": {},
    "sweeps.plan": {"Plan": _PickledObject},
    "sweeps.record": {"Record": _PickledObject},
    "sweeps.result": {"Result": _convert_result, "Run": Run},
    "sweeps.storage": {},
    "sweeps.storage.outlines": {"Outline": _PickledObject},
    "sweeps.table": {"Runs": _PickledObject, "Table": _PickledObject},
    "sweeps.trials": {"Hyperparams": SingleTrial, "Trials": _PickledObject},
})  # fmt: skip
