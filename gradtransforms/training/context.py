"""An algorithm with its data opened, which all of its runs share."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

from gradtransforms.data.arrays import ColumnNames, as_training_columns
from gradtransforms.data.minibatches import Minibatches
from gradtransforms.data.sources import ArraySource, DataSource, FunctionSource
from gradtransforms.data.streams import IterableSource, assert_replayable
from gradtransforms.data.validation import ArrayValidationSet, IterableValidationSet, ValidationSet
from gradtransforms.training.arguments import UserFunction
from gradtransforms.training.definitions import Definition


@dataclasses.dataclass(frozen=True)
class AlgorithmContext:
    definition: Definition
    source: DataSource
    validation: ValidationSet | None = None
    tracks_average: bool = False
    """Whether a moving average of the weights is needed, if the algorithm can keep one."""
    measures_training_loss: bool = False
    sample_step_count: int | None = None
    """The steps from which training batches are sampled, if runs differ in length."""
    select_metric: Callable[[list[str]], str] | None = None
    """Chooses the metric that is also computed with label noise, if any is."""
    frozen_leaf_cache: dict[Hashable, list[str]] = dataclasses.field(default_factory=dict)


def parse_data_function(data: Any, suppliable: Collection[str]) -> list[UserFunction]:
    """Return `data` in a list if it is a function `(key, step) -> batch`."""
    is_function = callable(data) and not _yields_batches("data", data)
    return [UserFunction("data", data, ["key", "step"], suppliable)] if is_function else []


def open_training_source(
    data: Any,
    seed_count: int,
    step_count: int,
    cleanup: contextlib.ExitStack,
    must_replay: bool = False,
) -> DataSource:
    if data is None:
        return DataSource()
    if isinstance(data, Minibatches):
        return ArraySource(data, seed_count)
    if _yields_batches("data", data):
        if must_replay:
            assert_replayable(data)
        return IterableSource(data, step_count, cleanup)
    if functions := parse_data_function(data, ["seed", "steps"]):  # a task passes no `steps`
        return FunctionSource(*functions)
    raise TypeError(
        "data must be minibatches(arrays, batch_size), a function (key, step) -> batch, a list or "
        f"other iterable of batches, or None, but is a {type(data).__name__}."
    )


def open_validation_set(
    data: Any, training_columns: ColumnNames, cleanup: contextlib.ExitStack
) -> ValidationSet | None:
    if data is None:
        return None
    column_names = as_training_columns(training_columns)
    if isinstance(data, Minibatches):
        return ArrayValidationSet(data.align_columns(column_names), cleanup)
    if _yields_batches("validation", data):
        return IterableValidationSet(data, column_names, cleanup)
    raise TypeError(
        "validation must be minibatches(arrays, batch_size), or a list or other iterable of "
        f"batches, but is a {type(data).__name__}."
    )


def _yields_batches(name: str, data: Any) -> bool:
    if inspect.isgeneratorfunction(data):
        raise TypeError(f"{name} is a generator function. Call it, and pass the generator.")
    is_array = any(hasattr(data, name) for name in ("__array__", "dtype", "columns"))
    is_whole_set = isinstance(data, tuple | Mapping | str) or is_array
    return isinstance(data, Iterable) and not is_whole_set
