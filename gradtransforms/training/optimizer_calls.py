"""Calls optimizers that need more than gradients: extra arguments, or lookahead's two weights."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtransforms.training.definitions import as_gradient_transformation
from gradtransforms.training.interface import upcast_tree

_PASSED_ON_REQUEST = "grad_fn", "obj_fn"
"""Opaque SAM and Sophia need these, and a line search refuses them."""


def init_optimizer(optimizer: Any, params: Any) -> Any:
    """Return the initial state. Lookahead accepts plain parameters, but logs that at each trace."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "passed to lookahead init" not in str(record.msg)

    (logger := logging.getLogger("absl")).addFilter(is_relevant)
    try:
        return as_gradient_transformation(optimizer).init(params)
    finally:
        logger.removeFilter(is_relevant)


def find_states[T](opt_state: Any, state_type: type[T]) -> list[T]:
    """Return the outermost nodes of `opt_state` that have type `state_type`."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def has_lookahead(opt_state: Any) -> bool:
    """Whether the optimizer of this state updates `LookaheadParams`."""
    return bool(find_states(opt_state, optax.LookaheadState))


def call_update(
    optimizer: Any, grads: Any, opt_state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """Call `update` with the `extra` arguments that it needs and accepts, as its errors tell.

    Its signature cannot tell, since a chain takes any arguments and passes them all to each link.
    """
    update = as_gradient_transformation(optimizer).update
    withheld = {name: extra.pop(name) for name in _PASSED_ON_REQUEST}
    while True:
        try:
            return update(grads, opt_state, params, **extra)
        except (TypeError, ValueError) as error:
            if refused := [x for x in extra if f"unexpected keyword argument '{x}'" in str(error)]:
                del extra[refused[0]]
            elif requested := [x for x in withheld if x in str(error)]:
                extra[requested[0]] = withheld.pop(requested[0])
            else:
                raise


def accepts_tracers(factory: Any) -> bool:
    """Whether this is one of our optimizers, which treat a tracer as they treat its value."""
    factory = getattr(factory, "optimizer_function", factory)  # as `tune` wraps it
    factory = factory.func if isinstance(factory, functools.partial) else factory
    return getattr(factory, "__module__", "").startswith("gradtransforms.optimizers.")


def to_ascent_direction(grads: Any) -> Any:
    """JAX's gradient for a complex parameter is the conjugate of that direction."""
    return jax.tree.map(
        lambda g: g.conj() if jnp.issubdtype(g.dtype, jnp.complexfloating) else g,
        upcast_tree(grads),
    )
