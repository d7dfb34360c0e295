"""An optimizer factory under the schedule that `tune` gives it."""

from collections.abc import Callable, Collection
from inspect import Parameter, Signature, signature
from typing import Any

import jax
import numpy as np

from gradtransforms.core.pytree_dataclass import static
from gradtransforms.core.validation import Scalar
from gradtransforms.optimizers.muon import muon
from gradtransforms.optimizers.schedules import (
    WarmupCosine,
    WarmupSchedule,
    warmup_cosine,
    warmup_stable_decay,
)
from gradtransforms.search.optimizer_code import SCHEDULE_DEFAULTS, format_call
from gradtransforms.training import counters
from gradtransforms.training.arguments import UserFunction
from gradtransforms.training.tree_spec import TreeSpec

RATE, DECAY = "learning_rate", "weight_decay"
_COSINE_PARTS = 20
_MUON_ALIASES = {"b1": ("beta", "adam_b1"), "b2": ("adam_b2",)}
_PROBE_STEPS = 2**7 * 3**2 * 5 * 7
"""A multiple of the usual numbers of accumulated gradients."""


class _ObservedSchedule(WarmupCosine):
    observe: Callable[[jax.Array], None] = static()

    def __call__(self, count: Scalar) -> jax.Array:  # type: ignore[override]
        jax.debug.callback(self.observe, count)
        return jax.numpy.asarray(self.peak)


class ScheduledOptimizer:
    """A function of `steps`, the `built_in` columns, and the `settings` that it names."""

    def __init__(
        self, name: str, function: Any, settings: Collection[str], task_arguments: Collection[str]
    ) -> None:
        self.optimizer_function, self._name = function, name
        self.steps_per_update: float = 1
        self.fixed_length: int | None = None
        """The length for which `steps_per_update` holds, if it does not for all."""
        self.is_cosine = self.reads_later_rates = False
        arguments = UserFunction("optimizer", function, [RATE])
        if missing := [x for x in arguments.required if x not in [DECAY, *settings]]:
            raise TypeError(
                f"{name} needs `{missing[0]}`, but tune gives it only a schedule as its learning "
                "rate, a weight decay and `settings`. Bind the rest with functools.partial."
            )
        self._columns = {x: x for x in arguments.names if x in [DECAY, *settings]}
        """For each keyword argument of the function, the column that it gets."""
        self.built_in = {RATE: (RATE, 1e-2)}
        """By name, the column and the default of each hyperparameter that is always searched."""
        if DECAY in self._columns:
            if DECAY in task_arguments and DECAY not in settings:
                self._columns[DECAY] = f"tuned_{DECAY}"
            self.built_in[DECAY] = self._columns[DECAY], 0.0
        parameters = signature(function).parameters
        aliases = _MUON_ALIASES if getattr(function, "func", function) is muon else {}
        for key in "b1", "b2":
            column = f"tuned_{key}" if key in task_arguments else key
            for keyword in aliases.get(key, [key]):
                is_free = keyword in arguments.names and keyword not in self._columns
                default = parameters[keyword].default if is_free else None
                if type(default) is float and 0 < default < 1:
                    self._columns[keyword] = column
                    self.built_in.setdefault(key, (column, default))
        for key, default in SCHEDULE_DEFAULTS.items():
            is_taken = key in [*task_arguments, *arguments.names]
            self.built_in[key] = f"tuned_{key}" if is_taken else key, default
        columns = [*(column for column, _ in self.built_in.values()), *self._columns.values()]
        self.hyperparam_names = list(dict.fromkeys(columns))
        required = {RATE, "steps", *arguments.required} - {DECAY}
        defaults = dict.fromkeys(columns) | dict.fromkeys(sorted(required), Parameter.empty)
        self.__signature__ = Signature(
            [Parameter(name, Parameter.KEYWORD_ONLY, default=x) for name, x in defaults.items()]
        )

    def __call__(self, *, steps: Scalar, **hyperparams: Any) -> Any:
        updates = steps if self.steps_per_update == 1 else steps / self.steps_per_update
        warmup, decay = (hyperparams.get(*self.built_in[x]) for x in SCHEDULE_DEFAULTS)

        def make_schedule(peak: Scalar) -> WarmupSchedule:
            if self.is_cosine:
                return warmup_cosine(peak, updates / _COSINE_PARTS, updates)
            return warmup_stable_decay(peak, updates * warmup, updates, updates * decay)

        return self._build_optimizer(make_schedule, hyperparams)

    def _build_optimizer(
        self, make_schedule: Callable[[Scalar], WarmupSchedule], hyperparams: dict[str, Any]
    ) -> Any:
        values = {self._columns.get(DECAY, DECAY): 0.0} | hyperparams
        keywords = {
            name: make_schedule(values[column]) if name.endswith(RATE) else values[column]
            for name, column in self._columns.items()
            if column in values
        }
        try:
            return self.optimizer_function(make_schedule(values[RATE]), **keywords)
        except TypeError as error:
            if not any(x in str(error) for x in ("Warmup", "_ObservedSchedule")):
                raise
            raise TypeError(
                f"tune gives {self._name} a schedule as its learning rate, not a number. It can be "
                "multiplied, divided, or given to optax.scale_by_learning_rate. For anything else, "
                "write lambda count: f(rate(count))."
            ) from error

    def measure_update_period(
        self, spec: TreeSpec, hyperparams: dict[str, Any], run_length: int | None
    ) -> tuple[float, int | None]:
        """Return the steps for each count of the schedule, which `MultiSteps` makes more than 1.

        If that varies during a run, also return `run_length`, the only length for which it holds.
        """
        counts: list[int] = []
        observed = _ObservedSchedule(1e-3, 0.0, 1.0, 0.0, lambda x: counts.append(int(np.max(x))))
        optimizer = self._build_optimizer(
            lambda _: warmup_cosine(1e-3, 0, 1, end=1e-3), hyperparams
        )
        make_params = counters.make_small_params(optimizer, spec)

        @counters.compile_unoptimized
        def take_last_step(step_count: jax.Array) -> Any:
            params = make_params()
            opt_state = counters.advance_counters(optimizer, params, step_count - 1)
            return counters.compute_update(
                self._build_optimizer(lambda _: observed, hyperparams), params, opt_state
            )

        def count_updates(step_count: int) -> int:
            counts.clear()
            take_last_step(step_count)
            jax.effects_barrier()
            self.reads_later_rates |= max(counts, default=0) > step_count
            return min(max(counts, default=step_count) + 1, step_count)

        # The tolerance is for optimizers that count from 1.
        period = round(_PROBE_STEPS / count_updates(_PROBE_STEPS))
        lengths = _PROBE_STEPS, _PROBE_STEPS // 2, run_length or 1000
        if all(abs(count_updates(x) - x / period) <= 2 for x in lengths):
            return period, None
        if run_length is None:
            raise ValueError(
                f"The steps between the updates of {self._name} vary, so its schedule cannot be "
                "fitted to runs of every length. Give tune steps instead of seconds."
            )
        return run_length / count_updates(run_length), run_length

    def format_template(self) -> str:
        """Return the line that builds the optimizer, with `<name>` where a trial's value goes."""
        updates = str(self.fixed_length or "<steps>")
        updates += f" / {self.steps_per_update}" * (self.steps_per_update != 1)
        warmup, decay = (f"{updates} * <{self.built_in[x][0]}>" for x in SCHEDULE_DEFAULTS)

        def format_argument(name: str, column: str) -> str:
            if not name.endswith(RATE):
                return f"<{column}>"
            if self.is_cosine:
                return f"gt.warmup_cosine(<{column}>, {updates} / {_COSINE_PARTS}, {updates})"
            return f"gt.warmup_stable_decay(<{column}>, {warmup}, {updates}, {decay})"

        keywords = [f"{k}={format_argument(k, x)}" for k, x in self._columns.items()]
        return format_call(self.optimizer_function, [format_argument(RATE, RATE), *keywords])
