"""Named arrays and JSON metadata in one file, which is written atomically.

Arrays on the host go into an `.npz` file. Orbax's handler for them writes nothing from any process
but the first, rejects empty arrays and does not detect corruption, and with 2,000 arrays it
takes fifteen times as long. Arrays on a mesh do go through Orbax, which never gathers them.
Orbax rejects a mesh of one process among several, so those arrays go into the `.npz` file too.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradtransforms.data.arrays import sum_bits
from gradtransforms.execution import distributed, placement
from gradtransforms.storage import optional_imports

_SHARDED_PREFIX = "sharded-"
_ID_GLOB = "[0-9a-f]" * 32


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Replace `path` with what `write` writes. A failure leaves no temporary file."""
    # Killed writers leave these. A suspended writer that lost its lease fails without its own.
    for pattern in f"{path.name}.partial", f"{path.name}.{_ID_GLOB}.partial":
        for stale_path in path.parent.glob(pattern):
            stale_path.unlink(missing_ok=True)
    partial_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial_path, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial_path, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial_path.unlink()
        raise


def _create_checkpointer(is_shared: bool) -> Any:
    """Return an Orbax checkpointer, which waits for other processes only if `is_shared`."""
    ocp = optional_imports.import_extra("orbax.checkpoint", "checkpoint")
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions()
    if not is_shared and jax.process_count() > 1:
        options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _write_sharded(directory: Path, arrays: dict[str, jax.Array], is_shared: bool) -> None:
    try:
        _create_checkpointer(is_shared).save(directory, arrays)
    except ValueError as error:
        # TensorStore reports a failed system call as a ValueError, with errno in its message.
        if match := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise


def _get_partition_spec(array: jax.Array) -> list[str | tuple[str, ...] | None]:
    return list(array.sharding.spec)  # type: ignore[attr-defined]


def write_archive(
    path: Path, arrays: dict[str, Any], metadata: dict[str, Any], is_shared: bool
) -> None:
    """If processes share a mesh, all must call this, and the first writes the host's arrays."""
    on_mesh = {name: x for name, x in arrays.items() if isinstance(x, jax.Array) and x.size}
    sharded = on_mesh if is_shared or jax.process_count() == 1 else {}
    local = {
        name: np.asarray(x) if x.size else np.zeros(x.shape, x.dtype)
        for name, x in arrays.items()
        if name not in sharded
    }
    dtypes = {name: x.dtype.name for name, x in local.items()}
    manifest: dict[str, Any] = {"dtypes": dtypes, "notes": metadata}
    directory_name = _SHARDED_PREFIX + uuid.uuid4().hex
    if sharded:
        if is_shared:
            directory_name = distributed.all_gather_object(directory_name)[0]
        descriptions = {
            name: [x.shape, x.dtype.name, _get_partition_spec(x), int(sum_bits(x))]
            for name, x in sharded.items()
        }
        manifest["sharded"] = {"folder": directory_name, "arrays": descriptions}
    elif on_mesh:
        manifest["partition_specs"] = {k: _get_partition_spec(x) for k, x in on_mesh.items()}
    # The file format has no name for extension dtypes such as bfloat16.
    raw: Any = {
        k: x.view(f"V{x.itemsize}") if x.dtype.isbuiltin == 2 else x for k, x in local.items()
    }
    manifest_bytes = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    is_writer = not is_shared or jax.process_index() == 0
    try:
        if sharded:
            _write_sharded(path.parent / directory_name, sharded, is_shared)
        if is_writer:
            write_atomically(path, lambda file: np.savez(file, manifest=manifest_bytes, **raw))
    except Exception:  # not KeyboardInterrupt, which can arrive after the snapshot is replaced
        if is_writer:
            for directory in path.parent.glob(directory_name + "*"):
                shutil.rmtree(directory, ignore_errors=True)
        raise
    if is_writer:
        for directory in path.parent.glob(_SHARDED_PREFIX + _ID_GLOB + "*"):
            if directory.name != directory_name:
                shutil.rmtree(directory, ignore_errors=True)


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with np.load(path, allow_pickle=False) as stored:
        if damaged := stored.zip.testzip():
            raise ValueError(f"{damaged} fails its checksum.")
        manifest = json.loads(stored["manifest"].tobytes())
        arrays = {name: stored[name].view(dtype) for name, dtype in manifest["dtypes"].items()}
    if (mesh := placement.get_current_mesh()) is not None:
        for name, spec in manifest.get("partition_specs", {}).items():
            sharding = NamedSharding(mesh, _adapt_spec(mesh, arrays[name].shape, spec))
            arrays[name] = jax.device_put(arrays[name], sharding)
    if sharded := manifest.get("sharded"):
        arrays |= _read_sharded(path.parent / sharded["folder"], sharded["arrays"])
    return arrays, manifest["notes"]


def _read_sharded(directory: Path, descriptions: dict[str, Any]) -> dict[str, Any]:
    """Restore onto the current mesh, or else onto the host."""
    ocp = optional_imports.import_extra("orbax.checkpoint", "checkpoint")
    mesh = placement.get_current_mesh()
    restore_args = {
        name: ocp.RestoreArgs(restore_type=np.ndarray)
        if mesh is None
        else ocp.ArrayRestoreArgs(sharding=NamedSharding(mesh, _adapt_spec(mesh, shape, spec)))
        for name, (shape, _, spec, _) in descriptions.items()
    }
    checkpointer = _create_checkpointer(mesh is not None and mesh.is_multi_process)
    arrays = checkpointer.restore(directory, args=ocp.args.PyTreeRestore(restore_args=restore_args))
    for name, (*_, expected) in descriptions.items():
        with jax.enable_x64(arrays[name].dtype.itemsize > 4 or jax.config.jax_enable_x64):  # type: ignore[attr-defined]
            if int(sum_bits(arrays[name])) != expected:
                raise ValueError(f"{name} fails its checksum.")
    return arrays


def _adapt_spec(mesh: Mesh, shape: Sequence[int], stored: list[Any]) -> PartitionSpec:
    """Shard the dimensions that were sharded: by the same axes if they fit, or else by others."""
    unused_axes, parts = dict(mesh.shape), []
    for size, axes in zip(shape, stored):
        stored_axes = [axis for axis in jax.tree.leaves(axes) if axis in unused_axes]
        selected = []
        for axis in stored_axes or (list(unused_axes) if axes else []):
            if size % unused_axes[axis] == 0:
                size //= unused_axes.pop(axis)
                selected.append(axis)
        parts.append(tuple(selected) or None)
    return PartitionSpec(*parts)
