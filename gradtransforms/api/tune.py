"""The one call that needs no optimizer, range or schedule."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtransforms.api.result import Result, create_result
from gradtransforms.api.sweep import normalize_algorithms
from gradtransforms.api.tune_preparation import start_compiling
from gradtransforms.core.validation import validate_scalar
from gradtransforms.data.minibatches import Minibatches
from gradtransforms.execution.backends import select_backend
from gradtransforms.search.dimensions import Choices
from gradtransforms.search.optimizer_code import format_code
from gradtransforms.search.space import SearchSpace
from gradtransforms.search.tuning import run_search
from gradtransforms.storage.checkpoints import Checkpoint
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.formatting import to_json_value
from gradtransforms.study.options import Callback, SweepOptions, validate_count, validate_seed_count
from gradtransforms.study.study import Study, open_study
from gradtransforms.study.trials import Trials, make_column
from gradtransforms.training import custom, gradient
from gradtransforms.training.arguments import UserFunction
from gradtransforms.training.binding import takes_step_count
from gradtransforms.training.definitions import Algorithm, Definition, GradientAlgorithm, Task


def tune(
    task: Task | Algorithm | Mapping[str, Algorithm],
    *,
    seconds: float | None = None,
    steps: int | None = None,
    optimizers: Any = None,
    settings: Mapping[str, Any] | None = None,
    initial_trials: Any = None,
    seeds: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    maximize: bool | None = None,
    callback: Callback | None = None,
    trial_axis: str | None = None,
    progress: bool | None = None,
) -> Result:
    """Find a good model, choosing the optimizer and its hyperparameters. Give one budget.

    It searches the rate, the weight decay, the momentum and the shape of a `warmup_stable_decay`
    schedule. A run is scored by its best evaluation, and a classifier's is chosen with a penalty
    on overconfidence. The other arguments are those of `sweep`.

    Args:
        task: a `Task`, or an `Algorithm` or a dict of them, for which only `settings` is searched.
        seconds: the time to spend, compilation included. The runs' lengths are then chosen too.
        steps: the length of every run. The result is then reproducible.
        optimizers: functions of a learning rate, ours or optax's, as a list or a dict by name. By
            default `adamw`, `muon` and `soap`.
        settings: for arguments of the task or of an optimizer, a pair `(low, high)`, a list of
            choices or a SciPy distribution, by name. A wide positive pair has a log scale.
        initial_trials: hyperparameters to try first, in any form that `sweep` takes as `trials`.

    Returns:
        A sweep's result. `best.params` is the model, and `best.tx` the optimizer with its schedule.

    >>> result = gt.tune(gt.problems.quadratic(), steps=50, optimizers=[gt.sgd])
    >>> result.best.score < 1e-6
    True
    """
    start_time = time.monotonic()
    if (seconds is None) == (steps is None):
        raise TypeError("tune needs one budget: give either seconds or steps.")
    if seconds is not None:
        seconds = validate_scalar("seconds", seconds, "more than 0", lambda x: 0 < x < math.inf)
    steps = None if steps is None else validate_count("steps", steps)
    seeds = validate_seed_count(seeds)
    space, algorithms = _create_space(task, optimizers, settings)
    if initial_trials is not None:
        space.add_initial_trials(initial_trials)
    search = space.to_json() | {"seconds": seconds}
    config = StudyConfig(steps, prune=True, keep="best", search=search)
    backend = select_backend(trial_axis)
    options = SweepOptions(algorithms, config, backend, metric, maximize, (), callback, progress)
    storage = None if checkpoint is None else Checkpoint(checkpoint)
    with open_study(options, seeds, checkpoint=storage) as study:
        if study.state is not None and (stored_seeds := study.table.seed_count) != seeds:
            raise ValueError(
                f"The checkpoint's search was made with seeds={stored_seeds}, so it cannot go on "
                f"with seeds={seeds}. Resume it as it was and call result.extend(seeds=...), or "
                "name a new directory."
            )
        if seconds is not None:
            study.decisions.set_timeout(start_time, seconds)
        is_migrated = _select_schedule(study, space)
        names, skipped = start_compiling(study, space, seconds, steps)
        if is_migrated:  # any other search adds its trials again by replaying its rounds
            table = study.table
            study.add_trials(
                _restore_choices(table.trials, space), table.step_counts, table.eval_intervals
            )
        if not (is_migrated and study.is_finished()):
            warnings = run_search(study, space, names, steps)
            _describe_search(study, space, names, skipped, warnings)
        state = study.finish_study()
    return create_result(state, options)


def _create_space(
    task: Any, optimizers: Any, settings: Mapping[str, Any] | None
) -> tuple[SearchSpace, dict[str, Definition]]:
    if isinstance(task, Task):
        arguments = _list_arguments(task, gradient.parse_functions(task))
        space = SearchSpace.from_optimizers(optimizers, settings, arguments)
        return space, {
            name: GradientAlgorithm.from_task(task, optimizer, freezes_unused_leaves=True)
            for name, optimizer in space.optimizers.items()
        }
    algorithms: dict[str, Any] = normalize_algorithms(task, None)
    if optimizers is not None or not settings:
        raise TypeError(
            "An Algorithm takes no optimizers, and needs settings: the ranges of its "
            'hyperparameters, such as settings={"learning_rate": (1e-5, 0.1)}.'
        )
    space = SearchSpace(list(algorithms), settings)
    space.add_settings(
        {k: _list_arguments(x, custom.parse_functions(x)) for k, x in algorithms.items()}
    )
    space.length_dependent_names = [k for k, x in algorithms.items() if takes_step_count(x)]
    return space, algorithms


def _list_arguments(task: Task | Algorithm, functions: Mapping[str, UserFunction]) -> set[str]:
    """Return the names by which a task can be given a hyperparameter."""
    names = {name for function in functions.values() for name in function.names}
    return names | {"batch_size"} if isinstance(task.data, Minibatches) else names


def _select_schedule(study: Study, space: SearchSpace) -> bool:
    """Return whether release 0.2.0 began this search, which keeps its cosine but not its rounds."""
    entries = study.decisions.entries
    is_earlier = bool(entries) and not isinstance(entries[0], dict)
    if is_earlier:
        study.decisions.clear_entries()
    if is_cosine := study.decisions.broadcast_decision({"cosine": is_earlier})["cosine"]:
        space.use_cosine_schedule()
    return bool(is_cosine)


def _restore_choices(trials: Trials, space: SearchSpace) -> Trials:
    """Replace the stored names of objects in `settings` by those objects."""
    columns = dict(trials.columns)
    for name, dimension in space.settings.items():
        if isinstance(dimension, Choices) and name in columns:
            by_name = {repr(to_json_value(x)): x for x in dimension.choices}
            values = [by_name.get(repr(to_json_value(x)), x) for x in columns[name].tolist()]
            columns[name] = make_column(name, values)
    return Trials(trials.algorithms, columns)


def _describe_search(
    study: Study, space: SearchSpace, names: list[str], skipped: dict[str, str], warnings: list[str]
) -> None:
    tuned = set(study.table.trials.algorithms[np.isfinite(study.table.get_scores())])
    skipped = skipped | {x: "it reached no score in the time" for x in names if x not in tuned}
    metadata = study.state.metadata
    metadata.sampler_warnings, metadata.skipped_optimizers = warnings, skipped
    metadata.code_templates = {name: x.format_template() for name, x in space.optimizers.items()}
    metadata.hyperparam_codes = {
        name: list(map(format_code, x.choices))
        for name, x in space.settings.items()
        if isinstance(x, Choices)
    }
