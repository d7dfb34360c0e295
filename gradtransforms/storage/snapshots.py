"""Formats 2 and 3: a study's state as named arrays and a JSON manifest.

The maps give the stored key of each field. A field may be renamed, and a key may not.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gradtransforms.data.arrays import count_bytes
from gradtransforms.execution.state_store import RunStateStore, StackedRunState
from gradtransforms.storage.tree_serialization import SerializedTreeSpec
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.run_table import RunColumns, RunTable
from gradtransforms.study.state import Metadata, StudyState
from gradtransforms.study.trials import Trials

COLUMN_KEYS = {
    "status": "status", "step": "step", "score": "score", "scored_step": "scored_step",
    "last_callback_step": "announced", "has_rung_score": "ranked", "rung_score": "standing",
    "step_seconds": "step_seconds", "min_step_seconds": "fastest_step",
    "evaluation_seconds": "evaluation_seconds", "batch_config": "batching", "loss": "loss",
    "step_metrics": "extras", "metrics": "metrics",
}  # fmt: skip
CONFIG_KEYS = {
    "steps": "steps", "eval_every": "eval_every", "prune": "prune", "keep": "keep",
    "patience": "patience", "search": "search", "metric": "metric", "maximize": "maximize",
    "metrics": "metrics", "step_metrics": "extras", "process_count": "processes",
    "has_optimizer": "has_optimizer", "averages_step_metrics": "averages_step_metrics",
}  # fmt: skip
METADATA_KEYS = {
    "decisions": "decisions", "elapsed_seconds": "seconds", "is_extended": "extended",
    "is_direction_assumed": "direction assumed", "optimizer_hyperparams": "optimizer settings",
    "objective_hyperparams": "loss settings", "frozen_leaves": "frozen leaves",
    "non_finite_training_cell": "non-finite training data", "data_checksum": "data checksum",
    "non_finite_validation_cell": "non-finite validation data", "probes": "probes",
    "validation_checksum": "validation checksum", "code_templates": "recipes",
    "hyperparam_codes": "setting codes", "skipped_optimizers": "left out",
    "sampler_warnings": "cautions", "scoring_version": "scoring version",
    "is_from_format_1": "from format 1", "is_scored_by_last_batch": "scored by the last batch",
    "non_finite_leaf": "non-finite leaf",
}  # fmt: skip
_DEFAULT_TREE_NAMES = "params", "state", "opt_state"
_MAX_MERGED_BYTES = 2**24


def _to_stored(value: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {keys[field.name]: getattr(value, field.name) for field in dataclasses.fields(value)}


def read_fields(stored: dict[str, Any], keys: dict[str, str], prefix: str = "") -> dict[str, Any]:
    """A key that an earlier release did not write leaves its field at the default."""
    return {field: stored[prefix + key] for field, key in keys.items() if prefix + key in stored}


def serialize_state(
    state: StudyState, active: Sequence[StackedRunState]
) -> tuple[dict[str, Any], dict[str, Any]]:
    table = state.table
    arrays = {f"runs.{key}": x for key, x in _to_stored(table.runs, COLUMN_KEYS).items()}
    arrays |= {"lengths": table.step_counts, "intervals": table.eval_intervals}
    arrays["batch_checksums"] = np.array(state.batch_checksums, np.uint32)
    manifest = {
        "plan": _to_stored(table.config, CONFIG_KEYS),
        "trials": table.trials.to_json(),
        "seeds": table.seed_count,
        "finished": state.is_finished,
        "notes": _to_stored(state.metadata, METADATA_KEYS),
    }
    stores = {
        "paused": [*state.paused_states.list_states(), *active],
        "kept": state.retained_states.list_states(),
    }
    for store, parts in stores.items():
        manifest[store] = descriptions = list[Any]()
        for index, states in enumerate(_merge_small_states(parts)):
            prefix = f"{store}.{index}"
            arrays |= {f"{prefix}.runs": states.runs, f"{prefix}.steps": states.steps}
            for name, leaves in states.arrays.items():
                arrays |= {f"{prefix}.{name}.{i}": x for i, x in enumerate(leaves)}
            specs = map(SerializedTreeSpec.from_spec, states.specs.values())
            descriptions.append({
                "tree_names": list(states.specs),
                "forms": [spec.description for spec in specs],
                "counts": {name: len(leaves) for name, leaves in states.arrays.items()},
            })  # fmt: skip
    return arrays, manifest


def _merge_small_states(parts: list[StackedRunState]) -> list[StackedRunState]:
    """Concatenate small states of one group, since each stored array has a fixed cost."""
    merged: list[list[StackedRunState]] = []
    open_lists: dict[Hashable, tuple[list[StackedRunState], int]] = {}
    for states in parts:
        key = *states.specs.values(), *states.arrays
        members, byte_count = open_lists.get(key, ([], 0))
        if not members or byte_count + count_bytes(states.arrays) > _MAX_MERGED_BYTES:
            members, byte_count = [], 0
            merged.append(members)
        members.append(states)
        open_lists[key] = members, byte_count + count_bytes(states.arrays)
    return list(map(StackedRunState.concatenate, merged))


def deserialize_state(arrays: dict[str, Any], manifest: dict[str, Any]) -> StudyState:
    def read_states(prefix: str, description: dict[str, Any]) -> StackedRunState:
        stored = {
            name: [arrays[f"{prefix}.{name}.{i}"] for i in range(count)]
            for name, count in description["counts"].items()
        }
        names = description.get("tree_names", _DEFAULT_TREE_NAMES)
        specs: Any = dict(zip(names, map(SerializedTreeSpec, description["forms"])))
        return StackedRunState(arrays[f"{prefix}.runs"], arrays[f"{prefix}.steps"], stored, specs)

    table = RunTable(
        StudyConfig(**read_fields(manifest["plan"], CONFIG_KEYS)),
        Trials.from_json(manifest["trials"]),
        manifest["seeds"],
        arrays["lengths"],
        arrays["intervals"],
        RunColumns(**read_fields(arrays, COLUMN_KEYS, "runs.")),
    )
    paused, retained = (
        RunStateStore(read_states(f"{store}.{i}", x) for i, x in enumerate(manifest[store]))
        for store in ("paused", "kept")
    )
    metadata = Metadata(**read_fields(manifest["notes"], METADATA_KEYS))
    checksums = arrays["batch_checksums"].tolist()
    return StudyState(table, paused, retained, manifest["finished"], metadata, checksums)
