"""A pytest plugin for .ci/run: leaves out the slow tests that have just passed with no optional part installed.

It only ever leaves out a test that the first pass's report shows as passed, so every test runs in one pass or both.
"""

import re
from xml.etree import ElementTree

# The kernels and the kit do not look for optional parts. Any other test may notice them, and so runs in both passes.
UNAFFECTED = re.compile(r"tests/(ops|cpu|kit|cuda(?!/test_runtime))/")


def pytest_addoption(parser):
    parser.addoption("--first-pass", required=True, metavar="FILE", help="the JUnit report of the first pass")


def passed_in(report):
    for case in ElementTree.parse(report).iter("testcase"):
        if not {"skipped", "failure", "error"} & {child.tag for child in case}:
            yield f"{case.get('classname').replace('.', '/')}.py::{case.get('name')}"


def pytest_collection_modifyitems(config, items):
    done = set(filter(UNAFFECTED.match, passed_in(config.getoption("--first-pass"))))
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
    items[:] = [item for item in items if item.nodeid not in done]
