"""What a sweep returns: a view of its study's state."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradtransforms.api.run import Run
from gradtransforms.reports import comparison, curves, diagnostics, plots, scores, tables
from gradtransforms.search.grid import GridSampler, run_all_trials, run_unpruned_trials
from gradtransforms.search.halving import run_successive_halving
from gradtransforms.search.optimizer_code import build_from_code, format_trial_code
from gradtransforms.storage import checkpoints, optional_imports, tree_serialization
from gradtransforms.study.config import StudyConfig
from gradtransforms.study.options import SweepOptions, validate_seed_count
from gradtransforms.study.run_table import Status
from gradtransforms.study.sampler import Sampler
from gradtransforms.study.state import StudyState
from gradtransforms.study.study import Study, open_study, run_study
from gradtransforms.study.trials import SingleTrial, Trials
from gradtransforms.training import custom, gradient
from gradtransforms.training.binding import takes_step_count, unflatten_run
from gradtransforms.training.definitions import Algorithm, GradientAlgorithm
from gradtransforms.training.frozen_leaves import freeze_leaves
from gradtransforms.training.hyperparams import select_names


class Result:
    """A sweep's measurements, as NumPy arrays with trials in the order given. Print it for a table.

    Attributes:
        loss: `[trial, seed, step]`, the loss before that step. NaN after a run has stopped.
        training: by name, `[trial, seed, step]`, the loss's further outputs, or a step's metrics.
        metrics: by name, `[trial, seed, evaluation]`, after each of `eval_steps` steps.
        status: `[trial, seed]`, "finished", "stopped early", "pruned" or "diverged".
        diverged: `[trial, seed]`, whether a run went non-finite or ended blown up.
        pruned: `[trial]`, whether pruning stopped a trial.
        seed_scores: `[trial, seed]`, the value of `metric` for the weights that `keep` chose.
        score: `[trial]`, the mean of `seed_scores`. A run that was pruned, or diverged with
            no evaluation to keep, scores the worst infinity.
        steps: `[trial]`, the length of each trial's runs, had none been stopped.
        seconds: `[trial]`, the time that one run trained for, without compiling or evaluating.
        trials: the settings, as a dict of columns.
        optimizers: `[trial]`, each trial's optimizer by name.
    """

    def __init__(self, state: StudyState, options: SweepOptions | None = None) -> None:
        self._state, self._options = state, options
        table, config, runs = state.table, state.table.config, state.table.runs
        self.metric, self.maximize, self.keep = config.metric, config.maximize, config.keep
        self.loss, self.steps = table.group_by_trial(runs.loss), table.step_counts
        self.training = {
            k: table.group_by_trial(runs.step_metrics)[:, :, i]
            for i, k in enumerate(config.step_metrics)
        }
        self.eval_steps, measured = table.align_evaluations()
        self.metrics = {name: measured[:, :, i] for i, name in enumerate(config.metrics)}
        names = np.array([status.label for status in Status])
        self.status = names[table.group_by_trial(runs.status)]
        self.diverged, self.pruned = self.status == "diverged", (self.status == "pruned").any(1)
        self.seed_scores = table.get_reported_scores()
        self.score = self.seed_scores.mean(1, dtype=float)
        self.seconds = table.group_by_trial(runs.min_step_seconds * runs.step).mean(1)
        self.trials, self.optimizers = table.trials.get_display_columns(), table.trials.algorithms
        # Built now, since the optimizer's function may read a variable that changes later.
        trials = (state.retained_states.runs // table.seed_count).tolist()
        self._retained_optimizers = {trial: self._build_optimizer(trial) for trial in trials}

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (tree_serialization.serialize_specs(self._state),)  # a task seldom pickles

    @property
    def ranking(self) -> np.ndarray:
        """Trial numbers from best to worst: finished, then pruned, then diverged."""
        table = self._state.table
        progress = table.group_by_trial(table.runs.step).max(1) / table.step_counts * self.pruned
        return np.lexsort((-progress, self.diverged.any(1), table.get_scores()))

    @property
    def leaders(self) -> dict[str, int]:
        """The number of each optimizer's best-ranked trial."""
        ranking = self.ranking
        ranked = self.optimizers[ranking]
        return {k: int(ranking[(ranked == k).argmax()]) for k in dict.fromkeys(self.optimizers)}

    @functools.cached_property
    def best(self) -> Run:
        """The `run` of the winning trial's first seed, with `.score` as the mean over seeds."""
        trial = int(self.ranking[0])
        if not np.isfinite(self.score[trial]):
            raise RuntimeError(self.cautions[0])
        return dataclasses.replace(self.run(trial), score=float(self.score[trial]))

    @property
    def cautions(self) -> list[str]:
        """Reasons to doubt the ranking. `sweep` also gives them as warnings."""
        return diagnostics.collect_warnings(self._state)

    def run(self, trial: int, seed: int = 0) -> Run:
        """Any run's model and optimizer state. One that was not kept is trained again.

        It has `.trial`, `.seed`, `.optimizer`, `.hyperparams`, `.score`, `.params`, `.state`,
        `.step`, and for training further, `.tx`, `.opt_state`, `.trained_params` and
        `.trained_state`. An `Algorithm`'s run has `.train_state` in place of those trees.
        """
        table, retained = self._state.table, self._state.retained_states
        for name, index, size in (
            ("trial", trial, len(table.trials)),
            ("seed", seed, table.seed_count),
        ):
            if not isinstance(index, int | np.integer) or not 0 <= index < size:
                raise IndexError(f"{name} must be a number from 0 to {size - 1}, but is {index!r}.")
        trial, run = int(trial), int(trial * table.seed_count + seed)
        if run in retained:
            states, score = retained.get_states([run]), float(self.seed_scores[trial, seed])
            tx = self._retained_optimizers[trial]
        else:
            with self._reopen_study("This run's model was not kept", [trial]) as study:
                states, score = study.retrain_run(run)
            tx = self._build_optimizer(trial)
        name, hyperparams = table.trials.algorithms[trial], table.trials.get_hyperparams(trial)
        specs, step = states.specs, int(states.steps[0])
        if self._options and isinstance(algorithm := self._options.algorithms[name], Algorithm):
            values = hyperparams | {"steps": int(table.step_counts[trial])}
            with self._options.backend.placements[0].activate_context():
                specs = custom.rebuild_specs(algorithm, specs, values, int(seed))
        arrays = jax.tree.map(lambda x: _put_on_device(x[0]), states.arrays)
        trees = unflatten_run(arrays, specs, self.keep == "average")
        trees |= {"tx": tx, "_build_optimizer": functools.partial(self._rebuild_optimizer, trial)}
        return Run(trial, name, SingleTrial(hyperparams), score, int(seed), step, **trees)

    def _rebuild_optimizer(self, trial: int, step_count: int) -> Any:
        state, name = self._state, self._state.table.trials.algorithms[trial]
        if state.metadata.code_templates:
            line = format_trial_code(state, trial, step_count)  # raises if no other length fits
            if self._options is None:
                return build_from_code(line, state.metadata.get_frozen_leaves(trial))
        algorithm = self._get_options("A sweep does not store its optimizers").algorithms[name]
        if isinstance(algorithm, Algorithm) or not takes_step_count(algorithm):
            raise TypeError(
                f"{name} is not an optimizer that is built from `steps`, so it has no schedule to "
                "rebuild. Use the run's `hyperparams`."
            )
        return self._build_optimizer(trial, step_count)

    def _build_optimizer(self, trial: int, step_count: int | None = None) -> Any:
        table, metadata = self._state.table, self._state.metadata
        name, step_count = (
            table.trials.algorithms[trial],
            step_count or int(table.step_counts[trial]),
        )
        algorithm = self._options and self._options.algorithms[name]
        if not isinstance(algorithm, GradientAlgorithm):
            return None
        values = select_names(
            table.trials.get_hyperparams(trial), metadata.optimizer_hyperparams[name]
        )
        tx = gradient.parse_optimizer(algorithm)(hyperparams=values, steps=step_count)
        return freeze_leaves(tx, metadata.get_frozen_leaves(trial))

    def _get_options(self, reason: str) -> SweepOptions:
        if self._options is None:
            raise RuntimeError(
                f"{reason}, and a loaded result has no task to train. Call sweep again with "
                "checkpoint= set to its directory."
            )
        return self._options

    @contextlib.contextmanager
    def _reopen_study(self, reason: str, trials: Any) -> Iterator[Study]:
        options = self._get_options(reason)
        with open_study(options, self._state.table.seed_count, self._state) as study:
            study.prepare_retraining(np.asarray(trials))
            yield study

    def extend(self, trials: Any = None, *, seeds: int | None = None) -> "Result":
        """A new result with more trials, after the old ones, or with `seeds` seeds in all.

        Only what is new is trained, and the result equals one sweep of it all. `trials` takes the
        forms that it does in `sweep`, and a dict of tables need not name every optimizer.
        """
        options, table = self._get_options("Extending needs training"), self._state.table
        seed_count = table.seed_count if seeds is None else validate_seed_count(seeds)
        if seed_count < table.seed_count:
            raise ValueError(
                f"seeds is the new total, so it cannot be less than {table.seed_count}."
            )
        combined = table.trials
        if trials is not None:
            added = Trials.from_user_input(options.algorithms, trials, seed_count)
            known = set(table.trials.list_keys(stored=False))
            is_new = np.array([key not in known for key in added.list_keys(stored=False)])
            combined = Trials.concatenate([table.trials, added[is_new]])
        step_counts, intervals = (
            np.append(x, np.full(len(combined) - len(x), x[self.ranking[0]]))
            for x in (table.step_counts, table.eval_intervals)
        )
        sampler = GridSampler(combined, step_counts, intervals, select_schedule(options.config))
        return create_result(run_study(options, sampler, seed_count, self._state), options)

    def compare(self) -> comparison.Comparison:
        """Each optimizer's best trial against the winner, seed by seed, with a 95% interval.

        Print it for a table. It has the arrays `.optimizers`, `.trials`, `.difference`, `.low`,
        `.high` and `.tied`.
        """
        return comparison.compare_best_trials(self, self._state.table.config)

    def to_dataframe(self) -> Any:
        """A pandas table with one row for each trial and seed."""
        columns = tables.build_run_columns(self, self._state.table)
        return optional_imports.import_extra("pandas", "plot").DataFrame(columns).infer_objects()

    def plot(self, axes: Any = None) -> Any:
        """Draw `plot_scores` and `plot_curves` on a pair of matplotlib axes, and return them."""
        axes = plots.create_axes(2) if axes is None else axes
        self.plot_scores(ax=axes[0])
        self.plot_curves(ax=axes[1])
        return axes

    def plot_scores(
        self, setting: str | None = None, ax: Any = None, *, by: str | None = None
    ) -> Any:
        """Draw score against a setting, the learning rate by default, with the range over seeds.

        There is a line for each optimizer, and for each value of the setting `by`.
        """
        return scores.draw_lines(self, setting, by, ax or plots.create_axes())

    def plot_curves(self, metric: str | None = None, ax: Any = None, *, x: str = "steps") -> Any:
        """Draw a metric against "steps" or "seconds", with a band over seeds for the leaders.

        By default it is the ranking metric if that was evaluated along the way, and otherwise the
        training loss. The loss's further outputs are named like "training accuracy", with
        " (output)" added if that name is taken.
        """
        return curves.draw_curves(self, self._state.table, metric, x, ax or plots.create_axes())

    def plot_heatmap(
        self,
        x: str | None = None,
        y: str | None = None,
        optimizer: str | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the best score at each pair of two settings, by default for the best optimizer."""
        return scores.draw_heatmap(self, x, y, optimizer, ax or plots.create_axes())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Store the result in a new or empty folder, for `load` or as a `checkpoint`."""
        state, fingerprints = self._state, dict[str, Any]()
        algorithms = self._options.algorithms.values() if self._options else []
        if algorithms and not any(isinstance(x.data, Iterator) for x in algorithms):
            # Without this evidence, a `checkpoint` is still checked against its first losses.
            trials = np.arange(len(self.score))
            with contextlib.suppress(ValueError), self._reopen_study("", trials) as study:
                study.verify_fingerprints(fingerprints, study.planner.groups)
                state = study.state
        checkpoints.save_new_study(folder, state, fingerprints)

    def __repr__(self) -> str:
        return tables.build_ranking_table(self, self._state).render_text()

    def _repr_html_(self) -> str:
        return tables.build_ranking_table(self, self._state).render_html()


def _put_on_device(x: Any) -> Any:
    """Return a JAX array, unless that would lose the precision that `x` was stored in."""
    is_unchanged = isinstance(x, jax.Array) or x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
    return x if is_unchanged else jax.device_put(x)


def select_schedule(config: StudyConfig) -> Sampler:
    """Return the sampler that trains what a table of this study still lacks."""
    if config.is_adaptive:
        return run_unpruned_trials
    return run_successive_halving if config.prune else run_all_trials


def create_result(state: StudyState, options: SweepOptions) -> Result:
    result = Result(state, options)
    for caution in result.cautions:
        warnings.warn(caution, stacklevel=3)
    return result


def load(folder: str | os.PathLike[str], like: Any = None) -> Result:
    """Open a saved result, or the checkpoint of a finished sweep.

    Dicts, lists and tuples in `best.params` come back as they were, and other containers as dicts.
    To get those back too, give as `like` a tree with the structure of the parameters, or of the
    pair `(params, state)` if the task has state, or of an `Algorithm`'s state. Settings that
    were objects come back as names.

    >>> task = gt.Task(lambda key: 2.0, lambda theta, batch: theta**2 / 2)
    >>> gt.sweep(task, gt.sgd, {"learning_rate": [0.5]}, steps=3).save("parabola")
    >>> float(gt.load("parabola").best.params)
    0.25
    """
    state = checkpoints.read_finished_state(folder)
    return Result(state if like is None else tree_serialization.apply_template(state, like))
