"""A measure computes a model's metrics in passes over batches, whose outputs the host combines."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gradtransforms.data.sources import Batches
from gradtransforms.data.streams import Spool, get_shape_signature
from gradtransforms.execution.evaluation.row_reduction import get_combiner
from gradtransforms.training.interface import UNNAMED

SELECTION_SCORE = "selection score"

type Columns = dict[str, np.ndarray]
"""Arrays by name, each with a leading axis over runs."""
type BatchOutputs = Iterable[tuple[np.ndarray, Any]]
"""For each stack of batches, their indices, and a tree of outputs by run and batch."""


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    function: Callable[..., tuple[Any, ...]]
    """`(model, settings, seed, step, batch_index, entry, totals) -> outputs`.

    `totals` and `outputs` have one item for the true labels, and may have one with label noise.
    """
    get_batches: Callable[[int, int], Iterable[Batches]]
    """From a run's length and its current step."""
    combine: Callable[[BatchOutputs, np.ndarray], Columns]
    """From one item of the outputs, and the mask of the runs whose result is needed."""
    _distinct_batches: dict[Any, Batches] = dataclasses.field(default_factory=dict)

    def get_distinct_batches(self, steps: int, reached: int) -> dict[Any, Batches]:
        """Return one of `get_batches` for each shape. A validation set is searched only once."""
        batches = self.get_batches(steps, reached)
        if not isinstance(batches, Spool):
            return {get_shape_signature(stack): stack for stack in batches}
        if not self._distinct_batches:
            self._distinct_batches.update((get_shape_signature(stack), stack) for stack in batches)
        return self._distinct_batches


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """Each pass but the last adds to the totals. The last gives the metrics."""

    passes: list[Pass]
    names: list[str]
    selected_metric: str | None = None
    """The metric whose value under label noise is reported as `SELECTION_SCORE`."""
    mix_scores: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Computes that value from the true and the noisy result, if the passes do not mix them."""

    @property
    def metric_names(self) -> list[str]:
        return self.names + [SELECTION_SCORE] * (self.selected_metric is not None)

    @property
    def empty_totals(self) -> tuple[Columns, ...]:
        return ({},) if self.selected_metric is None else ({}, {})

    def compute_metrics(
        self, run_pass: Callable[[Pass, tuple[Columns, ...]], BatchOutputs], is_needed: np.ndarray
    ) -> np.ndarray:
        """Return the metrics by run and name."""
        totals = self.empty_totals
        for current in self.passes:
            outputs = list(run_pass(current, totals))
            results = [
                current.combine([(indices, tree[i]) for indices, tree in outputs], is_needed)
                for i in range(len(totals))
            ]
            totals = tuple(earlier | result for earlier, result in zip(totals, results))
        columns = [results[0].get(name, np.full(len(is_needed), np.nan)) for name in self.names]
        if self.selected_metric is not None:
            true = columns[self.names.index(self.selected_metric)]
            noisy = results[1].get(self.selected_metric, np.full(len(is_needed), np.nan))
            columns.append(noisy if self.mix_scores is None else self.mix_scores(true, noisy))
        return np.stack(columns, axis=1, dtype=float)


def take_single_batch(outputs: BatchOutputs, is_needed: np.ndarray) -> Columns:
    ((_, metrics),) = outputs
    return {name: values[:, 0] for name, values in metrics.items()}


def combine_totals(outputs: BatchOutputs, is_needed: np.ndarray) -> Columns:
    totals = {}
    for name, partials in _concatenate_batches(outputs).items():
        wide = partials.astype(np.result_type(partials.dtype, float))
        is_float = jax.numpy.issubdtype(partials.dtype, np.inexact)
        with np.errstate(all="ignore"):
            total = getattr(np, get_combiner(name)).reduce(wide if is_float else partials, axis=1)
            totals[name] = total.astype(partials.dtype)
    return totals


def average_training_losses(outputs: BatchOutputs, is_needed: np.ndarray) -> Columns:
    """Leave out non-finite batches if they are a minority, as an optimizer may have in training."""
    means = {}
    for name, losses in _concatenate_batches(outputs).items():
        is_finite = np.isfinite(losses)
        is_counted = is_finite | (is_finite.mean(1, keepdims=True) < 0.5)
        with np.errstate(invalid="ignore"):
            means[name] = losses.mean(1, dtype=float, where=is_counted)
    return means


def _concatenate_batches(outputs: BatchOutputs) -> Columns:
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *(x for _, x in outputs))


def apply_aggregate(
    aggregate: Callable[[Any], Any], outputs: BatchOutputs, is_needed: np.ndarray
) -> Columns:
    """Call the user's `aggregate` once for each run, with the batches in their original order."""
    indices, trees = zip(*outputs)
    order = np.argsort(np.concatenate(indices))
    metrics: Columns = {}
    for run in np.flatnonzero(is_needed).tolist():
        joined = jax.tree.map_with_path(functools.partial(_join_outputs, run, order), *trees)
        try:
            result = aggregate(joined)
        except ValueError:  # as scikit-learn raises for the predictions of a diverged run
            if all(np.isfinite(x).all() for x in jax.tree.leaves(joined)):
                raise
            continue
        for name, value in (result if isinstance(result, Mapping) else {UNNAMED: result}).items():
            if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
                raise TypeError(
                    f"aggregate must return a real scalar or a dict of them, but `{name}` is "
                    f"{value!r:.80}."
                )
            metrics.setdefault(str(name), np.full(len(is_needed), np.nan))[run] = value
    return metrics


def _join_outputs(
    run: int, order: np.ndarray, path: jax.tree_util.KeyPath, *stacks: np.ndarray
) -> np.ndarray:
    if len(shapes := {stack.shape[3:] for stack in stacks}) > 1:
        raise ValueError(
            f"aggregate needs evaluate's output {jax.tree_util.keystr(path)} concatenated, but its "
            f"rows have the shapes {sorted(shapes)}. Return it flattened, or sums over the batch."
        )
    batches = [batch for stack in stacks for batch in stack[run]]
    return np.concatenate([np.atleast_1d(batches[index]) for index in order])
