"""Not a lesson: pytest reads this when `make test` runs the lessons under nbval."""

import tempfile
from pathlib import Path

import pytest

from tools.notebook_files import apart


def pytest_configure(config):
    """The kernels inherit these variables: they use no configured site, and leave nothing in the checkout."""
    if config.getoption("nbval_lax") or config.getoption("nbval"):
        scratch, patch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True), pytest.MonkeyPatch()
        config.add_cleanup(scratch.cleanup)
        config.add_cleanup(patch.undo)
        for name, value in apart(Path(scratch.name)).items():
            patch.setenv(name, value)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    """nbval passes a timed-out cell that survives the interrupt, and excuses all later cells. We do not."""
    report = yield
    if call.when == "call" and getattr(item.parent, "timed_out", False) and not report.failed:
        report.outcome, report.longrepr = "failed", "This cell, or one before it, timed out."
        vars(report).pop("wasxfail", None)
    return report
