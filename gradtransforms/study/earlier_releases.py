"""Continues the studies of releases 0.1.0 and 0.2.0, which computed some scores otherwise.

A study whose stored numbers are reproduced goes on. Any other is archived and trained again, since
its stored scores could not be compared with new ones.
"""

import dataclasses

import numpy as np
import optax

from gradtransforms.data.streams import IterableSource
from gradtransforms.execution.state_store import StackedRunState
from gradtransforms.execution.traced_algorithm import TracedAlgorithm
from gradtransforms.migration.conversion import convert_state
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.run_table import RunTable, Status
from gradtransforms.study.state import StudyState
from gradtransforms.training.gradient import BoundGradientAlgorithm
from gradtransforms.training.interface import Arrays
from gradtransforms.training.optimizer_calls import find_states

SCORING_VERSION = 3
FLAT_ARRAYS = "format 1"
"""Names a run's arrays while they are one list: parameters, model state, then optimizer state."""


def is_current(state: StudyState) -> bool:
    return state.metadata.scoring_version == SCORING_VERSION


def _get_functions(algorithm: TracedAlgorithm) -> BoundGradientAlgorithm:
    assert isinstance(algorithm.functions, BoundGradientAlgorithm)  # those releases had no other
    return algorithm.functions


def trains_differently(
    algorithm: TracedAlgorithm, stored: StudyConfig, config: StudyConfig
) -> bool:
    """Whether the same call now gives other runs, or chooses among them by another score."""
    if dataclasses.replace(stored, metrics=config.metrics, search=config.search) != config:
        return False  # it is not the same call
    source, functions = algorithm.source, _get_functions(algorithm)
    opt_state = functions.specs["opt_state"].fill_leaves(algorithm.types["opt_state"])
    return bool(
        functions.frozen_leaves
        or functions.promoted_types
        # Those releases scored the perturbed weights of transparent SAM.
        or any(x.cache is not None for x in find_states(opt_state, optax.contrib.SAMState))
        or (isinstance(source, IterableSource) and source.initial_epochs)
        or (config.search and stored.search and config != stored)
    )


def may_score_differently(algorithm: TracedAlgorithm) -> bool:
    context, functions = algorithm.context, _get_functions(algorithm)
    is_scored_by_loss = context.definition.evaluate is None
    return bool(
        (context.validation is not None and context.validation.batch_count > 1)
        or (
            is_scored_by_loss
            and (functions.loss_takes_step or "loss" in algorithm.step_metric_names)
        )
        or any(name in algorithm.types for name in ("average_state", "evaluated_state"))
        or context.select_metric
        or _uses_matrix_optimizer(algorithm)  # some leaves are read as other layouts
    )


def has_other_updates(state: StudyState, algorithm: TracedAlgorithm) -> bool:
    """Whether only the first loss is reproducible: 0.1.0's Muon, SOAP and rounding differed."""
    return state.metadata.is_from_format_1 and (
        "exact" in algorithm.types or _uses_matrix_optimizer(algorithm)
    )


def _uses_matrix_optimizer(algorithm: TracedAlgorithm) -> bool:
    try:
        update = _get_functions(algorithm).trace_update(algorithm.types, algorithm.hyperparam_types)
    except (TypeError, ValueError):  # the parameters cannot replace every kind of gradient
        return True
    return update.multiplies_matrices


def discard_last_batch_scores(state: StudyState) -> None:
    """Before more is trained, discard 0.1.0's scores that were the loss of one batch."""
    if not state.is_finished and state.metadata.is_scored_by_last_batch:
        status, state.metadata.is_scored_by_last_batch = state.table.runs.status, False
        status[status == Status.FINISHED] = Status.RUNNING
        state.retained_states.remove_runs(state.retained_states.runs.tolist())


def migrate_states(
    states: StackedRunState, algorithm: TracedAlgorithm, table: RunTable
) -> StackedRunState:
    arrays = (
        _split_flat_arrays(states, algorithm, table)
        if FLAT_ARRAYS in states.arrays
        else states.arrays
    )
    # The model state of averaged weights was not stored, so it starts from that of training.
    missing = {"average_state", "evaluated_state"}.intersection(algorithm.types) - arrays.keys()
    return dataclasses.replace(states, arrays=arrays | {name: arrays["state"] for name in missing})


def _split_flat_arrays(
    states: StackedRunState, algorithm: TracedAlgorithm, table: RunTable
) -> Arrays:
    flat, types, functions = states.arrays[FLAT_ARRAYS], algorithm.types, _get_functions(algorithm)
    split, end = len(types["params"]), len(types["params"]) + len(types["state"])
    arrays = {"params": flat[:split], "state": flat[split:end]}
    if table.runs.status[states.runs[0]] == Status.RUNNING:
        converted = []
        for row, run in enumerate(states.runs):
            tx = functions.build_optimizer(table.trials.get_hyperparams(run // table.seed_count))
            params = functions.specs["params"].unflatten_dynamic([x[row] for x in flat[:split]])
            opt_state = convert_state([x[row] for x in flat[end:]], tx, params)
            converted.append(functions.specs["opt_state"].flatten_tree(opt_state))
        arrays["opt_state"] = list(map(np.stack, zip(*converted)))
        for name in types.keys() & {"exact", "evaluated", "average"}:
            arrays[name] = [x.astype(y.dtype) for x, y in zip(flat[:split], types[name])]
    return arrays
