"""Frozen dataclasses that are pytrees, and that compare and hash by their fields."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax

from gradtransforms.core.annotations import classify_fields


def static(**options: Any) -> Any:
    """Declare a field that is part of the tree structure and is never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class PyTreeDataclass:
    """Base class that makes each subclass a frozen dataclass and a pytree.

    Fields annotated `bool`, `int` or `str`, with aliases, unions or sequences of these and None,
    or declared with `static()`, are part of the tree's structure. The others are its children.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

        @functools.cache
        def partition_fields() -> tuple[list[str], list[str]]:
            fields = classify_fields(cls)
            static_names = [name for name, field in fields.items() if field.is_static]
            return static_names, [name for name in fields if name not in static_names]

        def unflatten_instance(
            static_values: tuple[object, ...], children: Iterable[object]
        ) -> "PyTreeDataclass":
            # JAX rebuilds trees around placeholders, which a constructor's checks would reject.
            static_names, traced_names = partition_fields()
            instance = object.__new__(cls)
            vars(instance).update(zip(static_names + traced_names, (*static_values, *children)))
            return instance

        def flatten_instance(instance: object) -> tuple[list[Any], tuple[object, ...]]:
            static_names, traced_names = partition_fields()
            fields = vars(instance)
            return [fields[x] for x in traced_names], tuple(fields[x] for x in static_names)

        def flatten_with_keys(instance: object) -> tuple[list[Any], tuple[object, ...]]:
            children, static_values = flatten_instance(instance)
            keys = map(jax.tree_util.GetAttrKey, partition_fields()[1])
            return list(zip(keys, children)), static_values

        jax.tree_util.register_pytree_with_keys(
            cls, flatten_with_keys, unflatten_instance, flatten_instance
        )

    def _make_key(self) -> tuple[object, ...]:
        leaves, structure = jax.tree.flatten(self)
        return structure, *(x if isinstance(x, int | float) else id(x) for x in leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyTreeDataclass) and self._make_key() == other._make_key()

    def __hash__(self) -> int:
        return hash(self._make_key())
