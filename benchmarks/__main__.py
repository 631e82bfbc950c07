"""python -m benchmarks [name ...], or python -m benchmarks gpu|h100|[h100] features [part ...]"""

import argparse
import os
import platform
from importlib import import_module
from pathlib import Path

import jax

from benchmarks import speed
from benchmarks.cases import CASES
from benchmarks.survey_file import SURVEY_PATH
from benchmarks.workloads.workload import BACKENDS

NAMES = [*CASES, "accuracy", "estimators", "tables", "conditioning", "test-level", "faithfulness"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    choices = f"gpu, h100 or [h100] features, then parts of names; by default {', '.join(NAMES)}"
    parser.add_argument("names", nargs="*", help=choices)
    parser.add_argument("--timeout", type=float, help="seconds for a row; in gpu, for PyTorch")
    parser.add_argument("--output", type=Path, default=SURVEY_PATH, help="features: the CSV file")
    parser.add_argument("--photos", help="a directory of photos for faithfulness")
    parser.add_argument("--backend", choices=BACKENDS, help="gpu, h100: only this back end")
    parser.add_argument("--no-torch", action="store_true", help="gpu: omit the PyTorch peers")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[1, 4, 16, 64, 256], help="gpu: divide the sizes"
    )
    arguments = parser.parse_intermixed_args()
    names = arguments.names or NAMES
    backends = [arguments.backend] if arguments.backend else BACKENDS
    # Each library runs in its own process, and all of them share one accelerator.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if names[0] == "gpu":
        torch_timeout = None if arguments.no_torch else arguments.timeout or 150
        print_report = import_module("benchmarks.gpu.report").print_report
        raise SystemExit(not print_report(names[1:], backends, arguments.shrink, torch_timeout))
    if names[0] == "h100":
        import_module("benchmarks.h100.report").print_report(names[1:], backends)
        return
    if names[0] != "features" and (unknown := set(names) - set(NAMES)):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

    print(
        f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}\n"
    )
    if names[0] == "features":
        import_module("benchmarks.survey").print_report(
            names[1:], arguments.timeout or 300, arguments.output
        )
        return
    if case_names := [name for name in names if name in CASES]:
        speed.print_report(case_names, arguments.timeout or 180)
    reports = {
        "accuracy": lambda: import_module("benchmarks.accuracy").print_report("accuracy.png"),
        "estimators": lambda: import_module("benchmarks.estimators").print_report(),
        "tables": lambda: import_module("benchmarks.estimators").print_table_report(),
        "conditioning": lambda: import_module("benchmarks.estimators").print_conditioning_report(),
        "test-level": lambda: import_module("benchmarks.estimators").print_test_level_report(),
        "faithfulness": lambda: import_module("benchmarks.faithfulness").print_report(
            arguments.photos
        ),
    }
    for name in filter(names.__contains__, reports):
        try:
            reports[name]()
        except ModuleNotFoundError as error:
            print(f"Skipped {name}: {error.name} is not installed.\n")


if __name__ == "__main__":
    main()
