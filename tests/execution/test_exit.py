"""Exiting the interpreter while a compilation is in progress."""

import platform
import subprocess
import sys

import pytest

# The compilation never returns, so a process that waits for it cannot exit.
PROGRAM = """
import atexit, sys, threading
import jax, jax.numpy as jnp
import gradtransforms as gt

compile_program, has_started = jax.stages.Lowered.compile, threading.Event()

# It must keep XLA busy throughout the interpreter's shutdown.
def apply_layers(x):
    for size in range(200, 1, -1):
        x = jnp.sort(jnp.sin(x[:size, :size] @ x[:size, :size]))
    return x

lowered = jax.jit(apply_layers).lower(jnp.ones((200, 200)))

def compile_forever(*arguments, **options):
    has_started.set()
    compile_program(lowered)
    threading.Event().wait()

jax.stages.Lowered.compile = compile_forever
atexit.register(print, "exit handler")
try:
    gt.tune(gt.problems.quadratic(), seconds=0.5, optimizers=[gt.sgd])
except TimeoutError:
    has_started.wait()
    print("timeout")
    sys.exit(7)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other systems wait for XLA")
def test_a_timeout_during_compilation_is_followed_by_a_clean_exit():
    command = [sys.executable, "-c", PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (7, "")
    assert process.stdout.splitlines() == ["timeout", "exit handler"]
