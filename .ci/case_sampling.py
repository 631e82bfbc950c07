"""A pytest plugin that runs every third case of some parametrized tests, to bound CI's duration.

Which third depends on a checksum of the package's source. So a run can be repeated, and successive
changes run all the cases.
"""

import zlib
from collections import defaultdict

import pytest
from skip_audit import get_selectors, read_node_ids

STRIDE = 3


def pytest_addoption(parser):
    parser.addoption(
        "--sample-cases",
        metavar="SUBSTRINGS",
        default="",
        help="run a third of the cases of each test whose id contains one of these words",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    substrings, cases = config.getoption("--sample-cases").split(), defaultdict(list)
    for item in items:
        if any(substring in item.nodeid for substring in substrings):
            cases[item.nodeid.partition("[")[0]].append(item)
    checksum, skipped, omitted = 0, read_node_ids("skipped"), set()
    for path in sorted(config.rootpath.glob("jaxinfo/**/*.py")):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    for name, group in cases.items():
        # Each test has its own offset, so that together they cover every family.
        offset = (checksum + zlib.crc32(name.encode())) % min(STRIDE, len(group))
        omitted |= set(group) - set(group[offset::STRIDE])
    items[:] = [x for x in items if x not in omitted or get_selectors(x.nodeid) & skipped]
