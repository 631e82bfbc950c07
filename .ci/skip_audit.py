"""A pytest plugin that logs outcomes, and a script that fails if a test ran in no environment.

The log holds one line for each outcome: `ran` or `skipped`, a space, and the node id. A test that
is skipped for want of a GPU is not logged.
"""

import os
import sys
from pathlib import Path

LOG_PATH = Path(os.environ["OUTCOME_LOG"])


def read_node_ids(outcome):
    entries = (line.split(" ", 1) for line in LOG_PATH.read_text("utf-8").splitlines())
    return {node_id for logged_outcome, node_id in entries if logged_outcome == outcome}


def get_selectors(node_id):
    """Return the ids under which a skip of this test is logged: its own, and its module's."""
    return {node_id, node_id.partition("::")[0]}


def log_outcome(outcome, report):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the controller receives each report too
        with LOG_PATH.open("a", encoding="utf-8") as log:
            print(outcome, report.nodeid, file=log)


def pytest_addoption(parser):
    parser.addoption(
        "--skipped-and",
        metavar="SUBSTRINGS",
        help="run the tests logged as skipped, and those whose id contains one of these words",
    )


def pytest_collection_modifyitems(config, items):
    if substrings := config.getoption("--skipped-and"):
        skipped = read_node_ids("skipped")
        items[:] = [
            item
            for item in items
            if get_selectors(item.nodeid) & skipped
            or any(substring in item.nodeid for substring in substrings.split())
        ]


def pytest_collectreport(report):
    if report.skipped:
        log_outcome("skipped", report)


def pytest_runtest_logreport(report):
    if report.skipped and "gpu" not in report.keywords:
        log_outcome("skipped", report)
    elif report.when == "call" and not report.skipped:
        log_outcome("ran", report)


if __name__ == "__main__":
    skipped = read_node_ids("skipped")
    if never_run := skipped.difference(*map(get_selectors, read_node_ids("ran"))):
        sys.exit("\n".join(["Skipped, and run in no environment:", *sorted(never_run)]))
    print(f"Each of the {len(skipped)} skipped tests ran in the other environment.")
