"""Passing values among the processes of `jax.distributed`."""

import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def all_gather_object(value: Any) -> list[Any]:
    """Return every process's `value`, in process order. There is no timeout."""
    if jax.process_count() == 1:
        return [value]
    from jax.experimental import multihost_utils

    # A collective times out after 30 s. This barrier has no timeout.
    with multihost_utils.live_devices(jax.devices()):
        pass
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    with jax.set_mesh(None):
        bits = multihost_utils.process_allgather(np.int32(len(data).bit_length())).max()
        padded = np.pad(data, (0, 2 ** max(int(bits), 12) - len(data)))
        return [pickle.loads(row) for row in multihost_utils.process_allgather(padded)]


def call_collectively(function: Callable[[], None]) -> None:
    """Call `function` in every process. If it fails in any of them, raise in all of them."""
    try:
        function()
    except Exception as error:
        all_gather_object(error)
        raise
    for remote_error in all_gather_object(None):
        if remote_error is not None:
            raise remote_error
