"""What a sweep trains, as the user declares it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import optax


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Any training step, such as PPO's or a GAN's. `sweep` takes it without an optimizer.

    Args:
        init: `init(key) -> train_state`, which is any tree.
        step: `step(train_state, batch) -> (train_state, metrics)`. `metrics` is a dict of scalars.
            The state must keep its structure, shapes and dtypes.
        data: as for a `Task`. Without it, `batch` is None.
        evaluate: `evaluate(train_state)` gives a scalar or a dict of them. With `validation` it is
            `evaluate(train_state, batch)`. Without it, a score is a step metric's mean over the
            last tenth of the steps taken.
        validation: batches to evaluate on, as for a `Task`.
        aggregate: combines the outputs of `evaluate`, as for a `Task`.

    Further arguments are passed by name. Each function may ask for a random `key`, the number of
    completed steps `step`, the run's length `steps`, `seed`, and any hyperparameter.

    >>> def halve(x, batch, factor):
    ...     return factor * x, {"error": x}
    >>> algorithm = gt.Algorithm(lambda key: 8.0, halve)
    >>> float(gt.sweep(algorithm, trials={"factor": [0.5, 0.75]}, steps=3).best.train_state)
    1.0
    """

    init: Callable[..., Any]
    step: Callable[..., Any]
    data: Any = None
    evaluate: Callable[..., Any] | None = None
    validation: Any = None
    aggregate: Callable[[Any], Any] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, its loss and its data.

    Args:
        init: `init(key) -> params`. Leaves that are not arrays stay fixed.
        loss: `loss(params, batch) -> scalar`. A dict of further scalars may come last.
        data: `minibatches(...)`, a pure `(key, step) -> batch`, an iterable of batches, or None.
        evaluate: `evaluate(params)` gives a scalar or a dict of them. With `validation` it is
            `evaluate(params, batch)`.
        validation: batches to evaluate on, as `minibatches(...)`, a list or a loader. A score is
            the value on all their rows as one batch. Without `evaluate`, that is the loss.
        aggregate: `aggregate(outputs)` gives the metrics, where the batches cannot be joined. It
            gets each output of `evaluate` over all batches, as NumPy arrays: scalars stacked, and
            arrays concatenated.
        sparse: which leaves get `SparseRows` gradients, as in `sparse_value_and_grad`.

    Further arguments are passed by name. Any function may ask for `seed`; `loss` for a random
    `key`, `state` and `step`; `evaluate` for `key`, `state` and `opt_state`. A loss that takes
    `state` returns `(loss, state)`, and its `init` returns `(params, state)`. Any other argument
    can be a column of the sweep.

    >>> task = gt.Task(lambda key: 2.0, lambda theta, batch: theta**2 / 2)
    """

    init: Callable[..., Any]
    loss: Callable[..., Any]
    data: Any = None
    evaluate: Callable[..., Any] | None = None
    validation: Any = dataclasses.field(default=None, kw_only=True)
    aggregate: Callable[[Any], Any] | None = dataclasses.field(default=None, kw_only=True)
    sparse: Any = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class GradientAlgorithm(Task):
    """A task with an optimizer: the algorithm whose step is one gradient and one update."""

    optimizer: Callable[..., Any] = dataclasses.field(kw_only=True)
    """Builds a gradient transformation from one trial's hyperparameters."""
    freezes_unused_leaves: bool = dataclasses.field(default=False, kw_only=True)

    @classmethod
    def from_task(cls, task: Task, optimizer: Any, freezes_unused_leaves: bool = False) -> Self:
        if not isinstance(task, Task):
            raise TypeError(f"task must be a Task, but is {task!r:.80}.")
        if not callable(optimizer):
            optimizer = BuiltOptimizer(optimizer)
        fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(Task)}
        return cls(**fields, optimizer=optimizer, freezes_unused_leaves=freezes_unused_leaves)


type Definition = Algorithm | GradientAlgorithm


@dataclasses.dataclass(frozen=True)
class BuiltOptimizer:
    """The factory of an optimizer that has no hyperparameters."""

    optimizer: Any

    def __post_init__(self) -> None:
        if not is_gradient_transformation(self.optimizer):
            raise TypeError(
                "optimizer must be a function that builds one, such as gt.adam or lambda "
                f"learning_rate: optax.chain(...), but is a {type(self.optimizer).__name__}."
            )

    def __call__(self, **hyperparams: Any) -> Any:
        if hyperparams:
            raise TypeError(
                f"To sweep {list(hyperparams)}, optimizer must be a function that builds one, such "
                "as gt.adam, and not one that is built already."
            )
        return self.optimizer


def is_gradient_transformation(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(map(callable, value))
    return is_pair or (hasattr(value, "init") and hasattr(value, "update"))


def as_gradient_transformation(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Return an `(init, update)` pair as a transformation that accepts extra arguments."""
    if not hasattr(optimizer, "init"):
        optimizer = optax.GradientTransformation(*optimizer)
    return optax.with_extra_args_support(optimizer)
