"""Optimizer state: a NamedTuple of trees, with one field for each of a rule's slots."""

import collections
import functools
from typing import Any

import chex

type State = Any
"""A NamedTuple whose class is created at run time, so type checkers cannot know its fields."""


@functools.cache
def _get_state_type(fields: tuple[str, ...]) -> Any:
    def reduce_state(state: State) -> tuple[object, ...]:
        return make_state, (state._asdict(),)

    state_type = collections.namedtuple("State", fields)  # type: ignore[misc]
    state_type.__reduce__ = reduce_state  # type: ignore[assignment, method-assign]
    return state_type


def make_state(fields: dict[str, chex.ArrayTree]) -> State:
    """Build a state. Users' pickles name this function, so its name and module must stay."""
    return _get_state_type(tuple(fields))(**fields)


def is_state(node: object) -> bool:
    return hasattr(node, "_fields") and type(node) is _get_state_type(node._fields)
