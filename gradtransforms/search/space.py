"""The search space of `tune`: each optimizer's hyperparameters, with their ranges and priors."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gradtransforms.optimizers.adam import adamw
from gradtransforms.optimizers.muon import muon
from gradtransforms.optimizers.soap import soap
from gradtransforms.search.dimensions import Choices, Dimension, Range, parse_dimension
from gradtransforms.search.optimizer_code import SCHEDULE_DEFAULTS
from gradtransforms.search.scheduled import DECAY, RATE, ScheduledOptimizer
from gradtransforms.study.formatting import get_stable_name, to_json_value
from gradtransforms.study.trials import Trials

RATE_RANGE = Range(1e-10, 1e3, radius=0.035)
_DEFAULT_OPTIMIZERS = adamw, muon, soap
"""Their learning rates have similar scales, so one scan serves all three."""
_PRIORS = {
    adamw: {"b1": 0.9, "b2": 0.99},
    muon: {"b1": 0.9, "b2": 0.95},
    soap: {"b1": 0.93, "b2": 0.95},
}
_MAX_SHRINKAGE = 0.5
"""Of the weights, in one step."""
_PRIOR_STEPS = 400
"""The length of a run for which those momenta are right."""
_BUILT_IN: dict[str, Dimension] = {
    RATE: RATE_RANGE,
    DECAY: Range(0.03, 30.0, radius=0.4),  # the rate x the decay x the steps. The lowest is none
    "b1": Range(0.5, 0.99, radius=0.25),
    "b2": Range(0.8, 0.9999, radius=0.2),
    "warmup_fraction": Range(0.01, 0.3, radius=0.3),
    "decay_fraction": Range(0.1, 1.0, radius=0.3),
}


class Candidate(NamedTuple):
    optimizer: str
    step_count: int
    values: tuple[tuple[str, float], ...]
    """By the name of each of the optimizer's dimensions."""

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        return cls(stored[0], stored[1], tuple(map(tuple, stored[2])))

    def get_value(self, name: str) -> float:
        return dict(self.values)[name]

    def replace_values(self, values: Mapping[str, float]) -> Self:
        """Names that the candidate lacks are ignored."""
        return self._replace(values=tuple((k, values.get(k, x)) for k, x in self.values))


@dataclasses.dataclass(frozen=True)
class Axis:
    dimension: Dimension
    column: str
    """The name in the table, which differs from a built-in one that the task takes too."""
    prior: float
    is_built_in: bool
    is_static: bool = False
    """Each value then costs a compilation, so a round tries only a few."""


class SearchSpace:
    """The names are those of optimizers, or of `Algorithm`s, which have no built-in axes."""

    def __init__(self, names: Sequence[str], settings: Mapping[str, Any] | None) -> None:
        self.settings = {name: parse_dimension(name, x) for name, x in (settings or {}).items()}
        self.axes: dict[str, dict[str, Axis]] = {name: {} for name in names}
        self.optimizers: dict[str, ScheduledOptimizer] = {}
        self.is_default = False
        self.initial_trials: list[tuple[str, dict[str, Any]]] = []
        self.length_dependent_names: Collection[str] = ()
        """The algorithms that name `steps`, so that no two lengths have a step in common."""

    @classmethod
    def from_optimizers(
        cls, optimizers: Any, settings: Mapping[str, Any] | None, task_arguments: Collection[str]
    ) -> Self:
        functions = _name_optimizers(_DEFAULT_OPTIMIZERS if optimizers is None else optimizers)
        space = cls(list(functions), settings)
        space.is_default = optimizers is None
        # The user did not choose the default optimizers, so they get none of the task's arguments.
        offered = [x for x in space.settings if not (space.is_default and x in task_arguments)]
        for name, function in functions.items():
            optimizer = ScheduledOptimizer(name, function, offered, task_arguments)
            priors = next((x for known, x in _PRIORS.items() if known is function), {})
            for key, (column, default) in optimizer.built_in.items():
                space.axes[name][key] = Axis(_BUILT_IN[key], column, priors.get(key, default), True)
            space.optimizers[name] = optimizer
        space.add_settings(
            {k: {*task_arguments, *x.hyperparam_names} for k, x in space.optimizers.items()}
        )
        return space

    def add_settings(self, arguments: Mapping[str, Collection[str]]) -> None:
        """Give each of the user's dimensions to the optimizers whose `arguments` include it."""
        for key, dimension in self.settings.items():
            if not (names := [name for name in self.axes if key in arguments[name]]):
                task = " or of the task's functions" * bool(self.optimizers)
                raise TypeError(
                    f"Unknown hyperparameter `{key}` in settings: it is no unbound argument of "
                    f"{', '.join(self.axes)}{task}."
                )
            for name in names:
                axes = self.axes[name]
                if key in axes and axes[key].column != key:  # the task's own, of the same name
                    axes[axes[key].column] = axes[key]
                axes[key] = Axis(dimension, key, dimension.select_value(0.5), False)

    def use_cosine_schedule(self) -> None:
        """Releases up to 0.2.0 had no other, and a study's trials share one."""
        for name, optimizer in self.optimizers.items():
            optimizer.is_cosine = True
            self.axes[name] = {
                k: x
                for k, x in self.axes[name].items()
                if not (x.is_built_in and k in SCHEDULE_DEFAULTS)
            }

    def mark_static(self, name: str, columns: Collection[str]) -> None:
        for key, axis in self.axes[name].items():
            self.axes[name][key] = dataclasses.replace(axis, is_static=axis.column in columns)

    def is_built_in(self, name: str, key: str) -> bool:
        return key in self.axes[name] and self.axes[name][key].is_built_in

    def shares_rates(self, name: str, other: str) -> bool:
        functions = (self.optimizers[x].optimizer_function for x in (name, other))
        return all(function in _DEFAULT_OPTIMIZERS for function in functions)

    def to_json(self) -> dict[str, Any]:
        settings = {name: x.to_json() for name, x in self.settings.items()}
        rows = [to_json_value([name, *row.items()]) for name, row in self.initial_trials]
        extra = {"initial_trials": rows} if rows else {}
        return {"optimizers": list(self.axes), "settings": settings} | extra

    def make_prior(self, name: str, step_count: int) -> Candidate:
        values = tuple((key, axis.prior) for key, axis in self.axes[name].items())
        optimizer = self.optimizers.get(name)
        if optimizer and optimizer.optimizer_function in _DEFAULT_OPTIMIZERS:
            return self.rescale_candidate(Candidate(name, _PRIOR_STEPS, values), step_count, ["b1"])
        return Candidate(name, step_count, values)

    def rescale_candidate(
        self, start: Candidate, step_count: int, keys: Collection[str] = (RATE, "b1")
    ) -> Candidate:
        """Return `start` for another length. A longer run needs a lower rate and more momentum."""
        position, ratio = np.full(len(start.values), np.nan), step_count / start.step_count
        for index, (key, value) in enumerate(start.values):
            if key in keys and self.is_built_in(start.optimizer, key):
                momentum = min(max(1 - (1 - value) * ratio**-0.5, 0.75), 0.98)
                value = value * ratio**-0.25 if key == RATE else momentum
                position[index] = _BUILT_IN[key].compute_position(value)
        return self.move_candidate(start, position)._replace(step_count=step_count)

    def make_continuation(self, start: Candidate, step_count: int) -> Candidate | None:
        """Return a run of this length that begins with the first half of `start`, if one does."""
        values, midpoint = dict(start.values), start.step_count // 2
        if step_count <= midpoint or start.optimizer in self.length_dependent_names:
            return None
        if start.optimizer not in self.optimizers:
            return start._replace(step_count=step_count)
        is_free = all(self.is_built_in(start.optimizer, x) for x in SCHEDULE_DEFAULTS)
        is_free &= not self.optimizers[start.optimizer].reads_later_rates
        if not is_free or max(values[x] for x in SCHEDULE_DEFAULTS) > 0.5:
            return None
        ratio = step_count / start.step_count
        changes = {
            "warmup_fraction": float(f"{values['warmup_fraction'] / ratio:.8g}"),
            "decay_fraction": min(0.5, math.floor(1e3 * (1 - midpoint / step_count)) / 1e3),
        }
        if self.is_built_in(start.optimizer, DECAY):
            changes[DECAY] = min(values[DECAY], _MAX_SHRINKAGE * start.step_count) * ratio
        return start.replace_values(changes)._replace(step_count=step_count)

    def list_extreme_values(self, name: str) -> list[tuple[str, Any]]:
        """Return each choice, or both ends of the range, of the optimizer's own settings."""
        pairs = []
        for key in [x for x in self.settings if x in self.optimizers[name].hyperparam_names]:
            dimension = self.settings[key]
            count = len(dimension.choices) if isinstance(dimension, Choices) else 0
            values = range(count) or map(dimension.select_value, (0, 1))
            pairs += [(key, dimension.to_hyperparam(x)) for x in values]
        return pairs

    def encode_candidate(self, candidate: Candidate) -> np.ndarray:
        """Return its position in the unit cube."""
        axes = self.axes[candidate.optimizer]
        return np.array([axes[k].dimension.compute_position(x) for k, x in candidate.values])

    def move_candidate(self, center: Candidate, position: np.ndarray) -> Candidate:
        """Return the candidate at `position` in the unit cube. NaN keeps a value of `center`."""
        values = {}
        for (key, axis), x in zip(self.axes[center.optimizer].items(), position.tolist()):
            if not np.isnan(x):
                is_off = key == DECAY and axis.is_built_in and x <= 0
                values[key] = 0.0 if is_off else axis.dimension.select_value(x)
        return center.replace_values(values)

    def get_hyperparams(self, candidate: Candidate) -> dict[str, Any]:
        axes = self.axes[candidate.optimizer]
        values = {axes[k].column: axes[k].dimension.to_hyperparam(x) for k, x in candidate.values}
        if self.is_built_in(candidate.optimizer, DECAY):
            column = axes[DECAY].column
            shrinkage = min(values[column] / candidate.step_count, _MAX_SHRINKAGE)
            # A short value is kept: it may be the user's, or a tie that rounds either way.
            decay = float(f"{shrinkage / (values[RATE] or 1):.10g}")
            values[column] = decay if decay == float(f"{decay:.6g}") else float(f"{decay:.3g}")
        return values

    def make_trials(self, candidates: Sequence[Candidate]) -> Trials:
        return Trials.concatenate(
            [Trials.from_user_input([x.optimizer], [self.get_hyperparams(x)]) for x in candidates]
        )

    def _make_candidate(
        self, name: str, step_count: int, hyperparams: Mapping[str, Any]
    ) -> Candidate:
        """Invert `get_hyperparams`. A hyperparameter that is not given takes its prior."""
        values = {}
        for key, axis in self.axes[name].items():
            if axis.column in hyperparams:
                provided = hyperparams[axis.column]
                # The built-in ranges only guide the search, and the optimizer checks its arguments.
                parse_value = float if axis.is_built_in else axis.dimension.from_hyperparam
                value = parse_value(provided)
                if value is None:
                    raise ValueError(
                        f"initial_trials has {axis.column}={provided!r}, outside its settings."
                    )
                values[key] = value
        candidate = self.make_prior(name, step_count).replace_values(values)
        if DECAY in values and self.is_built_in(name, DECAY):
            values[DECAY] *= self.get_hyperparams(candidate)[RATE] * step_count
        return candidate.replace_values(values)

    def list_initial_candidates(self, name: str, step_count: int) -> list[Candidate]:
        return [self._make_candidate(k, step_count, x) for k, x in self.initial_trials if k == name]

    def add_initial_trials(self, initial_trials: Any) -> None:
        """Give each row to the optimizers that take it."""
        trials = Trials.from_user_input(self.axes, initial_trials)
        rows = [(name, trials.get_hyperparams(i)) for i, name in enumerate(trials.algorithms)]
        columns = {name: {x.column for x in axes.values()} for name, axes in self.axes.items()}
        accepted = [(name, row) for name, row in rows if row.keys() <= columns[name]]
        for name, row in rows:
            if not any(row.keys() == other.keys() for _, other in accepted):
                raise TypeError(
                    f"initial_trials has `{min(row.keys() - columns[name])}`, but for {name} tune "
                    f"searches {sorted(columns[name])}. Add it to settings, or bind it with "
                    "functools.partial."
                )
        for name, row in accepted:
            self._make_candidate(name, 1, row)  # validates it before any training
        self.initial_trials = accepted


def _name_optimizers(optimizers: Any) -> dict[str, Any]:
    if not isinstance(optimizers, Mapping):
        functions = list(optimizers) if type(optimizers) in (list, tuple) else [optimizers]
        optimizers = {get_stable_name(x): x for x in functions}
        if len(optimizers) < len(functions):
            raise ValueError("Two optimizers have the same name. Give a dict from names to them.")
    if not optimizers or not all(map(callable, optimizers.values())):
        raise TypeError(
            "optimizers must be functions of a learning rate, such as gt.lion or optax.adabelief."
        )
    return dict(optimizers)
