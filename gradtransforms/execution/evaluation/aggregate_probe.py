"""Tests whether a metric that `aggregate` or a callback computes is a classifier's loss.

It has no gradient, so one logit of one row is varied at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gradtransforms.data.sources import Batches
from gradtransforms.execution.evaluation.label_noise import (
    PROBE_FACTORS,
    ColumnMasks,
    Perturbation,
    drop_lone_column,
    has_columns,
    is_saturating,
)
from gradtransforms.execution.evaluation.logits import Layer
from gradtransforms.execution.evaluation.measures import BatchOutputs, Columns

_BASE_AMPLITUDE = 0.5
_SAMPLE_ROWS = np.arange(12)[:, None] * [0.618034, 0.414214] % 1
"""Evenly spread fractions of the batch count, and of a batch's row count."""


class AggregateProbe:
    def __init__(
        self,
        evaluate_stack: Callable[[Batches, int, Perturbation], tuple[Any, dict[Layer, np.ndarray]]],
        stacks: Sequence[Batches],
        combine: Callable[[BatchOutputs, np.ndarray], Columns],
        metric: str,
        *,
        checks_monotonicity: bool = False,
    ) -> None:
        """`evaluate_stack(stack, perturbed_batch_index, ...)` gives outputs and row counts.

        With `checks_monotonicity`, a column gets large logits only if the metric is monotonic in
        small ones, since a solver in a callback may not terminate on them.
        """
        self._checks_monotonicity = checks_monotonicity
        self._evaluate_stack, self._stacks = evaluate_stack, stacks
        self._combine, self._metric = combine, metric
        self._numbers = [stack.indices for stack in stacks]
        results = [evaluate_stack(stack, -1, Perturbation(_BASE_AMPLITUDE)) for stack in stacks]
        self._base_outputs, self._row_counts = zip(*results)
        self._layers: list[Layer] = sorted(self._row_counts[0])

    def _compute_outputs(self, amplitude: float) -> list[Any]:
        return [self._evaluate_stack(x, -1, Perturbation(amplitude))[0] for x in self._stacks]

    def _compute_metric(self, outputs: Sequence[Any]) -> float:
        for_one_run = jax.tree.map(lambda x: x[None], outputs)
        try:
            with np.errstate(all="ignore"):
                metrics = self._combine(zip(self._numbers, for_one_run), np.ones(1, bool))
            return float(metrics[self._metric][0])
        except Exception:  # `aggregate` may reject predictions that no trained model gives
            return math.nan

    def is_scale_invariant(self) -> bool:
        """Whether confidence has no effect, as on an accuracy or an AUC."""
        base = self._compute_metric(self._base_outputs)
        return all(self._compute_metric(self._compute_outputs(x)) == base for x in (3.0, 6.0))

    def is_exponential(self) -> bool:
        """Whether it grows faster than the square of the logits, as a perplexity does."""
        start, middle, end = (
            sum(self._compute_metric(self._compute_outputs(sign * amplitude)) for sign in (1, -1))
            for amplitude in (0.0, 3.0, 6.0)
        )
        return abs(end - middle) > 4 * abs(middle - start)

    def combines_losses(self, output_mask: Any) -> bool:
        """Whether the selected outputs are losses, and the metric needs no other prediction."""
        scaled = self._compute_outputs(3.0)
        partly_scaled = [
            jax.tree.map(lambda flag, x, y: x if flag else y, output_mask, *outputs)
            for outputs in zip(scaled, self._base_outputs)
        ]
        if self._compute_metric(partly_scaled) != self._compute_metric(scaled):
            return False
        # An array that saturates may be a positive prediction instead, such as a Poisson rate.
        outputs = zip(*map(jax.tree.leaves, (output_mask, scaled[0])))
        has_array = any(flag and x.ndim > 1 for flag, x in outputs)
        return not has_array or self.count_labels(self.find_saturating_columns()[0]) > 0

    def count_labels(self, masks: ColumnMasks) -> int:
        counts = (item for by_layer in self._row_counts for item in by_layer.items())
        return sum(
            round(float(x.sum())) for layer, x in counts if layer in masks and masks[layer].any()
        )

    def find_saturating_columns(self) -> tuple[ColumnMasks, bool]:
        """Return the columns that are logits, and whether the metric depends on no others."""
        masks, used = {}, {}
        for index, layer in enumerate(self._layers):
            results = self._probe_columns(index, layer.column_count)
            used[layer], mask = np.array([x is not None for x in results]), np.array(results, bool)
            # A regression can saturate on some rows, such as the censored ones.
            masks[layer] = mask & (mask.any() and all(self._probe_rows(index, int(mask.argmax()))))
        heads = {layer: drop_lone_column(mask, used[layer]) for layer, mask in masks.items()}
        masks = heads if has_columns(heads) else masks
        return masks, not any((used[layer] & ~mask).any() for layer, mask in masks.items())

    def _probe_columns(self, layer_index: int, column_count: int) -> list[bool | None]:
        """Return whether each column saturates, or None if it has no effect."""

        @functools.cache
        def probe_column(column: int) -> bool | None:
            if self._checks_monotonicity and not self._is_monotonic(layer_index, column):
                return False
            return next(self._probe_rows(layer_index, column), None)

        # A head's columns are contiguous, so bisection finds its bounds in a wide layer.
        def probe_range(start: int, stop: int) -> list[bool | None]:
            is_low_precision = stop - start <= max(1, column_count // 4)
            if is_low_precision and probe_column(start) == probe_column(stop - 1):
                return [probe_column(start)] * (stop - start)
            middle = (start + stop) // 2
            return probe_range(start, middle) + probe_range(middle, stop)

        return probe_range(0, column_count)

    def _iter_row_functions(
        self, layer_index: int, column: int
    ) -> Iterator[Callable[[float], float]]:
        """Yield the metric as a function of this column's logit, for each sampled row."""
        batch_count = sum(map(len, self._numbers))
        for batch_fraction, row_fraction in _SAMPLE_ROWS.tolist():
            logit = Perturbation(_BASE_AMPLITUDE, layer_index, row_fraction, column)
            batch_index = int(batch_fraction * batch_count)
            yield functools.cache(functools.partial(self._vary_logit, batch_index, logit))

    def _is_monotonic(self, layer_index: int, column: int) -> bool:
        for compute in self._iter_row_functions(layer_index, column):
            values = np.array([compute(x) for x in (-4.0, -2.0, 0.0, 2.0, 4.0)])
            with np.errstate(invalid="ignore"):
                changes, tolerance = np.diff(values), 1e-6 * abs(values[2])
            if not ((changes <= tolerance).all() or (changes >= -tolerance).all()):
                return False
        return True

    def _probe_rows(self, layer_index: int, column: int) -> Iterator[bool]:
        """Yield whether this column saturates, for each sampled row in which it has an effect."""
        for compute in self._iter_row_functions(layer_index, column):
            if not compute(-8.0) == compute(0.0) == compute(8.0):
                yield any(
                    is_saturating(list(map(compute, scale * PROBE_FACTORS)), is_strict=True)
                    for scale in (-8, 8, -128, 128)
                )

    def _vary_logit(self, batch_index: int, logit: Perturbation, value: float) -> float:
        outputs, logit = list(self._base_outputs), logit._replace(value=float(value))
        index = next(i for i, numbers in enumerate(self._numbers) if batch_index in numbers)
        outputs[index], _ = self._evaluate_stack(self._stacks[index], batch_index, logit)
        return self._compute_metric(outputs)
