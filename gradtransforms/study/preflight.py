"""Refuses, before any training, a request that would fail or mislead."""

import numpy as np

from gradtransforms.execution.grouping import Group
from gradtransforms.training.binding import bind_algorithm
from gradtransforms.training.context import AlgorithmContext
from gradtransforms.training.hyperparams import Hyperparams, get_row

_FIRST_CHECK_ROWS, _MAX_CHECKED_ROWS, _MAX_LISTED_ERRORS = 32, 2000, 10


def check_hyperparams(name: str, context: AlgorithmContext, groups: list[Group]) -> None:
    """Validate Python numbers, since a tracer cannot be refused."""
    errors: list[tuple[Hyperparams, Exception]] = []
    has_valid_row = False
    for group in groups:
        functions = bind_algorithm(context, group.static, group.traced)
        extremes = {int(find(x)) for x in group.traced.values() for find in (np.argmin, np.argmax)}
        for limit in _FIRST_CHECK_ROWS, _MAX_CHECKED_ROWS:
            rows, failures = sorted(extremes.union(range(min(len(group.rows), limit)))), []
            for hyperparams in (get_row(group.traced, index) for index in rows):
                try:
                    functions.validate_hyperparams(hyperparams)
                except (TypeError, ValueError) as error:
                    failures.append((group.static | hyperparams, error))
            if not failures:
                break
        is_group_invalid = len(failures) == len(rows) and len(groups) > 1
        errors += [(group.static, failures[0][1])] if is_group_invalid else failures
        has_valid_row |= len(failures) < len(rows)
    if errors and not has_valid_row:
        raise errors[0][1]
    if errors:
        invalid = [{k: x for k, x in values.items() if k != "steps"} for values, _ in errors]
        lines = [f"  {x}: {error}" for x, (_, error) in zip(invalid, errors[:_MAX_LISTED_ERRORS])]
        raise ValueError(
            "\n".join([
                f"{name} refuses {len(errors)} of these combinations of hyperparameters:",
                *lines,
                "To drop them from a grid:",
                f"  invalid = {invalid}",
                "  rows = [dict(zip(trials, values)) for values in zip(*trials.values())]",
                "  trials = [r for r in rows if not any(x.items() <= r.items() for x in invalid)]",
            ])
        ) from errors[0][1]  # fmt: skip
