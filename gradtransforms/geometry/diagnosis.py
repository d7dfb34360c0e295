"""A loss's local geometry in one table."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import chex
import jax
import numpy as np
import optax

from gradtransforms.core.trees import Mask
from gradtransforms.core.validation import validate_unit_interval
from gradtransforms.geometry import norms
from gradtransforms.geometry.smoothness import estimate_smoothness
from gradtransforms.geometry.traced_loss import TracedLoss
from gradtransforms.layout.inference import LeafLayout, infer_layouts
from gradtransforms.layout.overrides import map_matrices


class Geometry(NamedTuple):
    """The gradient's dual norm and the loss's smoothness, in one norm at one point."""

    dual: float
    smoothness: float

    @property
    def decrease(self) -> float:
        """‖g‖*² / 2H, the decrease guaranteed at η = 1/H. A low estimate of H overstates it."""
        return _divide_or_inf(self.dual**2, 2 * self.smoothness) if self.dual else 0.0


def _divide_or_inf(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The measurements of `diagnose`. Print it for a table."""

    gradient_rms: dict[str, float]
    norms: dict[str, Geometry]
    momentum: float

    @property
    def best_norm(self) -> str:
        """The norm with the largest guaranteed decrease."""
        return max(self.norms, key=lambda name: self.norms[name].decrease)

    @property
    def sgd_limit(self) -> float:
        """2/λ, the largest stable learning rate for SGD."""
        return _divide_or_inf(2, self.norms["L2"].smoothness)

    @property
    def momentum_limit(self) -> float:
        """2(1 + β)/λ, the largest stable learning rate for momentum."""
        return (1 + self.momentum) * self.sgd_limit

    @property
    def sweep_range(self) -> tuple[float, float]:
        """Rates to sweep for SGD and momentum. It exceeds the limits, as curvature changes."""
        if self.sgd_limit == math.inf:
            raise ValueError("sweep_range is undefined: the loss has no positive curvature here.")
        return self.sgd_limit / 300, self.sgd_limit * 10

    def __repr__(self) -> str:
        width = max(map(len, [*self.gradient_rms, *self.norms, "leaf"]))
        lines = [f"{'leaf':{width}}  {'gradient RMS':>12}"]
        ranked = sorted(self.gradient_rms, key=self.gradient_rms.__getitem__)
        shown = ranked[:8] + ranked[-8:]
        lines += [f"{k:{width}}  {v:12.3g}" for k, v in self.gradient_rms.items() if k in shown]
        if len(ranked) > 16:
            lines.append(
                f"({len(ranked) - 16} leaves between the smallest and largest are not shown)"
            )
        lines += ["", f"{'norm':{width}}  {'dual norm':>12}  {'H at least':>12}  {'decrease':>12}"]
        for name, row in self.norms.items():
            best = "  <- largest" if name == self.best_norm and 0 < row.decrease < math.inf else ""
            cells = "".join(f"  {value:12.3g}" for value in (*row, row.decrease))
            lines.append(f"{name:{width}}{cells}{best}")
        if self.sgd_limit == math.inf:
            return "\n".join(
                [*lines, "", "The loss has no positive curvature here, so the rate has no limit."]
            )
        low, high = self.sweep_range
        limits = f"SGD {self.sgd_limit:.3g}, momentum {self.momentum:g} {self.momentum_limit:.3g}"
        sweep = f"Sweep them over np.geomspace({low:.2g}, {high:.2g}, 16)."
        return "\n".join([*lines, "", f"Largest stable learning rate here: {limits}.", sweep])


def _select_muon_norms(params: optax.Params) -> chex.ArrayTree:
    """Return Muon's norms: the spectral norm for hidden matrices, and ℓ∞ for other leaves."""

    def is_eligible(layout: LeafLayout, is_requested: bool) -> bool:
        return layout.is_hidden_matrix

    return map_matrices(
        lambda axes, _: norms.Spectral(axes), norms.Linf(), params, None, is_eligible
    )


def diagnose(
    loss: Callable[[optax.Params], jax.Array],
    params: optax.Params,
    candidates: Mapping[str, norms.Norm | Mask] | None = None,
    *,
    momentum: float = 0.9,
) -> Diagnosis:
    """Measure gradient scales, compare norms, and find the stable learning rates at `params`.

    Args:
        loss: maps parameters to a scalar. Use a large fixed batch.
        params: the point at which to measure. The results are local to it.
        candidates: norms by name, to compare with "L2". By default "Linf" and, if there are
            matrices that `muon` would orthogonalize, "Spectral" on them with ℓ∞ on the rest.
        momentum: the β for which to give momentum's limit.

    >>> diagnosis = gt.diagnose(lambda x: (x[0] ** 2 + 4 * x[1] ** 2) / 2, jnp.ones(2))
    >>> round(diagnosis.sgd_limit, 3), diagnosis.best_norm
    (0.5, 'Linf')
    """
    momentum = validate_unit_interval("momentum", momentum)
    traced_loss = TracedLoss(loss, params)
    if candidates is None:
        candidates = {"Linf": norms.Linf()}
        if any(layout.is_hidden_matrix for layout in infer_layouts(params)):
            candidates = {**candidates, "Spectral": _select_muon_norms}
    if not isinstance(candidates, Mapping):
        raise TypeError(f"candidates must be a dict from names to norms, but is {candidates!r}.")
    if not isinstance(candidates.get("L2", norms.L2()), norms.L2):
        raise ValueError('The name "L2" is reserved for norms.L2(), which sets the stable rates.')
    gradient = jax.jit(operator.call)(traced_loss.gradient, traced_loss.leaves)
    rms = {
        path: float(np.sqrt(np.mean(np.abs(np.asarray(g)).astype(float) ** 2)))
        for path, g in zip(traced_loss.paths, gradient)
        if g.size
    }
    if non_finite_paths := [path for path, value in rms.items() if not math.isfinite(value)]:
        raise ValueError(f"The gradient is not finite at {', '.join(non_finite_paths)}.")
    geometries = {}
    for name, norm in {"L2": norms.L2(), **candidates}.items():
        with jax.numpy_dtype_promotion("standard"):
            _, dual = jax.jit(traced_loss.make_steepest_map(norm))(gradient)
        geometries[name] = Geometry(float(dual), float(estimate_smoothness(traced_loss, norm)))
        if not math.isfinite(geometries[name].smoothness):
            raise ValueError("The loss's second derivative is not finite at these parameters.")
    return Diagnosis(rms, geometries, momentum)
