"""A directory that holds one study, has one writer, and is saved to periodically."""

import contextlib
import functools
import json
import os
import re
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from gradtransforms.execution import distributed, placement
from gradtransforms.execution.state_store import StackedRunState
from gradtransforms.storage import archives, format_1, locks, snapshots
from gradtransforms.study.state import StudyState

FORMAT = 3
_MARKER_FILE, _SNAPSHOT_FILE, _CODE_FILE = "sweep.json", "snapshot.npz", "code.json"
_ARCHIVE_DIRECTORY = "earlier-release"
_IGNORED = re.compile(
    r"\..*|Thumbs\.db|desktop\.ini|lost\+found|sweep\.json(\.[0-9a-f]{32})?\.partial|"
    + locks.FILE_NAME_PATTERN
)
MIN_SAVE_INTERVAL = 2.0
SAVE_INTERVAL_FACTOR = 20
"""The interval between saves is at least this multiple of the last save's duration."""


def _to_local_path(directory: str | os.PathLike[str]) -> Path:
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(directory)):
        raise ValueError(
            f"{directory} is a URL, but a sweep needs a directory that it can lock. Pass a "
            "local or mounted one, and copy that afterward."
        )
    return Path(directory).expanduser().absolute()


def _check_no_other_files(path: Path, allowed: str = "") -> None:
    def is_allowed(name: str) -> bool:
        return bool(_IGNORED.fullmatch(name) or re.fullmatch(allowed, name))

    if path.exists() and not (path.is_dir() and all(map(is_allowed, os.listdir(path)))):
        raise FileExistsError(f"{path} holds other files. Pass a new or empty directory.")


def _read_state(path: Path) -> StudyState | None:
    if not (path / _MARKER_FILE).is_file():
        return None
    try:
        marker = json.loads((path / _MARKER_FILE).read_bytes())
        if (version := marker["gradtransforms_format"]) == 1:
            return format_1.read_state(path, marker)
        if version <= FORMAT:
            if not (path / _SNAPSHOT_FILE).exists():
                return None
            return snapshots.deserialize_state(*archives.read_archive(path / _SNAPSHOT_FILE))
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # a corrupt file can raise many exception types
        raise ValueError(f"The checkpoint in {path} is damaged: {error!r}") from error
    raise ValueError(
        f"{path} has format {version}, which is newer than this release's {FORMAT}. "
        "Upgrade gradtransforms."
    )


def read_finished_state(directory: str | os.PathLike[str]) -> StudyState:
    path = _to_local_path(directory)
    if not (path / _MARKER_FILE).is_file():
        raise FileNotFoundError(f"{path} holds no sweep.")
    state = _read_state(path)
    if state is None or not state.is_finished:
        raise ValueError(f"The sweep in {path} is unfinished. Call sweep again to resume it.")
    return state


def save_new_study(
    directory: str | os.PathLike[str], state: StudyState, fingerprints: dict[str, Any]
) -> None:
    # The models' mesh decides which processes write, and it may no longer be set.
    leaves = jax.tree.leaves([states.arrays for states in state.retained_states.list_states()])
    meshes = (
        x.sharding.mesh for x in leaves if isinstance(getattr(x, "sharding", None), NamedSharding)
    )
    with (
        jax.set_mesh(next(meshes, placement.get_current_mesh())),
        Checkpoint(directory, per_process=False) as checkpoint,
    ):
        if checkpoint.state is not None:
            raise FileExistsError(
                f"{checkpoint.path} holds a sweep. Pass a new or empty directory."
            )
        checkpoint.fingerprints = fingerprints
        checkpoint.write_state(state)


@functools.cache
def _get_environment_fingerprint() -> list[Any]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    source_checksum = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    return [source_checksum, jax.__version__, optax.__version__, jax.default_backend()]


class Checkpoint(contextlib.AbstractContextManager["Checkpoint"]):
    """Entering locks the directory, and reads its `state` and its `fingerprints`."""

    def __init__(self, directory: str | os.PathLike[str], per_process: bool = True) -> None:
        self.path, mesh = _to_local_path(directory), placement.get_current_mesh()
        self.is_shared = mesh is not None and mesh.is_multi_process
        """Whether several processes save here together, as they do when they share a mesh."""
        self._is_writer = not self.is_shared or jax.process_index() == 0
        # Under a mesh of its own, a process can also resume from a directory that `save` wrote.
        is_saved_result = mesh is not None and (self.path / _SNAPSHOT_FILE).is_file()
        if per_process and jax.process_count() > 1 and not (self.is_shared or is_saved_result):
            _check_no_other_files(self.path, r"process-\d+")
            self.path /= f"process-{jax.process_index()}"
        # Tracing depends on the mesh as it does on the installation.
        self._environment = [*_get_environment_fingerprint(), str(mesh and mesh.abstract_mesh)]
        self._lock = locks.DirectoryLock(self.path)
        self._has_save_failed = False

    def __enter__(self) -> "Checkpoint":
        try:
            self._call_in_all_processes(self._lock_directory)
            self.state, self.fingerprints = _read_state(self.path), dict[str, Any]()
        except BaseException:
            self._lock.release()
            raise
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):  # it is optional
            stored = json.loads((self.path / _CODE_FILE).read_bytes())
            if self.state is not None and stored["installation"] == self._environment:
                self.fingerprints = stored["code"]
        self._next_save_time: float | None = None
        return self

    def __exit__(self, *_: Any) -> None:
        self._lock.release()

    def _lock_directory(self) -> None:
        if not (self.path / _MARKER_FILE).is_file():
            _check_no_other_files(self.path)
        if self._is_writer:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()

    def _call_in_all_processes(self, function: Callable[[], None]) -> None:
        """Processes that share the directory must all fail together, or the others would hang."""
        if self.is_shared:
            distributed.call_collectively(function)
        else:
            function()

    def _broadcast_flag(self, flag: bool) -> bool:
        return distributed.all_gather_object(flag)[0] if self.is_shared else flag

    def is_due(self) -> bool:
        now = time.monotonic()
        # The first interval starts when training does.
        self._next_save_time = self._next_save_time or now + MIN_SAVE_INTERVAL
        return self._broadcast_flag(now >= self._next_save_time)

    def save_state(self, state: StudyState, active: Sequence[StackedRunState] = ()) -> None:
        """Replace the snapshot, or warn. Raising would discard the runs that are in memory."""
        start_time = time.monotonic()
        if not self._broadcast_flag(self._lock.is_held()):
            self._next_save_time = float("inf")
            warnings.warn(
                f"{self.path} was cleared, or its lock was lost, while this sweep ran, so nothing "
                "more is saved there. Store the result with result.save.",
                stacklevel=1,
            )
            return
        try:
            self.write_state(state, active)
            self._has_save_failed = False
        except OSError as error:
            if state.is_finished:
                advice = "The result is complete but not stored. Store it with result.save."
                warnings.warn(f"{error.strerror}. {advice}", stacklevel=1)
            elif not self._has_save_failed:
                advice = "Training continues, and the save will be retried."
                warnings.warn(f"{error.strerror}. {advice}", stacklevel=1)
            self._has_save_failed = True
        now = time.monotonic()
        interval = max(MIN_SAVE_INTERVAL, SAVE_INTERVAL_FACTOR * (now - start_time))
        self._next_save_time = now + interval

    def write_state(self, state: StudyState, active: Sequence[StackedRunState] = ()) -> None:
        """Replace the snapshot, or raise `OSError`. A failure leaves the previous one intact."""
        marker = {"gradtransforms_format": FORMAT}

        def create_marker() -> None:
            if not (self.path / _MARKER_FILE).exists():
                self._write_json(_MARKER_FILE, marker)

        def write_snapshot() -> None:
            arrays, manifest = snapshots.serialize_state(state, active)
            archives.write_archive(self.path / _SNAPSHOT_FILE, arrays, manifest, self.is_shared)
            # Written second, since a marker of format 1 holds the config of its own snapshot.
            self._write_json(_MARKER_FILE, marker)
            code = {"installation": self._environment, "code": self.fingerprints}
            self._write_json(_CODE_FILE, code)

        try:
            self._call_in_all_processes(create_marker)
            self._call_in_all_processes(write_snapshot)
        except OSError as error:
            cause = error.strerror or error
            message = f"Could not save in {self.path}; earlier saves are intact: {cause}"
            raise OSError(error.errno, message) from error

    def archive_state(self, state: StudyState) -> None:
        """Copy an earlier release's study to a subdirectory, so that this one can start again."""
        archive = self.path / _ARCHIVE_DIRECTORY
        with contextlib.suppress(FileExistsError):  # a call was killed after making it
            save_new_study(archive, state, {})
        self.fingerprints.clear()
        warnings.warn(
            f"{self.path} was written by an earlier release, whose results for this task differ "
            f"from this one's. It is copied to {archive}, and the study starts again.",
            stacklevel=1,
        )

    def _write_json(self, name: str, value: object) -> None:
        if self._is_writer:
            archives.write_atomically(
                self.path / name, lambda file: file.write(json.dumps(value).encode())
            )
