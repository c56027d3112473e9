import os

import pytest

from harness.chat import ChatRig
from harness.puppet import WORKING
from harness.rig import Rig
from harness.world import World


@pytest.fixture
def world():
    with World() as world:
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
