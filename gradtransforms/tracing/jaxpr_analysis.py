"""Everything that reads JAX's traced programs. `tests/tracing` detects changes in JAX."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from gradtransforms.core.precision import is_low_precision
from gradtransforms.data.arrays import compute_checksum, count_bytes
from gradtransforms.data.sources import apply_sharding_constraint
from gradtransforms.tracing.flat_jaxpr import FlatJaxpr
from gradtransforms.tracing.staging import make_jaxpr, read_ref

INDEX = jax.ShapeDtypeStruct((), np.int32)
_FACTORIZATIONS = {
    "cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "qr",
    "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve",
}  # fmt: skip
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class TracedFunction:
    """A traced function. The arrays that it closed over are passed as its first argument."""

    def __init__(
        self, function: Callable[..., Any], *examples: Any, drops_dead_code: bool = False
    ) -> None:
        examples = jax.tree.map(_add_explicit_mesh, examples)
        closed, self.output = make_jaxpr(function, *examples)
        if _needs_inlining(closed.jaxpr):
            inlined = lambda *x: _evaluate_inlined(closed, jax.tree.leaves(x))  # noqa: B023, E731
            closed, _ = make_jaxpr(inlined, *examples)
        self.examples, self.constants, self._jaxpr = examples, list(closed.consts), closed.jaxpr
        if drops_dead_code:
            self._jaxpr, self.constants = _drop_dead_code(self._jaxpr, self.constants)
        equations = list(_iter_equations(self._jaxpr))
        self._primitive_names = [equation.primitive.name for equation, _ in equations]
        self.primitives = set(self._primitive_names)
        self.operation_count = len(equations)
        drawing = [e for e, _ in equations if e.primitive.name.startswith("random_")]
        kinds = {str(e.invars[0].aval.dtype) for e in drawing}
        self.uses_rbg_prng = any("rbg" in kind for kind in kinds)
        """Whether it uses random keys of a kind that `vmap` does not keep independent."""
        dtypes = {getattr(v.aval, "dtype", None) for e, _ in equations for v in e.outvars}
        self.uses_low_precision = any(x is not None and is_low_precision(x) for x in dtypes)
        sizes = [count_bytes([v.aval for v in equation.outvars]) for equation, _ in equations]
        self.intermediate_bytes = sum(sizes)
        """The bytes of all intermediate values: a bound on memory."""
        self.bytes_accessed = sum(size * repeats for size, (_, repeats) in zip(sizes, equations))
        """The same with each pass of a loop counted: a measure of work."""

    def __call__(self, constants: Sequence[Any], *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self._jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.output), results)

    def flatten_jaxpr(self) -> FlatJaxpr:
        return FlatJaxpr.from_jaxpr(self._jaxpr, self.constants)

    @property
    def is_random(self) -> bool:
        return any(name.startswith(("random_", "threefry", "rng_")) for name in self.primitives)

    @property
    def convolves(self) -> bool:
        return "conv_general_dilated" in self.primitives

    @functools.cached_property
    def has_factorization(self) -> bool:
        """Whether `vmap` would hand a CPU a batch of matrices to factorize."""
        return _has_factorization(self._jaxpr)

    @property
    def multiplies_matrices(self) -> bool:
        return "dot_general" in self.primitives

    def has_shard_map_without(self, axis_name: str) -> bool:
        """Whether a `shard_map` leaves this axis of the mesh to the compiler."""
        return any(
            axis_name not in equation.params.get("newly_manual_axes", [axis_name])
            for part in _iter_subjaxprs(self._jaxpr)
            for equation in part.eqns
        )

    def get_argument_usage(self) -> Any:
        """How each argument is used, in the structure of the examples."""
        readers: dict[Any, list[Any]] = {v: [] for v in self._jaxpr.invars}
        for equation in self._jaxpr.eqns:
            for v in equation.invars:
                if not isinstance(v, Literal) and v in readers:
                    readers[v].append(equation)
        returned = {v for v in self._jaxpr.outvars if not isinstance(v, Literal)}
        uses = [
            ArgumentUsage(
                bool(items) or v in returned, v not in returned and all(map(_is_exact, items))
            )
            for v, items in readers.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self.examples), uses)

    def find_used_inputs(self, used_outputs: bool | list[bool]) -> list[bool]:
        """Return whether these flat outputs depend on each flat input."""
        if isinstance(used_outputs, bool):
            used_outputs = [used_outputs] * len(self._jaxpr.outvars)
        return partial_eval.dce_jaxpr_consts(self._jaxpr, used_outputs)[2]

    def list_scalars(self) -> list[Any]:
        return _list_scalars(self._jaxpr)

    def matches_trace(self, other: "TracedFunction") -> bool:
        """Whether two traces of one function do the same operations on the same numbers."""
        first, second = ([*x.constants, *collect_nested_constants(x._jaxpr)] for x in (self, other))
        return (
            (self._primitive_names, len(first)) == (other._primitive_names, len(second))
            and compute_checksum(self.list_scalars()) == compute_checksum(other.list_scalars())
            and all(map(are_arrays_equal, first, second))
        )

    def compute_fingerprint(self) -> int:
        """A checksum of the program and its data, the same in every process of one installation."""
        text = re.sub(r" at 0x\w+| at \S+:\d+", "", str(self._jaxpr))
        numbers = [*self.constants, *collect_nested_constants(self._jaxpr), *self.list_scalars()]
        return zlib.crc32(text.encode(), compute_checksum(list(map(read_ref, numbers))))


@dataclasses.dataclass(frozen=True)
class ArgumentUsage:
    is_read: bool
    is_exact: bool
    """Whether an integer is only compared or made a float, and so cannot overflow or truncate."""


def _is_exact(equation: Any) -> bool:
    name = equation.primitive.name
    to_float = name == "convert_element_type" and equation.outvars[0].aval.dtype.kind in "fV"
    return to_float or name in _COMPARISONS


def are_arrays_equal(a: Any, b: Any) -> bool:
    if a is b or (np.shape(a), a.dtype) != (np.shape(b), b.dtype):
        return a is b
    a, b = read_ref(a), read_ref(b)
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return compute_checksum(a) == compute_checksum(b)
    a, b = np.asarray(a), np.asarray(b)
    if a.__array_interface__ == b.__array_interface__:
        return True
    return a.flat[:8].tobytes() == b.flat[:8].tobytes() and a.tobytes() == b.tobytes()


def _iter_subjaxprs(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr and all those inside it."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _iter_subjaxprs(inner)


def _list_literals(jaxpr: Any) -> list[Any]:
    used = [*jaxpr.outvars, *(v for equation in jaxpr.eqns for v in equation.invars)]
    return [v.val for v in used if isinstance(v, Literal)]


def collect_nested_constants(jaxpr: Any) -> list[Any]:
    """The arrays that a program holds itself, such as those that an inner `jit` closed over."""
    items = []
    for part in _iter_subjaxprs(jaxpr):
        items += [x for x in _list_literals(part) if getattr(x, "ndim", 0)]
        for equation in part.eqns:
            for value in equation.params.values():
                for inner in value if isinstance(value, tuple) else (value,):
                    items += inner.consts if isinstance(inner, ClosedJaxpr) else []
    # Equinox's primitives keep jaxprs with tracers attached, and get the values as operands.
    return [x for x in items if not isinstance(x, jax.core.Tracer)]


def _list_scalars(jaxpr: Any) -> list[Any]:
    return [x for part in _iter_subjaxprs(jaxpr) for x in _list_literals(part) if not np.ndim(x)]


def list_nested_scalars(equation: Any) -> np.ndarray:
    """Return the scalar literals inside an equation's bodies, such as that of a loop."""
    bodies = jax.extend.core.jaxprs_in_params(equation.params)
    return np.array([x for body in bodies for x in _list_scalars(body)], complex)


def _has_factorization(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        for_each_platform = zip(equation.params.get("branches_platforms") or (), inner)
        on_cpu = [part for platforms, part in for_each_platform if "cpu" in (platforms or ())]
        if name == "custom_vmap_call":  # as ours are, which loop over a batch
            continue
        if name in _FACTORIZATIONS or any(map(_has_factorization, on_cpu or inner)):
            return True
    return False


def _drop_dead_code(jaxpr: Any, constants: list[Any]) -> tuple[Any, list[Any]]:
    used_outputs = [True] * len(jaxpr.outvars)
    jaxpr, _, _ = partial_eval.dce_jaxpr_consts(jaxpr, used_outputs, instantiate=True)
    return jaxpr, constants


def _add_explicit_mesh(x: Any) -> Any:
    """Give an example with no sharding the explicit mesh, which its type must name."""
    mesh, sharding = jax.sharding.get_abstract_mesh(), getattr(x, "sharding", None)
    if not mesh.explicit_axes or (isinstance(sharding, NamedSharding) and not sharding.mesh.empty):
        return x
    return x.update(sharding=NamedSharding(mesh, PartitionSpec()))


def _is_mesh_transfer(equation: Any) -> bool:
    """Whether this is a `device_put` onto a mesh.

    On an automatic one `jit` would ignore it, and on an explicit one `vmap` would shift its axes.
    """
    targets = equation.params["devices"] if equation.primitive.name == "device_put" else ()
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return any(isinstance(x, NamedSharding) and (explicit or x.mesh.auto_axes) for x in targets)


def _needs_inlining(jaxpr: Any) -> bool:
    shards = any(
        _is_mesh_transfer(equation) for part in _iter_subjaxprs(jaxpr) for equation in part.eqns
    )
    return shards or bool(collect_nested_constants(jaxpr))


def _evaluate_inlined(closed: Any, arguments: list[Any]) -> list[Any]:
    """Evaluate a jaxpr with each `jit` that closes over arrays inlined, which hoists them."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments]))

    def read_value(v: Any) -> Any:
        return v.val if isinstance(v, Literal) else values[v]

    for equation in jaxpr.eqns:
        inputs, primitive = list(map(read_value, equation.invars)), equation.primitive
        inner = equation.params["jaxpr"] if primitive.name == "jit" else None
        with equation.ctx.manager:
            if inner is not None and (inner.consts or _needs_inlining(inner.jaxpr)):
                outputs = list(
                    map(
                        _constrain_output,
                        _evaluate_inlined(inner, inputs),
                        equation.params["out_shardings"],
                    )
                )
            elif _is_mesh_transfer(equation):
                outputs = list(map(_constrain_output, inputs, equation.params["devices"]))
            else:
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        values.update(zip(equation.outvars, outputs if primitive.multiple_results else [outputs]))
    return list(map(read_value, jaxpr.outvars))


def _constrain_output(x: Any, sharding: Any) -> Any:
    is_on_mesh = isinstance(sharding, NamedSharding) and not jax.sharding.get_abstract_mesh().empty
    return apply_sharding_constraint(x, sharding.spec) if is_on_mesh else x


def _iter_equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """The innermost equations, and how often each runs."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        passes = equation.params["length"] if name == "scan" else 1
        for part in inner:
            yield from _iter_equations(part, repeats * passes)
        if not inner or name.startswith(("scan", "scatter")):
            yield equation, repeats
