"""A classifier's metric as it would be with one more row, whose label belongs to another row.

A model that gets every validation row right lowers its log loss V by overconfidence alone. With n
labels, and S the loss after permuting the predictions among the rows, (nV + S) / (n + 1) bounds
that gain. A regression's loss cannot be lowered in this way, and is left as it is.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gradtransforms.execution.evaluation.logits import Layer, Logits, apply_to_logits, find_logits
from gradtransforms.execution.evaluation.loops import has_adaptive_loop
from gradtransforms.tracing.flat_jaxpr import trace_flat_jaxpr

PROBE_FACTORS = np.array([0, 1, 2, 4, 1e6, -0.25, -0.5, -1e6])
"""Multiples of a logit: zero, four on the right side, and three on the wrong side."""
_LOGIT_SCALES = np.outer([0.5, 8, 128, -0.5, -8, -128], PROBE_FACTORS).ravel()
_MIN_ITERATION_ROWS = 4

type ColumnMasks = dict[Layer, np.ndarray]
"""Which columns of each last layer are a classifier's logits."""


def is_saturating(values: ArrayLike, *, is_strict: bool, is_unbounded: bool = False) -> bool:
    """Whether values at `PROBE_FACTORS` converge on one side and grow on the other, as a log loss.

    A part of a regression's outputs can do so too, as a variance does. `is_strict` excludes that:
    the growth must be slower than exponential, and must never reverse. `is_unbounded` also
    excludes growth that converges, as it does for a variance with a lower bound.
    """
    columns = np.asarray(values, float).reshape(-1, len(PROBE_FACTORS)).T
    start, right, further, furthest, limit, wrong, more_wrong, most_wrong = columns
    with np.errstate(all="ignore"):
        gain = start - right
        # The logarithm of a probability that has rounded to 0 may give NaN.
        drift = np.fmax(abs(further - right), abs(furthest - right)) / abs(gain)
        first, second = (wrong - start) / gain, (more_wrong - wrong) / gain
        is_match = (drift < 0.05) & (first > 0.5) & (second > 0.7 * first)
        is_match &= abs(gain) > 1e-6 * abs(start)  # more than a rounding error
        is_polynomial = second < 4 * first
        # A perplexity has a limit. A Gaussian likelihood grows with its variance, however slowly.
        is_match &= is_polynomial | ~(abs(limit - furthest) > abs(furthest) / 1e3 + abs(gain) / 1e9)
        if is_strict:
            is_match &= is_polynomial & ~((most_wrong - more_wrong) / gain < 0)
        if is_unbounded:
            is_match &= ~((most_wrong - more_wrong) / gain < second)
        return bool(is_match.any())


def drop_lone_column(is_logit: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return `is_logit`, unless it is one column beside regression outputs, as a variance is."""
    return is_logit & (is_logit.sum() > 1 or not (is_used & ~is_logit).any())


def has_columns(masks: ColumnMasks) -> bool:
    return any(mask.any() for mask in masks.values())


class SaturationProbe(NamedTuple):
    """An output's values as the logits grow along its gradient, and against it."""

    values: jax.Array
    label_count: jax.Array
    """The rows, or tokens, that it depends on."""
    gradients: dict[Layer, tuple[jax.Array, jax.Array]]
    """The largest absolute gradient in each column: near zero, and for each of `values`."""
    is_truncated: bool
    """Whether only the first iterations of a loop were run."""

    def list_candidate_masks(self) -> list[tuple[ColumnMasks, bool]]:
        """Return each set of columns that may be logits, and the `is_unbounded` of its test.

        The gradient of such a column vanishes for large logits of some sign. In the second set it
        is bounded too, which separates a hurdle model's single logit from a variance or a rate.
        """
        is_large = (abs(_LOGIT_SCALES) >= 8) & (abs(_LOGIT_SCALES) <= 512)
        vanishing, bounded = {}, {}
        for layer, gradients in self.gradients.items():
            start, scaled = map(np.asarray, gradients)
            vanishes = (scaled[is_large] < 0.01 * start).any(axis=0)
            vanishing[layer] = drop_lone_column(vanishes, start > 0)
            bounded[layer] = vanishes & ~(scaled[is_large] > 10 * start).any(axis=0)
        is_distinct = any((vanishing[layer] != bounded[layer]).any() for layer in bounded)
        candidates = [(vanishing, False)] + [(bounded, True)] * is_distinct
        return [x for x in candidates if has_columns(x[0])]


class Perturbation(NamedTuple):
    """Logits of ±`amplitude` in a checkerboard, of which one may be set to `value`."""

    amplitude: float
    layer_index: int = -1
    """Among the sorted layers. With -1, no logit is set."""
    row_fraction: float = 0.0
    column: int = 0
    value: float = 0.0


class LogitFunction:
    """`function(model, *rest)`, as a function of the outputs of the model's last layers."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        masks: ColumnMasks | None = None,
    ) -> None:
        """Without `masks`, every column of every last layer is a logit."""
        self._flat, self._structure = trace_flat_jaxpr(function, *arguments)
        flat, params = self._flat, jax.tree.leaves(arguments[0]["params"])
        self._known = flat.constants | dict(zip(flat.inputs, jax.tree.leaves(arguments)))
        indices = [i for i in flat.inputs if any(self._known[i] is x for x in params)]
        logits = find_logits(flat, {i: frozenset([i]) for i in indices}, flat.outputs)
        self._logits = {index: x for index, x in logits.items() if x.row_axes}
        self._masks = masks
        self._layers = sorted({x.layer for x in self._logits.values()})

    def count_rows(self) -> dict[Layer, Any]:
        counts = dict.fromkeys(self._layers, 0)
        for x in self._logits.values():
            counts[x.layer] += math.prod(x.row_shape) * x.count_repeats(self._flat, self._known)
        return counts

    def has_solver(self) -> bool:
        """Whether the logits control a `while`, which may never end on synthetic ones."""
        return has_adaptive_loop(self._flat, self._logits)

    def _merge_columns(self, index: int, selected: jax.Array, others: jax.Array | int) -> jax.Array:
        if self._masks is None:
            return selected
        logits = self._logits[index]
        mask = self._masks.get(logits.layer, np.zeros(logits.layer.column_count, bool))
        return jnp.where(mask.reshape(logits.column_shape), selected, others)

    def _compute_outputs(self, known: Mapping[int, Any]) -> Any:
        outputs = self._flat.compute_outputs(self._known | dict(known))
        return self._structure.unflatten(map(jnp.asarray, outputs))

    def probe_saturation(self, *, measures_gradients: bool) -> Any:
        """Return a `SaturationProbe` for each output, or None if the model has no layer."""
        if not self._logits:
            return None
        measures_gradients &= sum(layer.column_count for layer in self._layers) > 1
        probes = (self._probe_output(index, measures_gradients) for index in self._flat.outputs)
        return self._structure.unflatten(probes)

    def _probe_output(self, output: int, measures_gradients: bool) -> SaturationProbe:
        flat = self._flat

        def compute_output(logits: dict[int, jax.Array]) -> jax.Array:
            return jnp.sum(flat.compute_values(self._known | logits, [output])[output], dtype=float)

        # Not zeros, where a maximum or an absolute value has no gradient to follow.
        start = {index: 0.1 * make_noise(flat.avals[index]) for index in self._logits}
        gradients = jax.grad(compute_output)(start)
        signs = {i: self._merge_columns(i, jnp.sign(x), 0) for i, x in gradients.items()}
        label_count = jnp.zeros(())
        for index, sign in signs.items():
            class_axes = [x for x in range(sign.ndim) if x not in self._logits[index].row_axes]
            repeats = self._logits[index].count_repeats(flat, self._known)
            label_count += repeats * jnp.any(sign != 0, class_axes).sum()

        def probe_scale(scale: jax.Array) -> tuple[jax.Array, dict[Layer, jax.Array]]:
            logits = {
                index: self._merge_columns(index, scale.astype(sign.dtype) * sign, start[index])
                for index, sign in signs.items()
            }
            if not measures_gradients:
                return compute_output(logits), {}
            value, gradients = jax.value_and_grad(compute_output)(logits)
            return value, self._compute_column_maxima(gradients)

        values, scaled = jax.lax.map(probe_scale, jnp.asarray(_LOGIT_SCALES))
        initial = self._compute_column_maxima(gradients)
        is_truncated = any(x.repeat_index is not None for x in self._logits.values())
        maxima = {layer: (initial[layer], scaled[layer]) for layer in scaled}
        return SaturationProbe(values, label_count, maxima, is_truncated)

    def _compute_column_maxima(self, arrays: dict[int, jax.Array]) -> dict[Layer, jax.Array]:
        maxima: dict[Layer, jax.Array] = {}
        for index, logits in self._logits.items():
            columns = abs(arrays[index]).max(logits.row_axes).ravel().astype(float)
            maxima[logits.layer] = jnp.maximum(columns, maxima.get(logits.layer, 0))
        return maxima

    def compute_perturbed_outputs(self, perturbation: Perturbation) -> Any:
        amplitude, layer_index, row_fraction, column, value = perturbation
        known, layer_indices = {}, {x: i for i, x in enumerate(self._layers)}
        for index, logits in self._logits.items():
            rows, columns = (
                jnp.arange(math.prod(shape)).reshape(shape)
                for shape in (logits.row_shape, logits.column_shape)
            )
            # A layer that is applied several times is perturbed only once.
            is_layer = layer_index == layer_indices.pop(logits.layer, -2)
            is_row = is_layer & (rows == jnp.floor(row_fraction * rows.size))
            # The other classes share half of the probability, so one logit matters among many.
            row = jnp.where(columns == column, value, -math.log(max(columns.size - 1, 1)))
            array = jnp.where(is_row, row, amplitude * (1 - 2 * ((rows + columns) % 2)))
            aval = self._flat.avals[index]
            known[index] = jnp.zeros_like(aval) + array.astype(aval.dtype)
        return self._compute_outputs(known)

    def _permute_logits(self, values: Mapping[int, Any]) -> dict[int, Any]:
        def permute_array(index: int, array: jax.Array) -> jax.Array:
            logits = self._logits[index]
            if self._masks is not None and not np.any(self._masks.get(logits.layer, False)):
                return array
            return self._merge_columns(index, _permute_rows(array, logits), array)

        return {
            index: apply_to_logits(functools.partial(permute_array, index), values[index])
            for index in self._logits
        }

    def compute_permuted_outputs(self) -> Any:
        true = self._flat.compute_values(self._known, list(self._logits))
        return self._compute_outputs(self._permute_logits(true))

    def compute_noisy_outputs(self, label_count: float) -> Any:
        """Return the outputs, with permuted predictions given a weight of 1 / (label_count + 1)."""
        flat, dependent = self._flat, set(self._logits)
        # Mixing before scalar functions, such as a perplexity's exponential, mixes the mean loss.
        mixed = []
        for operation in flat.operations:
            if operands := dependent.intersection(operation.inputs):
                dependent.update(operation.outputs)
                if any(map(flat.get_shape, operands)):
                    mixed += [index for index in operation.outputs if not flat.get_shape(index)]
        mixed += [index for index in flat.outputs if index in dependent and flat.get_shape(index)]
        mixed = [index for index in mixed if flat.has_dtype(index, jnp.floating)]

        true = flat.compute_values(self._known, [*self._logits, *mixed])
        noisy = flat.compute_values(self._known | self._permute_logits(true), mixed)
        weight = 1 / (label_count + 1)
        return self._compute_outputs(
            true | {index: (1 - weight) * true[index] + weight * noisy[index] for index in mixed}
        )


def make_noise(like: Any) -> jax.Array:
    """Return small, irregular values of this type. They compile faster than random draws."""
    noise = 0.1 * jnp.sin(1.0 + 12.9898 * jnp.arange(like.size, dtype=jnp.float32))
    return jnp.zeros_like(like) + noise.reshape(like.shape).astype(like.dtype)


def _permute_rows(array: jax.Array, logits: Logits) -> jax.Array:
    # A scan may have too few iterations to permute, or too few rows in each.
    axes = logits.row_axes if logits.is_stacked else logits.row_axes[:1]
    array = jnp.moveaxis(array, axes, range(len(axes)))
    shape, sharding = array.shape[: len(axes)], jax.typeof(array).sharding
    if logits.repeat_index is not None and math.prod(shape) < _MIN_ITERATION_ROWS:
        raise ValueError(
            "tune ranks a classifier by a selection score, which permutes its predictions among "
            f"the rows, but its loss is in a loop with {math.prod(shape)} row(s) in each "
            f"iteration. Evaluate at least {_MIN_ITERATION_ROWS} rows in each iteration, or return "
            "the logits from the loop and compute the loss after it."
        )
    order = np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape)
    rows = array.at[np.unravel_index(order, shape)]
    permuted = rows.get(out_sharding=sharding if sharding.mesh.explicit_axes else None)
    return jnp.moveaxis(permuted, range(len(axes)), axes)
