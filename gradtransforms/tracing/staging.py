"""Traces one run's function to a jaxpr that many runs can share, under `vmap` and in threads."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

_reserved_axis = contextvars.ContextVar[str | None]("reserved_axis", default=None)


@contextlib.contextmanager
def reserve_mesh_axis(name: str | None) -> Iterator[None]:
    """Trace for a later `vmap` over this axis of the explicit mesh."""
    token = _reserved_axis.set(name)
    try:
        yield
    finally:
        _reserved_axis.reset(token)


def make_jaxpr(function: Callable[..., Any], *examples: Any) -> tuple[Any, Any]:
    """Return the closed jaxpr of `function`, and the types of its result.

    Raises if `function` writes to a Ref that it closes over.
    """
    results: list[Any] = []

    def trace_function(_: Any = None) -> None:
        # A new function each time, or JAX would reuse a trace whose closure has since changed.
        results.extend(jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples))

    if (axis := _reserved_axis.get()) is None:
        trace_function()
    else:
        # `shard_map` makes every axis manual, except those of a `vmap` around its Python call.
        mesh = jax.sharding.get_abstract_mesh()
        sharding = jax.NamedSharding(mesh, jax.P(axis))
        runs = jax.ShapeDtypeStruct((mesh.shape[axis],), bool, sharding=sharding)
        jax.eval_shape(jax.vmap(trace_function), runs)
    closed, output = results
    if written := _find_written_refs(closed):
        raise ValueError(
            f"A function writes to a jax.Ref of {written[0].dtype}{list(written[0].shape)} that it "
            "closes over, so all runs would share it, or that is among its parameters, which only "
            "the optimizer updates. Create the Ref in init, as part of the task's `state` or the "
            "Algorithm's train_state."
        )
    return closed, output


def _find_written_refs(closed: Any) -> list[Any]:
    """Return the constants of a closed jaxpr on which it has any effect but a read."""
    effects = [x for x in closed.effects if type(x).__name__ != "ReadEffect"]
    written = [getattr(effect, "input", None) for effect in effects]
    return [x for variable, x in zip(closed.jaxpr.constvars, closed.consts) if variable in written]


def read_ref(x: Any) -> Any:
    """Return the current value of a `jax.Ref`, and anything else as it is."""
    return x[...] if isinstance(x, jax.Ref) else x


def restore_refs(function: Callable[..., Any], constants: Sequence[Any]) -> Callable[..., Any]:
    """Let `function(constants, ...)` take the value of each Ref among `constants`.

    A call would donate a Ref's buffer, while other threads read it.
    """
    is_ref = [isinstance(x, jax.Ref) for x in constants]

    @functools.wraps(function)
    def call_with_refs(values: Sequence[Any], *arguments: Any) -> Any:
        return function([jax.new_ref(x) if y else x for x, y in zip(values, is_ref)], *arguments)

    return call_with_refs if any(is_ref) else function
