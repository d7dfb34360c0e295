"""What a study needs of its storage."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from gradtransforms.execution.state_store import StackedRunState
from gradtransforms.study.resume_validation import Fingerprints
from gradtransforms.study.state import StudyState


class CheckpointProtocol(contextlib.AbstractContextManager[object], Protocol):
    """Entering it reads `state` and `fingerprints`."""

    path: Path
    state: StudyState | None
    fingerprints: Fingerprints
    is_shared: bool

    def is_due(self) -> bool: ...

    def save_state(self, state: StudyState, active: Sequence[StackedRunState] = ()) -> None: ...

    def archive_state(self, state: StudyState) -> None: ...
