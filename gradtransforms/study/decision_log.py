"""A sampler's timeout, and its decisions, which every process and every resumed call must share."""

import math
import time
from typing import Any

from gradtransforms.execution import distributed


class DecisionLog:
    def __init__(self, entries: list[Any], earlier_seconds: float) -> None:
        """The arguments are what earlier calls decided, and the time that they spent."""
        self.entries = list(entries)
        self._index, self._earlier_count = 0, len(entries)
        self._earlier_seconds, self._start_time = earlier_seconds, time.monotonic()
        self.deadline = math.inf
        """No training starts after this `time.monotonic()`."""
        self.chunk_seconds = 0.5

    @property
    def elapsed_seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._start_time

    def set_timeout(self, start_time: float, seconds: float) -> None:
        """Allow `seconds` in all, in earlier calls and in this one, which began at `start_time`."""
        self._start_time, self.deadline = start_time, start_time + seconds - self._earlier_seconds
        self.chunk_seconds = min(self.chunk_seconds, seconds / 100)

    def broadcast_decision(self, value: Any) -> Any:
        """Return the next entry. If there is none, append process 0's `value` and return that."""
        entry = slice(self._index, self._index + 1)
        self.entries[entry] = distributed.all_gather_object(self.entries[entry] or [value])[0]
        self._index += 1
        return self.entries[entry.start]

    def clear_entries(self) -> None:
        """Forget what another sampler decided. The time that it spent still counts."""
        self.entries, self._index, self._earlier_count = [], 0, 0

    def discard_earlier_calls(self) -> None:
        """Keep only the decisions that this call has executed, and refund the earlier time."""
        self.entries, self._earlier_count = self.entries[: self._index], 0
        self.deadline, self._earlier_seconds = self.deadline + self._earlier_seconds, 0

    def is_replaying(self) -> bool:
        """Whether an earlier call executed the latest decision, and went on to the next."""
        return all(distributed.all_gather_object(self._index < self._earlier_count))
