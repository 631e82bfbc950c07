"""Runs a script in a new process, forked from a server that has imported the large dependencies."""

import gc
import json
import multiprocessing
import os
import runpy
import sys
import warnings
from pathlib import Path

import jax
import matplotlib

# jaxinfo is left out, so that each script imports it as a user's does.
PRELOADED_MODULES = [__name__, "matplotlib.pyplot", "optax", "sklearn.datasets"]
DISABLE_OPTIMIZATIONS = "JAX_DISABLE_MOST_OPTIMIZATIONS"  # conftest.py sets it for each test
LIGHT_OPTIMIZATION = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"


def run_example(path):
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def run_page(code, name):
    """Execute `code`, and write [line number, output] for each call to `print`."""

    def record_output(*values):
        print(json.dumps([sys._getframe(1).f_lineno, " ".join(map(str, values))]))

    exec(compile(code, name, "exec"), {"print": record_output, "__name__": "__main__"})


def run_child(function, arguments, directory, environment):
    os.chdir(directory)
    os.environ.update(environment)
    for stream, name in (sys.stdout, "stdout"), (sys.stderr, "stderr"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), stream.fileno())
    # JAX read its environment variables when the server imported it.
    is_unoptimized = environment[DISABLE_OPTIMIZATIONS] == "True"
    jax.config.update("jax_disable_most_optimizations", is_unoptimized)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # as in conftest.py
    matplotlib.use("agg")
    gc.freeze()
    gc.set_threshold(100_000)
    warnings.simplefilter("error", UserWarning)
    function(*arguments)


def run_forked(function, *arguments, directory, optimize=False):
    """Call `function` in a new process, assert that it succeeds, and return its standard output.

    If the tests compile without optimizations, `optimize` selects LIGHT_OPTIMIZATION instead.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    environment = os.environ | {"MPLBACKEND": "agg"}
    if optimize and environment[DISABLE_OPTIMIZATIONS] == "True":
        environment[DISABLE_OPTIMIZATIONS] = "False"
        environment["XLA_FLAGS"] = f"{LIGHT_OPTIMIZATION} {environment.get('XLA_FLAGS', '')}"
    process = context.Process(target=run_child, args=(function, arguments, directory, environment))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0, Path(directory, "stderr").read_text("utf-8")
    return Path(directory, "stdout").read_text("utf-8")
