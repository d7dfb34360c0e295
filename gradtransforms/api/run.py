"""One trained model of a result."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gradtransforms.study.options import validate_count


@dataclasses.dataclass(frozen=True)
class Run:
    """One trial and seed, with the model that it was scored by.

    An `Algorithm`'s run has only `train_state`. A task's `train_state` is a dict of its trained
    "params", "state" and "opt_state".
    """

    trial: int
    optimizer: str
    hyperparams: dict[str, Any]
    score: float
    seed: int
    step: int
    params: Any = dataclasses.field(default=None, repr=False)
    state: Any = dataclasses.field(default=None, repr=False)
    opt_state: Any = dataclasses.field(default=None, repr=False)
    trained_params: Any = dataclasses.field(default=None, repr=False)
    """The weights that go with `opt_state`. They are `params`, unless those are an average."""
    tx: Any = dataclasses.field(default=None, repr=False, compare=False)
    trained_state: Any = dataclasses.field(default=None, repr=False)
    """The model state that goes with `trained_params`."""
    train_state: Any = dataclasses.field(default=None, repr=False)
    _build_optimizer: Callable[[int], Any] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def make_optimizer(self, steps: int) -> Any:
        """Build this run's optimizer again, with its schedule stretched to `steps` steps.

        The peak rate, the weight decay and every other hyperparameter stay as they are.

        Args:
            steps: the length of the new run.

        Returns:
            A gradient transformation, to train from step 0 with.

        >>> best = gt.tune(gt.problems.quadratic(), steps=20, optimizers=[gt.sgd]).best
        >>> best.make_optimizer(20) == best.tx
        True
        """
        if self._build_optimizer is None:
            raise RuntimeError(
                "A run that was pickled by itself has no optimizer. Pickle its result."
            )
        return self._build_optimizer(validate_count("steps", steps))

    def __getstate__(self) -> dict[str, Any]:
        # optax's transformations do not pickle.
        return vars(self) | {"tx": None, "_build_optimizer": None}
