"""Threads for XLA compilations, which cannot be interrupted and must not delay the exit."""

import atexit
import ctypes
import functools
import platform
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any

_pending_futures: set[Future[Any]] = set()


def resolve_future[T](future: Future[T], function: Callable[[], T]) -> Future[T]:
    """Call `function` in this thread, and give `future` its result or its exception."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
    return future


class CompilationPool(Executor):
    """A pool of daemon threads. The interpreter would join a `ThreadPoolExecutor`'s at exit."""

    def __init__(self, max_workers: int) -> None:
        self._max_workers = max_workers
        self._threads: list[threading.Thread] = []
        self._futures: set[Future[Any]] = set()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = Future()

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                resolve_future(future, functools.partial(function, *args, **kwargs))

        for futures in self._futures, _pending_futures:
            futures.add(future)
            future.add_done_callback(futures.discard)
        self._jobs.put(run_job)
        if len(self._threads) < self._max_workers:
            self._threads.append(threading.Thread(target=self._run_jobs, daemon=True))
            self._threads[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            for future in self._futures.copy():
                future.cancel()
        for _ in self._threads:
            self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _run_jobs(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()


@atexit.register
def _abandon_compilations() -> None:
    """Keep `exit` from running XLA's static destructors while a compilation still uses them."""
    running = [x for x in _pending_futures.copy() if not x.cancel() and not x.done()]
    if not running:
        return
    if platform.libc_ver()[0] != "glibc":
        wait(running)
        return
    # Python finalizes as usual and calls `exit(status)`. That calls the latest handler first, with
    # the status, so `_exit` ends the process before the destructors. Only glibc has `on_exit`.
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    libc.on_exit(libc["_exit"], None)
