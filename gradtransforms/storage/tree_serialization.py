"""A tree's structure as JSON, since checkpoints hold no pickle."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtransforms.execution.state_store import RunStateStore, StackedRunState
from gradtransforms.study.state import StudyState
from gradtransforms.training.tree_spec import TreeSpec

type Description = list[Any] | None
"""A node's kind, then its children or, for a leaf, its index and type."""
type Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class SerializedTreeSpec:
    """Replaces a `TreeSpec` in a loaded study. Unknown containers have become dicts."""

    description: Description
    template: TreeSpec | None = None
    """Containers that the user provided, which take the leaves by their paths."""

    @classmethod
    def from_spec(cls, spec: "TreeSpec | SerializedTreeSpec") -> "SerializedTreeSpec":
        if isinstance(spec, SerializedTreeSpec):
            return cls(spec.description)
        leaves = [
            _Leaf(["array", i, x.dtype.name] if impl is None else ["key", i, str(impl)])
            for i, (x, impl) in enumerate(zip(spec.types, spec.key_impls))
        ]
        return cls(_describe_tree(spec.fill_leaves(leaves, with_static=False)))

    def unflatten_tree(self, arrays: Sequence[Any]) -> Any:
        if self.template is None:
            return _build_tree(self.description, arrays)
        leaves, paths = self.get_leaves(), self.from_spec(self.template).get_leaves()
        return self.template.fill_leaves([_build_tree(leaves[path], arrays) for path in paths])

    def get_leaves(self) -> dict[Path, list[Any]]:
        """Return each leaf's description by its path, in the original tree's order."""
        return dict(_iter_leaves(self.description, ()))


def _iter_leaves(description: Description, path: Path) -> Iterator[tuple[Path, list[Any]]]:
    kind, *parts = description or ["list"]
    if kind in ("array", "key"):
        yield path, [kind, *parts]
        return
    for name, child in parts if kind == "dict" else enumerate(parts):
        yield from _iter_leaves(child, (*path, str(name)))


@dataclasses.dataclass
class _Leaf:
    description: list[Any]


def _describe_tree(tree: Any) -> Description:
    if tree is None or isinstance(tree, _Leaf):
        return None if tree is None else tree.description
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if type(tree) in (list, tuple):
        return [type(tree).__name__, *(_describe_tree(child) for _, child in children)]
    return ["dict", *([_get_key_name(key), _describe_tree(child)] for (key,), child in children)]


def _get_key_name(key: Any) -> str | int:
    name = getattr(key, "key", None)
    return name if isinstance(name, str | int) else jax.tree_util.keystr((key,), simple=True)


def _build_tree(description: Description, arrays: Sequence[Any]) -> Any:
    if description is None:
        return None
    kind, *parts = description
    if kind == "array":
        x = arrays[parts[0]]
        return x.astype(jnp.dtype(parts[1])) if parts[1:] else x
    if kind == "key":
        return jax.random.wrap_key_data(arrays[parts[0]], impl=parts[1])
    if kind == "dict":
        return {name: _build_tree(child, arrays) for name, child in parts}
    return {"list": list, "tuple": tuple}[kind](_build_tree(child, arrays) for child in parts)


def serialize_specs(state: StudyState) -> StudyState:
    """Return a state whose trees hold none of the user's objects."""

    def serialize_states(states: StackedRunState) -> StackedRunState:
        specs: Any = {name: SerializedTreeSpec.from_spec(x) for name, x in states.specs.items()}
        return dataclasses.replace(states, specs=specs)

    store = RunStateStore(map(serialize_states, state.retained_states.list_states()))
    return dataclasses.replace(state, retained_states=store)


def apply_template(state: StudyState, like: Any) -> StudyState:
    """Return a state whose models have the containers of `like`, where they fit."""
    best_run = int(state.table.get_scores().argmin()) * state.table.seed_count

    def convert_states(states: StackedRunState) -> StackedRunState:
        specs: Any = dict(states.specs)
        names = [x for x in specs if x != "opt_state" and specs[x].description is not None]
        differing = set()
        for name, tree in zip(names, like if len(names) > 1 else [like], strict=True):
            template = TreeSpec.from_tree(tree, "tree given as like")
            leaves = specs[name].get_leaves()
            stored = {path: _get_leaf_shape(x, states.arrays[name]) for path, x in leaves.items()}
            paths = SerializedTreeSpec.from_spec(template).get_leaves()
            expected = dict(zip(paths, (x.shape for x in template.types)))
            differing |= {"/".join(x) or "the root" for x, _ in stored.items() ^ expected.items()}
            specs[name] = dataclasses.replace(specs[name], template=template)
        if differing and best_run in states.runs:
            locations = ", ".join(sorted(differing)[:5])
            raise ValueError(f"like and the saved model differ in name or shape at {locations}.")
        return states if differing else dataclasses.replace(states, specs=specs)

    store = RunStateStore(map(convert_states, state.retained_states.list_states()))
    return dataclasses.replace(state, retained_states=store)


def _get_leaf_shape(leaf: list[Any], arrays: list[Any]) -> tuple[int, ...]:
    """Return a leaf's shape, without the axis of runs or that of a key's raw data."""
    return arrays[leaf[1]].shape[1 : -1 if leaf[0] == "key" else None]
