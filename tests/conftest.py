import os
import sys

import pytest

from harness.chat import ChatRig
from harness.platforms import allow_many_descriptors, is_selected, use_a_long_tmpdir
from harness.puppet import WORKING
from harness.rig import Rig
from harness.world import World


def pytest_addoption(parser):
    parser.addoption("--platform", default=sys.platform, help="select the tests for this system")
    parser.addoption("--bsd", action="store_true", help="tests/run --bsd gives this option")


def pytest_configure():
    allow_many_descriptors()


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
