"""The lock that gives a checkpoint directory one writer, with or without `flock`."""

import contextlib
import errno
import os
from pathlib import Path

import filelock

FILE_NAME_PATTERN = r"sweep\.lock|sweep\.lease(\..*)?"
_FLOCK_TIMEOUT_SECONDS = 2.0
_LEASE_SECONDS, _HEARTBEAT_SECONDS = 30.0, 1.0
_KERNEL_ENOTSUPP = 524  # Linux's internal code, which network file systems pass on
_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, _KERNEL_ENOTSUPP


class DirectoryLock:
    """An `flock`, or where that is unsupported a lease, which expires if its holder is killed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._releases = contextlib.ExitStack()
        self._file_stats: dict[str, os.stat_result] = {}
        self._is_compromised = False

    def acquire(self) -> None:
        """Raise `RuntimeError` if a live process holds the lock."""
        lease_path = self._directory / "sweep.lease"
        try:
            # A lease may belong to a host whose mount lacks `flock`, although this one has it.
            if not self._try_flock() or lease_path.exists():
                self._acquire_lease(lease_path)
        except filelock.Timeout:
            raise RuntimeError(f"Another sweep is running in {self._directory}.") from None

    def release(self) -> None:
        self._file_stats.clear()
        self._releases.close()

    def is_held(self) -> bool:
        """False once the lock file was deleted or replaced, since another sweep may then write."""
        if self._is_compromised or not self._file_stats:
            return False
        try:
            return all(os.path.samestat(x, os.stat(path)) for path, x in self._file_stats.items())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _try_flock(self) -> bool:
        # filelock's own fallback never expires the lock file of a process on another host.
        lock = filelock.FileLock(self._directory / "sweep.lock", fallback_to_soft=False)
        try:
            lock.acquire(_FLOCK_TIMEOUT_SECONDS)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            return False
        self._register_lock(lock)
        return True

    def _acquire_lease(self, path: Path) -> None:
        lease = filelock.SoftFileLease(
            path,
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_HEARTBEAT_SECONDS,
            on_compromise=lambda _: setattr(self, "_is_compromised", True),
        )
        modification_times: set[int] = set()

        def has_heartbeat() -> bool:
            """A renewal shows that the holder is alive, so there is no need to wait for expiry."""
            with contextlib.suppress(FileNotFoundError):
                modification_times.add(path.stat().st_mtime_ns)
            return len(modification_times) > 1

        lease.acquire(2 * _LEASE_SECONDS, cancel_check=has_heartbeat)
        self._register_lock(lease)

    def _register_lock(self, lock: filelock.BaseFileLock) -> None:
        self._releases.callback(lock.release)
        self._file_stats[lock.lock_file] = os.stat(lock.lock_file)
