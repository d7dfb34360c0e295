"""Aligns gradients, state, parameters and per-leaf choices, with errors that name the leaf."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from gradtransforms.core.precision import get_dtype, is_inexact
from gradtransforms.core.pytree_dataclass import PyTreeDataclass, static
from gradtransforms.core.sparse import SparseRows

type Mask = chex.ArrayTree | Callable[[optax.Params], chex.ArrayTree]
"""A choice for each leaf: a prefix of the parameter tree, or a function that returns one."""


def _is_leaf(node: object) -> bool:
    return node is None or isinstance(node, SparseRows)


def flatten_tree(tree: chex.ArrayTree) -> tuple[list[Any], PyTreeDef]:
    """Flatten a tree of gradients, treating each `None` and `SparseRows` as a leaf."""
    return jax.tree.flatten(tree, is_leaf=_is_leaf)


def make_placeholder_tree(structure: PyTreeDef) -> chex.ArrayTree:
    return structure.unflatten([0] * structure.num_leaves)


def get_paths(tree: chex.ArrayTree) -> list[str]:
    entries = jax.tree.leaves_with_path(tree, is_leaf=_is_leaf)
    return [jax.tree_util.keystr(path) or "(the root)" for path, _ in entries]


def align_tree(
    structure: PyTreeDef, tree: chex.ArrayTree, name: str, source: str = "gradients"
) -> list[Any]:
    """Return the subtree of `tree` at each leaf of `structure`."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError:
        gradients = make_placeholder_tree(structure)
        unmatched = ", ".join(sorted(set(get_paths(gradients)) ^ set(get_paths(tree))))
        location = f"at {unmatched}" if unmatched else "in the type of a container"
        message = f"The {source} and the {name} differ in structure {location}."
        chex.assert_trees_all_equal_structs(gradients, tree, custom_message=message)
        raise


@contextlib.contextmanager
def add_leaf_error_context(path: str, shape: tuple[int, ...]) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the leaf's `path` and `shape`."""
    try:
        yield
    except ValueError as error:
        leaf_error = ValueError(f"At {path}, of shape {shape}: {error}")
        raise leaf_error.with_traceback(error.__traceback__) from None


def assert_compatible(gradient: jax.Array | SparseRows, target: Any, name: str, path: str) -> None:
    """Check a dense or sparse gradient against the parameter or state that it will change."""
    if not hasattr(target, "shape"):
        raise AssertionError(f"There is a gradient at {path}, but the {name} has no array there.")
    if not is_inexact(target.dtype):
        raise TypeError(
            f"The parameter at {path} is {target.dtype}, so a gradient cannot update it. Make it "
            "floating-point, or give it a gradient of None or float0."
        )
    if name == "parameter" and gradient.dtype.kind == "c":
        assert_complex(target, path)
    if isinstance(gradient, SparseRows):
        shape = (*(target.shape[:1] or (1,)), *gradient.row_shape)
    else:
        shape = gradient.shape
    if shape != target.shape:
        message = f"At {path} the gradient has shape {shape} and the {name} {target.shape}."
        chex.assert_shape(target, shape, custom_message=message)


def assert_complex(array: jax.Array, path: str) -> None:
    if array.dtype.kind != "c":
        raise TypeError(f"At {path} the gradient is complex but the parameter is real.")


# The zeros that a link returned for frozen leaves, by id. A dtype cannot mark them, since optax's
# links need floating-point updates. A chain runs in one trace, so the next link gets these objects.
_frozen_zeros: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def mark_absent(zeros: jax.Array) -> None:
    """Make `is_absent` true of this array object."""
    _frozen_zeros[id(zeros)] = zeros


def is_absent(gradient: object) -> bool:
    """Whether a leaf means "no gradient". Links convert `float0` to boolean zeros."""
    if gradient is None or id(gradient) in _frozen_zeros:
        return True
    return getattr(gradient, "dtype", None) in (jax.dtypes.float0, bool)


class LeafSelector(PyTreeDataclass):
    """Stores a `Mask` as static fields, and resolves it against a tree."""

    name: str
    function: Callable[[optax.Params], chex.ArrayTree] | None = static()
    structure: PyTreeDef | None = static()
    choices: tuple[object, ...] = static()

    @classmethod
    def from_choices(cls, name: str, source: Mask, choice_type: Any = ()) -> "LeafSelector":
        """Wrap `source`, whose leaves are booleans or instances of `choice_type`."""
        leaves, structure = jax.tree.flatten(source, is_leaf=lambda x: isinstance(x, choice_type))
        # An Equinox module full of booleans is callable, yet it is a tree and not a function.
        if callable(source) and all(map(callable, leaves)):
            return cls(name, source, None, ())
        for leaf in leaves:
            if not isinstance(leaf, choice_type) and (jnp.ndim(leaf) or leaf not in (False, True)):
                is_boolean = choice_type in ((), PyTreeDataclass)
                expected = "True or False" if is_boolean else f"a {choice_type.__name__}"
                raise TypeError(
                    f"{name} holds {leaf!r}, which is not a valid choice. Pass a tree like "
                    f"the parameters, with a choice such as {expected} at each branch or leaf."
                )
        choices = tuple(x if isinstance(x, choice_type) else bool(x) for x in leaves)
        return cls(name, None, structure, choices)

    def resolve_choices(self, tree: chex.ArrayTree, structure: PyTreeDef) -> list[Any]:
        """Return the choice at each leaf of `structure`. `function` is called with `tree`."""
        if self.function is not None:
            selector = LeafSelector.from_choices(self.name, self.function(tree), PyTreeDataclass)
            return selector.resolve_choices(tree, structure)
        assert self.structure is not None
        prefix = self.structure.unflatten(self.choices)
        # A `None` gradient may replace a subtree of `tree` that the prefix descends into.
        branches = flatten_tree(tree)[1]
        try:
            broadcast = jax.tree.map(
                lambda choice, subtree: jax.tree.map(lambda _: choice, subtree),
                prefix,
                make_placeholder_tree(branches),
                is_leaf=lambda x: x is None or isinstance(x, PyTreeDataclass),
            )
        except ValueError as error:
            raise ValueError(f"{self.name} does not match the parameters: {error}") from None
        return structure.flatten_up_to(broadcast)


def apply_updates(params: optax.Params, updates: optax.Updates) -> optax.Params:
    """Add dense and `SparseRows` updates to the parameters, keeping each one's dtype.

    A leaf whose update is `None` is unchanged, and one of the wrong shape is an error.

    >>> params = {"table": jnp.zeros(3), "bias": jnp.zeros(())}
    >>> updates = {"table": gt.SparseRows([1], [2.0]), "bias": 1.0}
    >>> gt.apply_updates(params, updates)["table"].tolist()
    [0.0, 2.0, 0.0]
    """

    def add_update(param: Any, update: Any, path: str) -> Any:
        if is_absent(update) or (param is not None and _are_both_integer(param, update)):
            return param
        param = param if param is None else jnp.asarray(param)
        if isinstance(update, SparseRows):
            assert_compatible(update, param, "parameter", path)
            return param + update
        assert_compatible(jnp.asarray(update), param, "parameter", path)
        with jax.numpy_dtype_promotion("standard"):
            return (param + update).astype(param.dtype)

    leaves, structure = flatten_tree(updates)
    aligned = align_tree(structure, params, "parameters", "updates")
    return structure.unflatten(map(add_update, aligned, leaves, get_paths(updates)))


def _are_both_integer(param: object, update: object) -> bool:
    """Whether `update` is the zero that an optimizer returns for an integer or boolean leaf."""
    return not is_inexact(get_dtype(param)) and not is_inexact(get_dtype(update))
