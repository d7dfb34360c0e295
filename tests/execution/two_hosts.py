"""Runs a script as two hosts of `jax.distributed`."""

import socket
import subprocess
import sys


def run_on_two_hosts(script, directory, *arguments):
    """Pass `DIRECTORY PORT INDEX *arguments`, and return the exit codes and the error output."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    commands = [[sys.executable, script, directory, port, str(i), *arguments] for i in range(2)]
    processes = [subprocess.Popen(x, stderr=subprocess.PIPE, text=True) for x in commands]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors
