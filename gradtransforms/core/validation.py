"""Validation of hyperparameters, done once when an optimizer is built."""

import copy
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtransforms.core.annotations import classify_fields
from gradtransforms.core.precision import is_low_precision
from gradtransforms.core.pytree_dataclass import PyTreeDataclass, static

type Scalar = Any
"""A Python, NumPy or JAX number, traced or not."""
type ScalarOrSchedule = Scalar | Callable[[jax.Array], Scalar]


def assert_scalars(values: chex.ArrayTree, name: str = "Each hyperparameter") -> None:
    """Reject arrays, which would broadcast to a different hyperparameter for each weight."""
    for value in jax.tree.leaves(values):
        if np.ndim(value):
            raise ValueError(
                f"{name} must be a scalar, but has shape {np.shape(value)}. "
                "To try several values, use gradtransforms.sweep."
            )


def validate_scalar(
    name: str, value: Scalar, description: str, is_valid: Callable[[Scalar], Scalar]
) -> Scalar:
    """Return `value` as a Python float, or as a tracer that is NaN where `is_valid` is false."""
    is_traced = isinstance(value, jax.core.Tracer)
    assert_scalars(jnp.asarray(value) if isinstance(value, list | tuple) else value, name)
    dtype = value.dtype if is_traced else np.asarray(value).dtype
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, {description}, but is {value!r}.")
    if is_traced:
        value = value.astype(dtype if dtype == jnp.float64 else jnp.float32)
        return jnp.where(is_valid(value), value, jnp.nan)
    if not is_valid(float(value)):
        raise ValueError(f"{name} must be {description}, but is {value}.")
    return float(value)


def validate_finite(name: str, value: Scalar) -> Scalar:
    return validate_scalar(name, value, "finite", lambda x: abs(x) < math.inf)


def validate_non_negative(name: str, value: Scalar) -> Scalar:
    return validate_scalar(name, value, "in [0, inf)", lambda x: (x >= 0) & (x < math.inf))


def validate_unit_interval(name: str, value: Scalar) -> Scalar:
    if hasattr(value, "dtype") and is_low_precision(value.dtype):
        raise TypeError(
            f"{name} is {value.dtype}, too imprecise for a decay rate: 0.999 rounds to 1 in "
            "bfloat16. Pass a float, or give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
        )
    # A traced 1 is treated as a rate below 1 that was rounded to float32.
    is_traced = isinstance(value, jax.core.Tracer)
    return validate_scalar(
        name, value, "in [0, 1)", lambda x: (x >= 0) & (x <= 1 if is_traced else x < 1)
    )


def drop_if_zero(value: ScalarOrSchedule | None) -> ScalarOrSchedule | None:
    """Return None if `value` is statically 0, so that its term can be omitted."""
    return None if isinstance(value, float) and value == 0 else value


def validate_bool(name: str, value: Scalar) -> bool:
    """Return `value` as a bool. It selects a formula, so it cannot be traced."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _assert_not_traced(name: str, value: object) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is static and cannot be traced. Pass a Python int; with "
            f"optax.inject_hyperparams, add static_args='{name}'."
        )


def validate_int(name: str, value: Scalar, minimum: int = 1) -> int:
    """Return `value` as a static int of at least `minimum`."""
    _assert_not_traced(name, value)
    description = f"an integer >= {minimum}"
    return int(validate_scalar(name, value, description, lambda x: x >= minimum and x % 1 == 0))


def validate_float_dtype(name: str, value: DTypeLike | None) -> np.dtype | None:
    if value is None:
        return None
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} must be a dtype, but is an array. optax.inject_hyperparams treats a dtype as "
            "a schedule unless it is named in static_args."
        )
    try:
        if jnp.issubdtype(np.dtype(value), jnp.floating):
            return np.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be a floating-point dtype or None, but is {value!r}.")


def convert_to_python(value: Any, name: str = "") -> Any:
    """Copy a rule or a field of one, converting each untraced number to a Python number."""
    if isinstance(value, PyTreeDataclass):
        copied = copy.copy(value)
        for field_name, field in classify_fields(type(value)).items():
            field_value = getattr(value, field_name)
            if field.unresolved_name and any(
                map(_is_discrete, jax.tree.leaves(field_value, _is_pytree_dataclass))
            ):
                raise TypeError(
                    f"Cannot infer whether {type(value).__name__}.{field_name} = {field_value!r} "
                    f"is static: {field.unresolved_name!r} in its annotation is not defined at run "
                    "time. Define it at module level, or annotate the field `int` (static) or "
                    "`float` (traced)."
                )
            convert = _convert_static_value if field.is_static else convert_to_python
            path = f"{name}.{field_name}" if name else field_name
            vars(copied)[field_name] = convert(field_value, path)
        return copied

    def convert_leaf(x: Any) -> Any:
        if isinstance(x, PyTreeDataclass):
            return convert_to_python(x, name)
        if isinstance(x, jax.core.Tracer) and not x.ndim:
            return x
        return validate_scalar(name, x, "not NaN", lambda x: x == x)

    return jax.tree.map(convert_leaf, value, is_leaf=_is_pytree_dataclass)


def _is_pytree_dataclass(node: object) -> bool:
    return isinstance(node, PyTreeDataclass)


def _is_discrete(leaf: object) -> bool:
    return isinstance(leaf, int | str | np.integer)


def _convert_static_value(value: object, name: str) -> object:
    _assert_not_traced(name, value)
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return tuple(_convert_static_value(x, name) for x in value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _convert_static_value(value.tolist(), name)
    return value


class Schedule(PyTreeDataclass):
    """Wraps a function of the step count as a static field, so that `jit` does not trace it."""

    function: Callable[[jax.Array], Scalar] = static()

    def __call__(self, count: jax.Array) -> Scalar:
        return self.function(count)


def _validate_schedulable(
    name: str, value: ScalarOrSchedule, validate: Callable[[str, Scalar], Scalar]
) -> ScalarOrSchedule:
    if callable(value):
        return value if isinstance(value, PyTreeDataclass) else Schedule(value)
    return validate(name, value)


def validate_learning_rate(name: str, value: ScalarOrSchedule) -> ScalarOrSchedule:
    return _validate_schedulable(name, value, validate_finite)


def validate_weight_decay(name: str, value: ScalarOrSchedule | None) -> ScalarOrSchedule | None:
    return None if value is None else _validate_schedulable(name, value, validate_non_negative)


def evaluate_schedule(name: str, schedule: ScalarOrSchedule, count: jax.Array) -> Scalar:
    """Return `schedule(count)`, or `schedule` itself if it is a constant."""
    if not callable(schedule):
        return schedule
    value = schedule(count)
    is_scalar_array = isinstance(value, jax.Array) and not value.ndim
    return value if is_scalar_array else validate_finite(name, value)
