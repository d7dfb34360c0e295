"""Trees as lists of plain arrays, which can be batched, regrouped and stored."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.arrays import as_array, is_key
from gradtransforms.tracing.staging import read_ref

ROOT_PATH = "(the root)"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class TreeSpec:
    """All of a tree but its arrays' values. A key is flattened to raw data, a Ref to its value."""

    name: str
    structure: Any
    static_leaves: dict[int, Any]
    """The leaves that are not arrays, by index."""
    paths: list[str]
    types: list[jax.ShapeDtypeStruct]
    key_impls: list[Any]
    is_ref: list[bool]

    @classmethod
    def from_tree(cls, tree: Any, name: str) -> Self:
        is_ref = [isinstance(x, jax.Ref) for x in jax.tree.leaves(tree)]
        leaves, structure = jax.tree.flatten_with_path(tree)
        leaves, in_module = [(path, read_ref(x)) for path, x in leaves], _find_module_leaves(tree)
        static = {i: x for i, (_, x) in enumerate(leaves) if not _is_array(x, in_module[i])}
        dynamic = [pair for i, pair in enumerate(leaves) if i not in static]
        paths = [jax.tree_util.keystr(path) or ROOT_PATH for path, _ in dynamic]
        arrays: list[Any] = [
            x
            if isinstance(x, jax.ShapeDtypeStruct)
            else jnp.asarray(as_array(x, f"{path} of the {name}"))
            for path, (_, x) in zip(paths, dynamic)
        ]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        key_impls = [jax.random.key_impl(x) if is_key(x) else None for x in arrays]
        is_ref = [x for i, x in enumerate(is_ref) if i not in static]
        return cls(name, structure, static, paths, types, key_impls, is_ref)

    @functools.cached_property
    def has_static_data(self) -> bool:
        """Whether the tree is more than arrays in dicts, lists and tuples."""
        structures = [self.structure]
        for structure in structures:
            structures += structure.children()
        kinds = {data[0] for x in structures if (data := x.node_data())}
        is_plain = all(issubclass(kind, dict | list | tuple | None) for kind in kinds)
        return bool(self.static_leaves) or not is_plain

    def flatten_tree(self, tree: Any, cast: bool = True, strict: bool = False) -> list[jax.Array]:
        """Flatten a tree of this spec. Unless `strict`, a leaf may have another precision."""
        structure: Any = jax.tree.structure(tree)
        if self.structure != structure and not (
            self.static_leaves
            and not strict
            and structure == jax.tree.structure(self.fill_leaves(self.types, with_static=False))
        ):
            raise TypeError(self._describe_structure_change(tree))
        leaves = list(map(read_ref, self.structure.flatten_up_to(tree)))
        for i, expected in self.static_leaves.items():
            actual = leaves[i]
            if not (actual is None or actual is expected) and (
                isinstance(actual, jax.Array) or actual != expected
            ):
                path = jax.tree_util.keystr(jax.tree.leaves_with_path(tree)[i][0])
                raise TypeError(
                    f"A step changes {expected!r} in the {self.name} at {path}. Only an array can "
                    "change."
                )
        dynamic = [jnp.asarray(x) for i, x in enumerate(leaves) if i not in self.static_leaves]
        arrays = []
        for path, x, expected in zip(self.paths, dynamic, self.types):
            is_lossy = any(
                jnp.issubdtype(x.dtype, kind) and not jnp.issubdtype(expected.dtype, kind)
                for kind in (jnp.inexact, jnp.complexfloating)
            )
            # A Python number takes the dtype of the array that it replaces.
            is_other_dtype = strict and x.dtype != expected.dtype and not x.weak_type
            if x.shape != expected.shape or is_lossy or is_other_dtype:
                raise TypeError(
                    f"A step changes the {self.name} at {path} from {expected.dtype}"
                    f"{list(expected.shape)} to {x.dtype}{list(x.shape)}. Start it as the latter."
                )
            if is_key(x):
                arrays.append(jax.random.key_data(x))
            else:
                arrays.append(x.astype(expected.dtype) if cast else x)
        return arrays

    def _describe_structure_change(self, tree: Any) -> str:
        before, after = map(_describe_nodes, (self.fill_leaves(self.types), tree))
        changes = [f"adds {path}" for path in after if path not in before]
        changes += [f"removes {path}" for path in before if path not in after]
        changes += [
            f"turns {path} from {before[path]!r:.100} into {node!r:.100}"
            for path, node in reversed(after.items())
            if before.get(path, node) != node
        ]
        return f"The {self.name} changed its structure: a step {changes[0]}."

    def promote_arrays(self, tree: Any) -> list[jax.Array]:
        """Flatten a tree of this spec, each leaf in the wider of its two dtypes."""
        with jax.numpy_dtype_promotion("standard"):
            return [
                x if is_key(expected) else x.astype(jnp.result_type(expected.dtype, x))
                for x, expected in zip(self.flatten_tree(tree, cast=False), self.types)
            ]

    def with_dtypes(self, arrays: Sequence[Any] | None) -> Self:
        """Return a copy whose arrays have the dtypes of `arrays`, unless that is None."""
        pairs = zip(self.types, arrays or self.types)
        types = [old if is_key(old) else old.update(dtype=x.dtype) for old, x in pairs]
        return dataclasses.replace(self, types=types)

    def unflatten_tree(self, arrays: Sequence[Any], cast: bool = True) -> Any:
        leaves = self._wrap_keys(arrays)
        return self.fill_leaves(self._wrap_refs(self._cast_leaves(leaves) if cast else leaves))

    def unflatten_dynamic(self, arrays: Sequence[Any]) -> Any:
        """Return what an optimizer sees: the arrays as they are, and None for static leaves."""
        return self.fill_leaves(self._wrap_keys(arrays), with_static=False)

    def merge_static_leaves(self, dynamic_tree: Any) -> Any:
        leaves = enumerate(self.structure.flatten_up_to(dynamic_tree))
        arrays = self._cast_leaves([x for i, x in leaves if i not in self.static_leaves])
        return self.fill_leaves(self._wrap_refs(arrays))

    def fill_leaves(self, dynamic_leaves: Sequence[Any], with_static: bool = True) -> Any:
        static = self.static_leaves if with_static else dict.fromkeys(self.static_leaves)
        dynamic, indices = iter(dynamic_leaves), range(self.structure.num_leaves)
        return self.structure.unflatten(
            [static[i] if i in static else next(dynamic) for i in indices]
        )

    def _cast_leaves(self, leaves: Sequence[Any]) -> list[Any]:
        return [x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in zip(leaves, self.types)]

    def _wrap_refs(self, leaves: Sequence[Any]) -> list[Any]:
        return [
            jax.new_ref(x) if is_ref and not isinstance(x, jax.Ref) else x
            for x, is_ref in zip(leaves, self.is_ref)
        ]

    def _wrap_keys(self, arrays: Sequence[Any]) -> list[Any]:
        return [
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(arrays, self.key_impls, strict=True)
        ]


def _describe_nodes(tree: Any, path: str = "") -> dict[str, Any]:
    """Return the type and the static data of every node, by path, parents first."""
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    node_data = structure.node_data()  # type: ignore[attr-defined]
    nodes = {path or ROOT_PATH: node_data or "an array"}
    for key, child in children if node_data else ():
        nodes |= _describe_nodes(child, path + jax.tree_util.keystr(key))
    return nodes


def _is_array(leaf: Any, in_module: bool) -> bool:
    """A Python number counts, except inside a module, where it is one such as a dropout rate."""
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return not (in_module and isinstance(leaf, np.float64))
    return isinstance(leaf, int | float | complex) and not in_module


def _find_module_leaves(tree: Any) -> list[bool]:
    """Return whether each leaf lies within an Equinox module or another callable container."""

    def is_module(node: Any) -> bool:
        return callable(node) or any(x.__module__.startswith("equinox") for x in type(node).__mro__)

    parts = jax.tree.leaves(tree, is_leaf=is_module)
    return [is_module(part) for part in parts for _ in jax.tree.leaves(part)]
