"""Compiling in the background, with data kept out of programs and no program compiled twice.

Functions are traced anew for each study, since they may close over something that has changed. An
executable is then reused only if its lowered module is the same, and is all that the executable
depends on.
"""

import collections
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import cachetools
import jax

from gradtransforms.execution.backends import Backend
from gradtransforms.execution.placement import Placement
from gradtransforms.tracing import jaxpr_analysis
from gradtransforms.tracing.staging import restore_refs

_TYPICAL_BYTES = 2**20
_executables: Any = cachetools.LRUCache(128 * _TYPICAL_BYTES, getsizeof=lambda entry: entry[1])
_lock = threading.Lock()
_STATELESS_CUSTOM_CALLS = re.compile(
    r"(lapack|blas|cusolver|cublas|cu|hipsolver|hipblas|hip)_\w+|__cudnn\$\w+|(mhlo|stablehlo)\.\w+"
    r"|Sharding|SPMDFullToShardShape|SPMDShardToFullShape|Qr|Eigh|LuDecomposition|ApproxTopK"
    r"|ProductOfElementaryHouseholderReflectors|AllocateBuffer"
)
"""Library kernels. Any other target may be a Python callback, which the module does not name."""


def clear_cache() -> None:
    """Drop the kept executables, as `jax.clear_caches` does for JAX's own."""
    _executables.clear()


class PendingExecutable(NamedTuple):
    """An executable that may still be compiling, with the arrays that its function closed over."""

    future: Future[Any]
    constants: list[Any]

    def __call__(self, *args: Any) -> Any:
        return self.future.result()(self.constants, *args)

    def get_required_bytes(self) -> int:
        """The bytes that one call needs on a device, besides the constants."""
        analysis = self.future.result().memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


class Compiler:
    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        # Not shared with other studies, since closing this one cancels them.
        self._futures: dict[Hashable, Future[Any]] = {}
        self._constants: dict[Any, list[tuple[Any, dict[Placement, Any]]]] = (
            collections.defaultdict(list)
        )

    def deduplicate_constant(self, x: Any) -> tuple[Any, dict[Placement, Any]]:
        """The first array seen that equals x, and its copy on each placement. Data is held once."""
        is_on_device = isinstance(x, jax.Array | jax.Ref)
        candidates = self._constants[id(x) if is_on_device else (x.shape, x.dtype)]
        for entry in candidates:
            if jaxpr_analysis.are_arrays_equal(entry[0], x):
                return entry
        candidates.append((x, {}))
        return candidates[-1]

    def compile_function(
        self,
        function: Callable[..., Any],
        constants: Sequence[Any],
        examples: Sequence[Any],
        placement: Placement,
        **options: Any,
    ) -> PendingExecutable:
        """Compile `function(constants, *examples)`. `options` are those of `jax.jit`."""
        placed = []
        for x, copies in map(self.deduplicate_constant, constants):
            if placement not in copies:
                copies[placement] = placement.put_constant(x)
            placed.append(copies[placement])
        traced = jax.jit(restore_refs(function, constants), **options).trace(placed, *examples)
        lowered = traced.lower()
        text = lowered.as_text()
        if not _is_self_contained(text):
            return PendingExecutable(self._pool.submit(lowered.compile), placed)

        # The text leaves out arguments that are not used, but a call must still match them.
        trees = jax.tree.structure((placed, examples)), lowered.out_tree
        types = str((trees, traced.jaxpr.in_avals, options.get("compiler_options")))
        key = hashlib.sha256(text.encode()).digest(), types, placement
        with _lock:
            future, _ = _executables.get(key, (self._futures.get(key), 0))
        if future is None:
            future = self._futures[key] = self._pool.submit(lowered.compile)
            future.add_done_callback(functools.partial(_cache_executable, key, len(text)))
        return PendingExecutable(future, placed)


def _is_self_contained(module_text: str) -> bool:
    """Whether a module's executable holds nothing else: no callback and no hoisted constant."""
    targets = re.findall(r'custom_call @"?([^("]+)|call_target_name = "([^"]+)', module_text)
    has_callback = not all(_STATELESS_CUSTOM_CALLS.fullmatch("".join(x)) for x in targets)
    markers = "jax.const", "__elided__", "is_host_transfer = true"
    return not (has_callback or any(marker in module_text for marker in markers))


def _cache_executable(key: Hashable, text_size: int, future: Future[Any]) -> None:
    size = _TYPICAL_BYTES + text_size
    with _lock:
        if not future.cancelled() and not future.exception() and size < _executables.maxsize:
            _executables[key] = future, size


def compile_immediately(
    traced: jaxpr_analysis.TracedFunction, backend: Backend
) -> PendingExecutable:
    """Compile a function that will be called once or twice, and wait for it."""
    placement = backend.placements[0]
    examples = jax.tree.map(placement.make_abstract_array, traced.examples)
    with ThreadPoolExecutor(1) as pool:
        return Compiler(pool).compile_function(
            lambda *arguments: traced(*arguments),
            traced.constants,
            examples,
            placement,
            out_shardings=placement.get_sharding(),
            compiler_options=backend.get_compiler_options(traced.bytes_accessed),
        )
