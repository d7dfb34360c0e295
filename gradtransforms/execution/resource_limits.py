"""What this process may use: devices, cores and memory, within a container's or a job's limits."""

import contextlib
import ctypes
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil
from tqdm import tqdm

ROOT = Path("/")
_CACHED_FILES = ("active_file", "inactive_file")


def list_devices() -> list[jax.Device]:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def is_accelerator(device: jax.Device) -> bool:
    return device.platform != "cpu"


def _iter_control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's Linux control group and its ancestors, in cgroup v1 or v2."""
    with contextlib.suppress(FileNotFoundError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controller in controllers.split(",") or not controllers:
                group = Path(name.lstrip("/"))
                for level in group, *group.parents:
                    yield ROOT / "sys/fs/cgroup" / controllers / level


def _read_tokens(directory: Path, *names: str) -> list[str]:
    files = [directory / name for name in names]
    return [token for file in files if file.is_file() for token in file.read_text().split()]


def get_cpu_count() -> int:
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    limits = [affinity or os.cpu_count() or 1]
    for group in _iter_control_groups("cpu"):
        quota = _read_tokens(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    if slurm_cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        limits.append(int(slurm_cpus))
    return min(limits)


def _query_cuda_free_bytes(ordinal: int) -> int | None:
    """Return a GPU's free memory according to the CUDA driver, or None if that fails.

    Unlike NVML, the driver numbers devices as JAX does, under CUDA_VISIBLE_DEVICES and MIG too.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each function returns 0 on success.
    with contextlib.ExitStack() as cleanup:
        if driver.cuDeviceGet(ctypes.pointer(device), ordinal):
            return None
        if driver.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device):
            return None
        cleanup.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        if driver.cuCtxPushCurrent_v2(context):
            return None
        cleanup.callback(driver.cuCtxPopCurrent_v2, ctypes.pointer(context))
        if driver.cuMemGetInfo_v2(ctypes.pointer(free), ctypes.pointer(total)):
            return None
    return free.value


def _get_accelerator_free_bytes(device: jax.Device) -> int | None:
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit", 0) > 0:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return _query_cuda_free_bytes(device.local_hardware_id or 0)


def get_available_memory(device: jax.Device | None = None) -> int:
    """Return the free bytes of an accelerator (0 if unknown), or by default of the host."""
    if device is not None and is_accelerator(device):
        if (free := _get_accelerator_free_bytes(device)) is None:
            warnings.warn(
                f"Neither the allocator nor the driver of {device} reports its free memory, so "
                "runs train one at a time. If XLA_PYTHON_CLIENT_ALLOCATOR is set, unset it.",
                stacklevel=1,
            )
        return free or 0
    limits = [psutil.virtual_memory().available]
    for group in _iter_control_groups("memory"):
        limit = _read_tokens(group, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < 2**60:
            used = int(_read_tokens(group, "memory.current", "memory.usage_in_bytes")[0])
            tokens = _read_tokens(group, "memory.stat")
            stats = dict(zip(tokens[::2], tokens[1::2]))
            # Cached files count as used, but the kernel can reclaim them.
            cached = [stats.get(f"total_{k}", stats.get(k, 0)) for k in _CACHED_FILES]
            limits.append(int(limit[0]) - used + sum(map(int, cached)))
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{x}", 0)) for x in ("NODE", "CPU"))
    if megabytes := per_node or per_core * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)):
        limits.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    return max(min(limits), 0)


def check_available_memory(
    byte_count: int, description: str, device: jax.Device | None = None
) -> None:
    """Raise `MemoryError` if `byte_count` exceeds the free memory."""
    if byte_count > 2**20 and byte_count > (free := get_available_memory(device)):
        is_device_memory = device is not None and is_accelerator(device)
        if not free and is_device_memory and _get_accelerator_free_bytes(device) is None:
            return  # the limit is unknown, so the allocation itself decides
        required, available = (tqdm.format_sizeof(x, "B") for x in (byte_count, free))
        raise MemoryError(
            f"{description} would take {required}, but only {available} of memory is free."
        )
