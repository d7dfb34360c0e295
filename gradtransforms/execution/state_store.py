"""The arrays of runs that are not training: on the host, or still sharded if there is a mesh."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtransforms.data.arrays import count_bytes
from gradtransforms.training.interface import Arrays, TreeSpecs


def take_run_rows(x: Any, rows: Any) -> Any:
    """Return a copy of `rows` of a NumPy or sharded array."""
    return x[rows] if isinstance(x, np.ndarray) else _take_sharded_rows(x, np.int32(rows))


@jax.jit
def _take_sharded_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.stack([jax.lax.dynamic_index_in_dim(x, row, keepdims=False) for row in rows])


def _concatenate_arrays(*parts: Any) -> Any:
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)


@dataclasses.dataclass(frozen=True, eq=False)
class StackedRunState:
    """The states of runs of one group. Each array has a leading axis over `runs`."""

    runs: np.ndarray
    steps: np.ndarray
    arrays: Arrays
    specs: TreeSpecs

    def select_rows(self, rows: Any) -> "StackedRunState":
        if np.array_equal(rows, np.arange(len(self.runs))):
            return self
        arrays = jax.tree.map(lambda x: take_run_rows(x, rows), self.arrays)
        return StackedRunState(self.runs[rows], self.steps[rows], arrays, self.specs)

    @classmethod
    def concatenate(cls, parts: Sequence["StackedRunState"]) -> "StackedRunState":
        if len(parts) == 1:
            return parts[0]
        runs, steps, arrays = jax.tree.map(
            _concatenate_arrays, *((x.runs, x.steps, x.arrays) for x in parts)
        )
        return cls(runs, steps, arrays, parts[0].specs)


class RunStateStore:
    """The states of runs, by run ID."""

    def __init__(self, states: Iterable[StackedRunState] = ()) -> None:
        self._locations: dict[int, tuple[StackedRunState, int]] = {}
        self._counts: collections.Counter[StackedRunState] = collections.Counter()
        self.byte_count = 0
        for part in states:
            self.add_states(part)

    def __contains__(self, run: int) -> bool:
        return run in self._locations

    @property
    def runs(self) -> np.ndarray:
        return np.fromiter(self._locations, int, len(self._locations))

    def get_step(self, run: int) -> int:
        """Return the number of steps that a run has taken, or 0 if it is not stored."""
        states, row = self._locations.get(run, (None, 0))
        return 0 if states is None else int(states.steps[row])

    def get_run_bytes(self, run: int) -> int:
        states, _ = self._locations[run]
        return count_bytes(states.arrays) // len(states.runs)

    def add_states(self, states: StackedRunState) -> None:
        self.remove_runs(states.runs)
        self._locations.update({run: (states, row) for row, run in enumerate(states.runs.tolist())})
        self._counts[states] = len(states.runs)
        self.byte_count += count_bytes(states.arrays)

    def get_states(self, runs: Iterable[int]) -> StackedRunState:
        """Return the states of `runs`, in order. They must belong to one group."""
        return StackedRunState.concatenate(self.get_segments(runs))

    def get_segments(self, runs: Iterable[int]) -> list[StackedRunState]:
        segments: list[tuple[StackedRunState, list[int]]] = []
        for states, row in map(self._locations.__getitem__, runs):
            if not segments or segments[-1][0] is not states:
                segments.append((states, []))
            segments[-1][1].append(row)
        return [states.select_rows(rows) for states, rows in segments]

    def remove_runs(self, runs: Iterable[int]) -> None:
        affected = [self._locations.pop(run)[0] for run in runs if run in self._locations]
        self._counts.subtract(affected)
        for states in dict.fromkeys(affected):
            if self._counts[states] <= len(states.runs) / 2:  # release the memory
                self.byte_count -= count_bytes(states.arrays)
                rows = self._list_used_rows(states)
                del self._counts[states]
                for run in states.runs[rows].tolist():
                    del self._locations[run]
                if rows:
                    self.add_states(states.select_rows(rows))

    def _list_used_rows(self, states: StackedRunState) -> list[int]:
        locations = (self._locations.get(run) for run in states.runs.tolist())
        return [x[1] for x in locations if x is not None and x[0] is states]

    def list_states(self) -> list[StackedRunState]:
        return [states.select_rows(self._list_used_rows(states)) for states in self._counts]
