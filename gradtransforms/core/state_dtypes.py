"""The dtype in which each slot is stored."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gradtransforms.core.precision import is_low_precision
from gradtransforms.core.pytree_dataclass import PyTreeDataclass, static
from gradtransforms.core.validation import validate_float_dtype


class StateDtypes(PyTreeDataclass):
    """The storage dtype of all moments, and the overrides for individual slots."""

    moments: np.dtype | None = static()
    slots: tuple[tuple[str, np.dtype], ...] = static()

    @classmethod
    def from_arguments(
        cls,
        slots: tuple[str, ...],
        state_dtype: DTypeLike | None,
        dtypes: Mapping[str, DTypeLike | None] | None,
    ) -> "StateDtypes":
        moments = validate_float_dtype("state_dtype", state_dtype)
        if moments is not None and jnp.finfo(moments).nexp < jnp.finfo(jnp.float32).nexp:
            raise ValueError(
                f"state_dtype cannot be {moments}, whose range is too small for squared "
                "gradients. Use jnp.bfloat16."
            )
        overrides = []
        for name, dtype in (dtypes or {}).items():
            if name not in slots:
                raise ValueError(f"dtypes names {name!r}, but the rule's slots are {slots}.")
            slot_dtype = validate_float_dtype(f"The dtype of `{name}`", dtype)
            if slot_dtype is not None:
                overrides.append((name, slot_dtype))
        return cls(moments, tuple(sorted(overrides)))

    @property
    def rounds_weights(self) -> bool:
        """Whether 16-bit weights are rounded stochastically, and so have no float32 copy."""
        return self.moments is not None and is_low_precision(self.moments)

    @property
    def rounds_slots(self) -> bool:
        return self.rounds_weights or any(is_low_precision(dtype) for _, dtype in self.slots)

    def cast_slot(self, name: str, value: ArrayLike, is_moment: bool) -> jax.Array:
        """Cast a slot's initial value into a new buffer, so that the state can be donated."""
        dtype = dict(self.slots).get(name, self.moments if is_moment else None)
        value_dtype = jnp.result_type(value)
        if dtype is None or not jnp.issubdtype(value_dtype, jnp.floating):
            dtype = value_dtype
        return jnp.array(value, jax.dtypes.canonicalize_dtype(dtype))
