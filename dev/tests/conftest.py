"""The fixtures, the choice of tests by ONLY, and the report.

Each test has a label: its file, its name and its first three parameters, as in
`gradients.matrix fp32 | 2 | --cp 2`. The environment variable ONLY holds words, and a test runs if
its label contains one of them. The report has one line for each test, and ends with the totals.

A test that is marked `sweep(n)` has too many cases for `make test`, which runs every n-th of them.
`make test-sweeps` runs the others, by setting SWEEPS=1. With ONLY, every case that matches runs.
"""

import os
import shlex
import tempfile
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

# With these set, pytest prints a full diff of unequal values, which is too slow for checkpoints.
os.environ.pop("CI", None)
os.environ.pop("BUILD_NUMBER", None)


@pytest.fixture
def tmp():
    """An empty folder. Its path contains a space, to catch missing quotes."""
    with tempfile.TemporaryDirectory(prefix="gpt_cp ") as folder:
        yield Path(folder)


@pytest.fixture
def note(record_property):
    """A function that adds a text, such as a measured error, to the test's line in the report."""
    return lambda text: record_property("note", text)


def pytest_xdist_auto_num_workers():
    """One more than the cores, because tests spend part of their time waiting."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores + 1, 8)


def is_printable(parameter):
    """A file's content or a function would make a name that is long and differs between runs."""
    return not isinstance(parameter, bytes) and not callable(parameter)


def pytest_make_parametrize_id(val, argname):
    return str(val)[:110] if is_printable(val) else argname


def label_of(test):
    area = test.path.stem.partition("_")[2]
    parameters = list(test.callspec.params.values()) if hasattr(test, "callspec") else []
    shown = " | ".join(str(value)[:110] for value in parameters[:3] if is_printable(value))
    return f"{area}.{test.originalname.removeprefix('test_')} {shown}".strip()


def pytest_collection_modifyitems(config, items):
    words = shlex.split(os.environ.get("ONLY", ""))
    selected, deselected = [], []
    cases = Counter()
    for test in items:
        label = label_of(test)
        test.user_properties.append(("label", label))
        sweep = test.get_closest_marker("sweep")
        is_for_sweeps = bool(sweep) and cases[test.function] % sweep.args[0] != 0
        cases[test.function] += 1
        if words:
            runs = any(word in label for word in words)
        else:
            runs = is_for_sweeps == bool(os.environ.get("SWEEPS"))
        (selected if runs else deselected).append(test)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


class Report:
    """It runs in the main process, which receives the results of the workers."""

    def __init__(self, terminal):
        self.terminal = terminal

    def count(self, *outcomes):
        return sum(len(self.terminal.stats.get(outcome, [])) for outcome in outcomes)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self):
        """Removes pytest's progress dots."""
        outcome, _, word = yield
        return outcome, "", word

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        properties = dict(report.user_properties)
        label = properties.get("label", report.nodeid)  # a crashed worker sends no label
        line = f"{report.outcome:8}{report.duration:5.1f}s  {label}"
        if report.skipped:
            _, _, reason = report.longrepr
            line += f": {reason.removeprefix('Skipped: ')}"
        elif "note" in properties:
            line += f": {properties['note']}"
        self.terminal.write_line(line)
        self.terminal.flush()

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and os.environ.get("ONLY"):
            self.terminal.write_line(f"error: no test matches ONLY={os.environ['ONLY']}")
        if session.exitstatus == pytest.ExitCode.OK and not self.count("passed"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self):
        passed, failed = self.count("passed"), self.count("failed", "error")
        skipped = self.count("skipped")
        self.terminal.write_line(f"{passed} passed, {failed} failed, {skipped} skipped")


def pytest_sessionstart(session):
    config = session.config
    if not hasattr(config, "workerinput") and not config.option.collectonly:
        config.pluginmanager.register(Report(config.pluginmanager.get_plugin("terminalreporter")))
