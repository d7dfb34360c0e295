"""The user's call, validated. A result keeps it, so that its study can be extended."""

import dataclasses
from collections.abc import Callable, Collection, Hashable

import numpy as np

from gradtransforms.core.validation import validate_bool, validate_int
from gradtransforms.execution.backends import Backend, select_backend
from gradtransforms.execution.grouping import TraceSnapshot
from gradtransforms.execution.trajectory import get_active_debug_flags
from gradtransforms.study.config import StudyConfig
from gradtransforms.training.definitions import Algorithm, Definition

MAX_SEEDS = 10_000

type Callback = Callable[[int, int, int, dict[str, float]], object]


@dataclasses.dataclass(frozen=True)
class SweepOptions:
    algorithms: dict[str, Definition]
    config: StudyConfig
    backend: Backend = dataclasses.field(default_factory=select_backend)
    metric: str | None = None
    maximize: bool | None = None
    static: Collection[str] = ()
    callback: Callback | None = None
    progress: bool | None = None
    first_traces: dict[tuple[str, Hashable], TraceSnapshot] = dataclasses.field(
        default_factory=dict
    )
    """By algorithm and group. Later calls verify that the functions still compute the same."""

    def __post_init__(self) -> None:
        for definition in self.algorithms.values():
            _validate_definition(definition, self.config)
        if self.config.metric or self.config.maximize:
            raise ValueError("Give metric and maximize to SweepOptions, and not to StudyConfig.")
        if not (self.callback is None or callable(self.callback)):
            raise TypeError("callback must be a function of (trial, seed, step, metrics).")
        if callable(self.progress):
            raise TypeError("progress is True, False or None. Pass a function as `callback`.")
        if self.progress is not None:
            validate_bool("progress", self.progress)
        if flags := get_active_debug_flags():
            raise RuntimeError(
                f"A sweep cannot run under {flags[0]}: it compiles many runs together, and expects "
                "some to diverge. Debug one run with gt.record_path(task, optimizer, steps), which "
                "obeys that flag, or call an Algorithm's step in a loop."
            )


def _validate_definition(definition: Definition, config: StudyConfig) -> None:
    if (aggregate := definition.aggregate) is not None:
        if not callable(aggregate):
            raise TypeError(f"aggregate must be a function of outputs, but is {aggregate!r:.80}.")
        if definition.evaluate is None and definition.validation is None:
            raise TypeError("aggregate combines evaluations, so it needs evaluate or validation.")
    if isinstance(definition, Algorithm) and config.keep == "average":
        raise ValueError(
            'keep="average" needs to know the weights, but an Algorithm\'s state is opaque. Keep '
            "the average in train_state, and evaluate that."
        )


def validate_count(name: str, value: object) -> int:
    if np.ndim(value):  # type: ignore[arg-type]
        hints = {
            "seeds": " For example, seeds=3 runs the seeds 0, 1 and 2.",
            "steps": " All trials have one length. To compare lengths, make one call for each.",
        }
        raise TypeError(f"{name} is one count, but is {value!r:.80}.{hints.get(name, '')}")
    return validate_int(name, value)


def validate_seed_count(seeds: object) -> int:
    if (seed_count := validate_count("seeds", seeds)) > MAX_SEEDS:
        raise ValueError(f"seeds is the number of seeds, at most {MAX_SEEDS:,}, but is {seeds:,}.")
    return seed_count
