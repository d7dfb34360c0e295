"""The one call that compares optimizers and settings."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from gradtransforms.api.result import Result, create_result, select_schedule
from gradtransforms.core.validation import validate_bool
from gradtransforms.execution.backends import select_backend
from gradtransforms.search.grid import GridSampler
from gradtransforms.storage.checkpoints import Checkpoint
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.formatting import get_stable_name
from gradtransforms.study.options import Callback, SweepOptions, validate_count, validate_seed_count
from gradtransforms.study.study import run_study
from gradtransforms.study.trials import Trials
from gradtransforms.training.definitions import Algorithm, Definition, GradientAlgorithm, Task

_EVALUATIONS = 20


def sweep(
    task: Task | Algorithm | Mapping[str, Algorithm],
    optimizer: Any = None,
    trials: Any = None,
    *,
    steps: int,
    seeds: int = 1,
    eval_every: int | None = None,
    keep: str | None = None,
    patience: int | None = None,
    prune: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    maximize: bool | None = None,
    callback: Callback | None = None,
    static: Collection[str] = (),
    trial_axis: str | None = None,
    progress: bool | None = None,
) -> Result:
    """Train `task` once for each trial and seed, on every core and device, and rank the trials.

    Args:
        task: a `Task`, or an `Algorithm`, or a dict of algorithms by name.
        optimizer: for a `Task`, builds any optax-style transformation from one trial's
            settings, and from `steps` if it names that. Or a dict of such functions by name. One
            that is built already will do if it has no settings to sweep.
        trials: a dict of equal-length columns such as `grid` returns, a list of dicts, or one dict
            of settings. With several optimizers or algorithms, one for all, or a dict of them by
            the same names.
        steps: updates in each run.
        seeds: runs of each trial. Within a seed, trials share initial parameters and batches.
        eval_every: steps between evaluations. There is always one at the end, and by default no
            other, or 20 if the best is kept.
        keep: which weights are scored and returned: the "last" (the default), those of the "best"
            evaluation, or the "average" of recent ones.
        patience: stop a run after this many evaluations with no gain. It implies `keep="best"`.
        prune: stop the trials that fall behind, from as early as 1/64 of the steps.
        checkpoint: a folder to save progress in. The same call resumes from it, also with more
            trials or seeds.
        metric: which entry of `evaluate`'s dict ranks trials, or without `evaluate` which of an
            algorithm's step metrics. By default the only one, or a task's "loss".
        maximize: whether higher is better. It is needed unless the metric is named like a loss or
            an error, or is a task's and has no name.
        callback: called at each evaluation, in this thread, with `(trial, seed, step, metrics)`.
        static: columns always to pass as Python numbers, at one compilation for each value.
        trial_axis: under `jax.set_mesh`, the mesh axis along which trials train side by side.
        progress: whether to show a bar. By default, on a terminal and in a notebook.

    >>> task = gt.Task(lambda key: 2.0, lambda theta, batch: theta**2 / 2)
    >>> result = gt.sweep(task, gt.sgd, gt.grid(learning_rate=[0.1, 1.0, 3.0]), steps=20)
    >>> result.best.hyperparams, result.diverged[:, 0].tolist()
    ({'learning_rate': 1.0}, [False, False, True])
    """
    steps, seeds = validate_count("steps", steps), validate_seed_count(seeds)
    if patience is not None:
        patience = validate_count("patience", patience)
        if keep not in (None, "best"):
            raise ValueError(f"patience keeps the best evaluation, so keep cannot be {keep!r}.")
    keep = keep or ("last" if patience is None else "best")
    if eval_every is not None:
        eval_every = validate_count("eval_every", eval_every)
    elif keep == "best":
        eval_every = max(1, steps // _EVALUATIONS)

    algorithms = normalize_algorithms(task, optimizer)
    table = Trials.from_user_input(algorithms, trials, seeds)
    if missing := [name for name in algorithms if name not in table.algorithms]:
        raise ValueError(f"There are trials for {list(trials)} but none for {missing}.")
    static = [static] if isinstance(static, str) else static
    if unknown := set(static) - set(table.columns):
        raise ValueError(f"static names {sorted(unknown)}, which trials lacks.")
    config = StudyConfig(steps, eval_every, validate_bool("prune", prune), keep, patience)
    backend = select_backend(trial_axis)
    options = SweepOptions(
        algorithms, config, backend, metric, maximize, static, callback, progress
    )
    sampler = GridSampler(table, steps, eval_every or steps, select_schedule(config))
    storage = None if checkpoint is None else Checkpoint(checkpoint)
    return create_result(run_study(options, sampler, seeds, checkpoint=storage), options)


def normalize_algorithms(task: Any, optimizer: Any) -> dict[str, Definition]:
    """Return one algorithm or several, by name."""
    named = task if isinstance(task, Mapping) else {"algorithm": task}
    if named and all(isinstance(k, str) and isinstance(x, Algorithm) for k, x in named.items()):
        if optimizer is not None:
            raise TypeError("An Algorithm takes no optimizer. Pass its trials by name: trials=...")
        return dict(named)
    if not isinstance(task, Task):
        raise TypeError(
            "task must be a Task, an Algorithm or a dict from names to Algorithms, but is "
            f"{task!r:.80}."
        )
    if not isinstance(optimizer, Mapping):
        optimizer = {get_stable_name(optimizer) if callable(optimizer) else "optimizer": optimizer}
    if not optimizer or not all(isinstance(name, str) for name in optimizer):
        raise TypeError(f"A dict of optimizers must map names to functions, but is {optimizer!r}.")
    return {name: GradientAlgorithm.from_task(task, x) for name, x in optimizer.items()}
