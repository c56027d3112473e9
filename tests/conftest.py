import os
import sys
from collections import Counter

import pytest

from harness import LEFT_OUT, TOOLS, Policy
from harness.chat import ChatRig
from harness.platforms import (
    allow_many_descriptors,
    is_selected,
    require_what_is_known,
    use_a_long_tmpdir,
)
from harness.puppet import WORKING
from harness.rig import Rig
from harness.world import World
from inputlock import Painter


def pytest_addoption(parser):
    parser.addoption("--platform", default=sys.platform, help="select the tests for this system")
    parser.addoption("--bsd", action="store_true", help="tests/run --bsd gives this option")
    parser.addoption("--quick", action="store_true", help="leave out what needs more than Python")
    parser.addoption(
        "--require-programs", action="store_true", help="fail a test whose program is missing"
    )


def pytest_configure(config):
    allow_many_descriptors()
    # curses keeps the first terminal that a process names, so no test may be the one to name it.
    Painter({"TERM": "xterm-256color"})
    Policy.is_quick = config.option.quick
    Policy.skips_if_missing = not config.option.require_programs
    # Plain pytest should find what an earlier tests/run has fetched.
    fetched = str(TOOLS / "conda/bin")
    if fetched not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([fetched, *os.get_exec_path()])


def pytest_collection_modifyitems(config, items):
    options = config.option
    selected = []
    deselected = []
    for test in items:
        if is_selected(test, options.platform, options.bsd, has_paths=bool(options.file_or_dir)):
            selected.append(test)
        else:
            deselected.append(test)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_runtest_setup(item):
    require_what_is_known(item)


def pytest_report_teststatus(report):
    """Counts what `--quick` leaves out under a word of its own, and prints no letter for it."""
    if report.skipped and LEFT_OUT in str(report.longrepr):
        return "left out", "", "LEFT OUT"
    return None


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("left out", [])
    needs = Counter(report.longrepr[2].partition(LEFT_OUT)[2] for report in reports)
    if needs:
        counts = ", ".join(f"{name} ({count})" for name, count in needs.most_common())
        terminalreporter.write_line(f"--quick left out {len(reports)} tests, which need: {counts}")


@pytest.fixture
def world(pytestconfig):
    with World() as world:
        if pytestconfig.option.bsd:
            use_a_long_tmpdir(world)
        yield world
        # The wrapper survives its own errors, so a test could otherwise pass over one.
        assert not world.error_log.exists(), world.error_log.read_text()


@pytest.fixture
def idle(tmp_path):
    """A wrapper on a clock that the test moves, around a program that takes pastes."""
    rig = Rig(tmp_path)
    rig.say("\x1b[?2004h")
    yield rig
    assert not os.path.exists(rig.error_log)


@pytest.fixture
def rig(idle):
    """The same, in WATCH."""
    idle.say(WORKING)
    idle.wait(1)
    return idle


@pytest.fixture
def chat(tmp_path):
    """An open chat, while the main agent works."""
    rig = ChatRig(tmp_path)
    rig.say(WORKING)
    rig.open()
    yield rig
    assert not os.path.exists(rig.error_log)
