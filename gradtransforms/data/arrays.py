"""Converts data in any common format to a tree of arrays, without changing a value."""

import dataclasses
import types
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

_TRAINING_PREFIX = "training data"


@jax.tree_util.register_pytree_node_class
class NonNumericField:
    """A placeholder for a non-numeric field, such as text. Any use of it raises `TypeError`."""

    def __init__(self, path: str) -> None:
        self.path = path

    def raise_type_error(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"The data at {self.path} is not rows of numbers, so JAX cannot read it.")

    __array__ = __bool__ = __eq__ = __getitem__ = __iter__ = __len__ = __ne__ = raise_type_error

    def __repr__(self) -> str:
        return f"<the data at {self.path}, which is not numbers>"

    def tree_flatten(self) -> tuple[tuple[()], str]:
        return (), self.path

    @classmethod
    def tree_unflatten(cls, path: str, _: Any) -> "NonNumericField":
        return cls(path)


class AttrDict(dict[Any, Any]):
    """Replaces a container that JAX has not registered. It is read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no field `{name}`, only {list(self)}.")
        return self[name]


jax.tree_util.register_pytree_with_keys(
    AttrDict,
    lambda fields: ([(jax.tree_util.DictKey(k), x) for k, x in fields.items()], tuple(fields)),
    lambda names, values: AttrDict(zip(names, values)),
)


type ColumnNames = dict[str, list[Any]]
"""The column names of each data frame, by its path in a batch."""


def as_arrays(tree: Any, column_names: ColumnNames, parent_path: str = "") -> Any:
    """Convert leaves to arrays. A list of numbers, or a nested list of equal rows, is one array.

    Frames take the column order of `column_names`, to which new frames are added.
    """

    def is_leaf(node: Any) -> bool:
        if type(node) is tuple:  # a loader yields a batch of strings as a tuple
            return bool(node) and all(isinstance(x, str | bytes) for x in node)
        is_root = node is tree and not parent_path
        return isinstance(node, list) and _is_one_array(node, is_root)

    def convert(path: Any, x: Any) -> Any:
        location = parent_path + jax.tree_util.keystr(path)
        if dataclasses.is_dataclass(x):
            x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        elif isinstance(x, types.SimpleNamespace):
            x = vars(x)
        if isinstance(x, Mapping):
            return AttrDict(
                {k: as_arrays(child, column_names, f"{location}[{k!r}]") for k, child in x.items()}
            )
        if hasattr(x, "columns"):
            matrix = _frame_to_matrix(x, location or "(the root)")
            return align_columns(matrix, list(x.columns), location, column_names)
        return as_array(x, location or "(the root)")

    return jax.tree.map_with_path(convert, tree, is_leaf=is_leaf)


def _is_one_array(items: list[Any], is_root: bool) -> bool:
    if any(isinstance(x, Mapping) for x in items):
        return False
    if not any(getattr(x, "ndim", 0) for x in items):
        return True
    array_types = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in items}
    return len(array_types) == 1 and not is_root


def as_array(x: Any, path: str) -> Any:
    if isinstance(x, jax.Array):
        return x
    if hasattr(x, "columns"):
        return _frame_to_matrix(x, path)
    is_masked = _has_masked_entries(x)
    declared_kind = getattr(getattr(x, "dtype", None), "kind", None)
    try:
        x = np.asarray(x)
    except ValueError:  # rows of unequal length
        return NonNumericField(path)
    is_numeric = (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool) and x.dtype.kind != "m"
    if is_masked and (is_numeric or declared_kind == "b"):
        raise ValueError(f"The data at {path} has masked entries. Fill them, or drop their rows.")
    if not is_numeric:
        return NonNumericField(path)
    canonical_dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if x.dtype.kind in "iu" and canonical_dtype != x.dtype and x.size:
        limits = np.iinfo(canonical_dtype)
        if x.min() < limits.min or x.max() > limits.max:
            raise ValueError(
                f"The data at {path} holds integers too large for 32 bits. Enable jax_enable_x64."
            )
    return x


def _has_masked_entries(x: Any) -> bool:
    """Whether NumPy, pandas, Polars or Arrow marks an entry as missing, other than by NaN."""
    if hasattr(x, "isna"):
        return not isinstance(x.dtype, np.dtype) and bool(x.isna().any())
    if hasattr(x, "null_count"):
        return bool(x.null_count() if callable(x.null_count) else x.null_count)
    return any(map(np.ma.is_masked, x if isinstance(x, list) else [x]))


def as_training_columns(column_names: ColumnNames) -> ColumnNames:
    """Mark the training data's frames, which a validation frame matches at any path."""
    return column_names | {_TRAINING_PREFIX + path: x for path, x in column_names.items()}


def align_columns(matrix: Any, names: list[Any], path: str, column_names: ColumnNames) -> Any:
    """Return `matrix` with its columns in the order of the first frame that had these `names`."""
    training_frames = (x for key, x in column_names.items() if key.startswith(_TRAINING_PREFIX))
    matches = (x for x in training_frames if set(x) == set(names))
    expected = column_names.setdefault(path, next(matches, names))
    if names == expected:
        return matrix
    if set(names) != set(expected) or not len(names) == len(expected) == len(set(names)):
        raise ValueError(
            f"The frame at {path or '(the root)'} has the columns {names}, but an earlier batch or "
            f"the training data has {expected}. Give them the same names, or pass arrays."
        )
    return matrix[:, np.array([names.index(name) for name in expected])]


def describe_non_finite_cell(
    batch: Any, column_names: ColumnNames, rows: np.ndarray | None = None
) -> str | None:
    """Return the value and location of the first NaN or infinity in `rows` of a batch."""
    for path, x in jax.tree.leaves_with_path(batch):
        if not jnp.issubdtype(x.dtype, jnp.inexact) or not getattr(x, "is_fully_addressable", True):
            continue
        values = np.atleast_1d(np.asarray(x) if rows is None else np.asarray(x)[rows])
        if (is_finite := np.isfinite(values)).all():
            continue
        row, *indices = map(int, index := np.unravel_index(is_finite.argmin(), values.shape))
        location = f"row {row if rows is None else rows[row]}"
        if (name := jax.tree_util.keystr(path)) in column_names and len(indices) == 1:
            location += f", column {column_names[name][indices[0]]!r}"
        elif indices:
            location += f", column {indices[0]}" if len(indices) == 1 else f", index {indices}"
        return f"{values[index]} at {name + ', ' if name else ''}{location}"
    return None


def _frame_to_matrix(frame: Any, path: str) -> np.ndarray:
    """Return a data frame as one matrix, in a dtype that represents every column."""
    pairs = frame.items() if hasattr(frame, "items") else zip(frame.columns, frame)
    columns = [(name, as_array(x, f"{path}, column {name!r},")) for name, x in pairs]
    for _, x in columns:
        if isinstance(x, NonNumericField):
            raise TypeError(f"The data at {x.path} is not rows of numbers. Encode it or drop it.")
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(x.dtype for _, x in columns)))
    for name, x in columns:
        if x.dtype.kind in "iu" and (x.astype(dtype) != x).any():
            raise ValueError(
                f"The data at {path}, column {name!r}, holds integers too large for {dtype}, which "
                "the other columns need. Pass that column as an array of its own."
            )
    return np.stack([x for _, x in columns], axis=1, dtype=dtype, casting="unsafe")


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def get_array_types(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def remove_first_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


def count_bytes(tree: Any) -> int:
    """Return the size in bytes of a tree of arrays or `ShapeDtypeStruct`s."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def compute_checksum(tree: Any) -> int:
    total = 1
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.Array):
            x = jax.random.key_data(x) if is_key(x) else x
            x = x if x.is_fully_addressable else sum_bits(x)
        total = zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, total)
    return total


@jax.jit
def sum_bits(x: jax.Array) -> jax.Array:
    """Return a checksum that does not gather a sharded array and does not depend on the mesh."""
    if jnp.iscomplexobj(x):
        return sum_bits(x.real) + sum_bits(x.imag)
    words = x if x.dtype == bool else x.view(f"uint{8 * x.dtype.itemsize}")
    return jnp.sum(words, dtype=jnp.uint32)
