"""XLA options that balance the time to compile a program against the time to run it."""

type CompilerOptions = dict[str, int | bool | str]

_UNOPTIMIZED_BYTES = 2**28


def get_cpu_compiler_options(bytes_accessed: float) -> CompilerOptions:
    """`bytes_accessed` is the total over all calls of the program."""
    # LLVM's level 1 runs as fast as the default and compiles sooner, and 0 sooner still.
    if bytes_accessed >= _UNOPTIMIZED_BYTES:
        return {"xla_backend_optimization_level": 1, "xla_cpu_prefer_vector_width": 512}
    return {"xla_backend_optimization_level": 0}
