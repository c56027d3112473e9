"""Every agent with every ending that it can have: the exit code, the answer and the bottom row."""

import os

import pytest

from harness.agents import EVERY_RECIPE
from harness.endings import recording
from harness.endings_live import SCENES, Stage
from harness.endings_replay import Replay
from harness.endings_table import RECORDED, UNRECORDED, check

GOOD_AND_BAD = [(name, ending) for name in EVERY_RECIPE for ending in ("good", "token_limit")]
LIVE = [
    pytest.param(name, ending, marks=[] if name == "pi" else [pytest.mark.agents])
    for name, ending in GOOD_AND_BAD + UNRECORDED
]


@pytest.mark.parametrize(("name", "ending"), RECORDED)
def test_a_recorded_ending(world, monkeypatch, name, ending):
    replay = Replay(world, name, recording(name, ending, world), monkeypatch)
    results = replay.play()
    assert not os.path.exists(replay.rig.error_log)
    check(name, ending, results)


@pytest.mark.parametrize(("name", "ending"), LIVE)
def test_a_live_ending(world, name, ending):
    stage = Stage(world, name)
    SCENES[ending](stage)
    check(name, ending, stage.results)
