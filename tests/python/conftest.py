"""A test may be skipped only for the machine that it `needs`. With `--no-skips`, any other skip fails."""

import os
import platform
import sys

import pytest


def _has_gpu():
    import torch

    return torch.cuda.is_available()


MACHINE = {
    "a GPU": _has_gpu,
    "Linux": lambda: sys.platform == "linux",
    "two cores": lambda: len(os.sched_getaffinity(0)) >= 2,
    "x86-64": lambda: platform.machine() == "x86_64",
}
_IS_EXCUSED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that is skipped for want of software"
    )


def pytest_runtest_setup(item):
    # A module's marks come first, so that Linux is known before its cores are counted.
    for need in [need for mark in reversed(list(item.iter_markers("needs"))) for need in mark.args]:
        if not MACHINE[need]():
            item.stash[_IS_EXCUSED] = True
            pytest.skip(f"needs {need}")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same data in any order, and on every run."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def _judged(node, report):
    if report.skipped and node.config.getoption("no_skips") and not node.stash.get(_IS_EXCUSED, False):
        report.outcome, report.longrepr = "failed", f"skipped, which --no-skips forbids: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged(item, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged(collector, (yield))
