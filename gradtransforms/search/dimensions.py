"""One hyperparameter's values, as a map from the unit interval."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gradtransforms.study.formatting import to_json_value

_MIN_LOG_RATIO = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimension:
    """A *value* is a JSON number, which for `Choices` is an index."""

    radius: float = 0.25
    """How far the first samples lie from the best trial, on the unit interval."""
    is_integer: bool = False

    def compute_quantile(self, position: float) -> float:
        raise NotImplementedError

    def compute_position(self, value: float) -> float:
        raise NotImplementedError

    def get_bounds(self) -> tuple[float, float]:
        raise NotImplementedError

    def to_json(self) -> Any:
        raise NotImplementedError

    def to_hyperparam(self, value: float) -> Any:
        return value

    def from_hyperparam(self, hyperparam: Any) -> float | None:
        """Return None if `hyperparam` is not one of this dimension's values."""
        low, high = self.get_bounds()
        if not isinstance(hyperparam, Integral if self.is_integer else Real):
            return None
        value = round(float(hyperparam)) if self.is_integer else float(hyperparam)
        return value if low <= value <= high else None

    def select_value(self, position: float) -> float:
        """Return the value at `position`, rounded to be readable."""
        if not 0 < position < 1 and math.isfinite(bound := self.get_bounds()[position > 0]):
            return bound
        position, margin = float(np.clip(position, 1e-3, 1 - 1e-3)), self.radius / 2000
        value = self.compute_quantile(position)
        if self.is_integer:
            return round(value)
        resolution = 10 * abs(self.compute_quantile(position + margin) - value)
        rounded = round(value, math.ceil(-math.log10(resolution))) if resolution else value
        return value if self.from_hyperparam(rounded) is None else rounded


@dataclasses.dataclass(frozen=True)
class Range(Dimension):
    """Its scale is logarithmic in the distance from 0 or from 1, if that varies widely."""

    low: float
    high: float

    def get_bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def _get_origin(self) -> float | None:
        if 0 < _MIN_LOG_RATIO * self.low <= self.high:
            return 0.0
        is_near_one = self.low >= 0 and 0 < _MIN_LOG_RATIO * (1 - self.high) <= 1 - self.low
        return 1.0 if is_near_one else None

    def compute_quantile(self, position: float) -> float:
        if (origin := self._get_origin()) is None:
            return self.low + position * (self.high - self.low)
        return (
            origin + (self.low - origin) * ((self.high - origin) / (self.low - origin)) ** position
        )

    def compute_position(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if (origin := self._get_origin()) is None:
            return (value - self.low) / (self.high - self.low)
        return math.log(
            (value - origin) / (self.low - origin), (self.high - origin) / (self.low - origin)
        )

    def to_json(self) -> Any:
        return {"low": self.low, "high": self.high}


@dataclasses.dataclass(frozen=True)
class Distribution(Dimension):
    distribution: Any

    def get_bounds(self) -> tuple[float, float]:
        low, high = (np.asarray(x).item() for x in self.distribution.support())
        return (low, high) if self.is_integer else (float(low), float(high))

    def compute_quantile(self, position: float) -> float:
        return float(self.distribution.ppf(position))

    def compute_position(self, value: float) -> float:
        return (
            float(self.distribution.cdf(value) + self.distribution.cdf(value - self.is_integer)) / 2
        )

    def to_json(self) -> Any:
        return {"deciles": [float(f"{self.compute_quantile(x / 10):.8g}") for x in range(1, 10)]}


@dataclasses.dataclass(frozen=True)
class Choices(Dimension):
    choices: Sequence[Any]

    def compute_position(self, value: float) -> float:
        return (value + 0.5) / len(self.choices)

    def select_value(self, position: float) -> float:
        return int(np.clip(position * len(self.choices), 0, len(self.choices) - 1))

    def to_json(self) -> Any:
        return to_json_value(list(self.choices))

    def to_hyperparam(self, value: float) -> Any:
        return self.choices[int(value)]

    def from_hyperparam(self, hyperparam: Any) -> float | None:
        matches = (i for i, x in enumerate(self.choices) if x is hyperparam or x == hyperparam)
        return next(matches, None)


def parse_dimension(name: str, provided: Any) -> Dimension:
    if name == "steps":
        raise ValueError("`steps` cannot be in settings. Give tune steps or seconds as its budget.")
    if isinstance(provided, list | range | np.ndarray) and len(provided):
        choices = provided.tolist() if isinstance(provided, np.ndarray) else list(provided)
        return Choices(choices, radius=max(Dimension.radius, 1.5 / len(choices)))
    if hasattr(provided, "ppf"):
        return Distribution(provided, is_integer=hasattr(provided, "pmf"))
    is_pair = isinstance(provided, tuple) and len(provided) == 2
    if not (is_pair and all(isinstance(x, Real) for x in provided)):
        raise TypeError(
            f"settings[{name!r}] must be a pair (low, high), a list of choices or a SciPy "
            f"distribution, but is {provided!r}."
        )
    if not -math.inf < provided[0] < provided[1] < math.inf:
        raise TypeError(
            f"settings[{name!r}] needs finite bounds with low < high, but is {provided!r}."
        )
    is_integer = all(isinstance(x, Integral) for x in provided)
    low, high = map(int if is_integer else float, provided)
    radius = max(Dimension.radius, is_integer / (high - low))
    return Range(low, high, is_integer=is_integer, radius=radius)
