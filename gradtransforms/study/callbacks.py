"""Reports progress: the callback and the progress bar."""

import sys

import numpy as np
from tqdm.std import TqdmDefaultWriteLock, tqdm

from gradtransforms.study.options import Callback
from gradtransforms.study.run_table import RunTable


class _ProgressBar(tqdm):
    """A bar without tqdm's multiprocessing lock, whose semaphore a killed process would leak."""


_ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def invoke_callback(table: RunTable, runs: np.ndarray, callback: Callback | None) -> None:
    """Call `callback` with each evaluation of `runs` after their `last_callback_step`."""
    last_step, current_step = table.runs.last_callback_step, table.runs.step
    runs = runs[last_step[runs] < current_step[runs]]
    if callback is None:
        last_step[runs] = current_step[runs]
        return
    for run in runs.tolist():
        trial, seed = divmod(run, table.seed_count)
        interval, step_count = int(table.eval_intervals[trial]), int(table.step_counts[trial])
        for index in range(last_step[run] // interval, table.runs.metrics.shape[-1]):
            step = min((index + 1) * interval, step_count)
            if not last_step[run] < step <= current_step[run]:
                break
            values = table.runs.metrics[run, :, index].tolist()
            callback(trial, seed, step, dict(zip(table.config.metrics, values)))
            last_step[run] = step


def create_progress_bar(progress: bool | None, total: int) -> tqdm:
    is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
    return _ProgressBar(
        desc="sweep", total=total, unit="step", unit_scale=True, leave=False, disable=not is_shown
    )
