"""The arrays of one leaf in a step, their dtypes, and their validation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.core import slots, trees
from gradtransforms.core.precision import get_compute_dtype, is_inexact, is_low_precision
from gradtransforms.core.rounding import compute_rounding_residual, round_straight_through
from gradtransforms.core.rule import Rule, Slot, get_keyword_only_names
from gradtransforms.core.sparse import SparseRows

CONVERT_STATE_HINT = "To continue from optax's state or an earlier release's, use gt.convert_state."


class Leaf(NamedTuple):
    gradient: Any
    slots: tuple[Slot, ...]
    param: Any
    master: Any
    """The float32 copy of a 16-bit parameter."""

    @property
    def compute_dtype(self) -> np.dtype:
        arrays = jax.tree.leaves((self.param, self.slots))
        return get_compute_dtype(self.gradient.dtype, *(x.dtype for x in arrays))

    @property
    def update_dtype(self) -> np.dtype:
        """The gradient's dtype if it can represent every step of the weight, else a wider one."""
        dtype, compute_dtype = self.gradient.dtype, self.compute_dtype
        if not is_inexact(dtype) or (dtype.kind == "c") != (compute_dtype.kind == "c"):
            return compute_dtype
        if (param := self.param) is not None:
            return dtype if dtype == param.dtype else get_compute_dtype(dtype, param.dtype)
        # The weight may be float32, and then the update needs that range.
        if is_low_precision(dtype) and jnp.finfo(dtype).nexp < jnp.finfo(jnp.float32).nexp:
            return get_compute_dtype(dtype)
        return dtype

    @property
    def upcast_param(self) -> jax.Array:
        """The weight in `compute_dtype`, including the rounding residual of its master copy."""
        param = self.param.astype(self.compute_dtype)
        if is_low_precision(self.param.dtype):
            # Between two steps in one program, XLA may have skipped the rounding to 16 bits.
            param = round_straight_through(param, self.param.dtype)
        if self.master is None:
            return param
        return param + compute_rounding_residual(self.master, self.param.dtype)


def get_row_count(leaf: Leaf, rule: Rule) -> int | None:
    """Return the row count of a sparse gradient's table, or None if no array determines it."""
    if leaf.param is not None:
        return len(leaf.param)
    param_shaped = slots.get_param_shaped_slots(rule)
    arrays = (x for name, x in zip(rule.slots, leaf.slots) if name in param_shaped)
    return next((len(x) for x in arrays if getattr(x, "shape", ())), None)


def validate_leaf(leaf: Leaf, rule: Rule, has_decay: bool, path: str) -> None:
    """Raise unless the gradient, the parameter and the state have compatible shapes and dtypes."""
    gradient = leaf.gradient
    if leaf.param is None and "param" in get_keyword_only_names(rule.update):
        raise make_missing_params_error(type(rule).__name__)
    if has_decay or leaf.param is not None:
        trees.assert_compatible(gradient, leaf.param, "parameter", path)
    if leaf.master is not None:
        trees.assert_compatible(gradient, leaf.master, "state", path)
    if isinstance(gradient, SparseRows):
        row_count = get_row_count(leaf, rule)
        if row_count is None and leaf.slots and not rule.elementwise:
            raise make_row_count_error(path)
        shape = (row_count or 1, *gradient.row_shape)
    else:
        shape = gradient.shape
    with trees.add_leaf_error_context(path, shape):
        expected = slots.get_slot_shapes(rule, shape, gradient.dtype)
    for name, slot in zip(rule.slots, leaf.slots):
        _validate_slot(leaf, slot, expected[name], shape, f"state `{name}`", path)


def make_missing_params_error(name: str) -> ValueError:
    return ValueError(f"{name} needs the parameters: call update(grads, state, params).")


def make_row_count_error(path: str) -> ValueError:
    return ValueError(f"Pass params to update(): the size of the table at {path} is unknown.")


def _validate_slot(
    leaf: Leaf, slot: Slot, template: Slot, shape: tuple[int, ...], name: str, path: str
) -> None:
    if getattr(template, "shape", None) == shape and is_inexact(template.dtype):
        try:
            trees.assert_compatible(leaf.gradient, slot, name, path)
        except AssertionError as error:
            raise AssertionError(f"{error} {CONVERT_STATE_HINT}") from None
        if template.dtype.kind == "c":  # without `params`, only this shows that the weight is real
            trees.assert_complex(slot, path)
        return
    actual, expected = jax.tree.map(jnp.shape, (slot, template))
    if actual != expected:
        raise AssertionError(
            f"At {path} the gradient has shape {shape}, so the {name} should have {expected}, but "
            f"has {actual}. {CONVERT_STATE_HINT}"
        )
