"""The row says so when a prompt sets a known agent drawing, and the lock has seen no run."""

import pytest

from harness.puppet import DONE, WORKING
from harness.rig import Rig

WARNING = "sees no run"


@pytest.fixture
def codex(tmp_path):
    rig = Rig(tmp_path, "codex")
    rig.say("\x1b[?2004h")
    return rig


def draw(rig, seconds):
    """A spinner that no profile knows."""
    for frame in range(seconds * 4):
        rig.say(f"\rPondering {frame}")
        rig.wait(0.25)


def test_it_warns_once_and_names_the_doctor(codex):
    codex.spell("fix it\r")
    draw(codex, 6)
    assert "inputlock sees no run, and is not locking" in codex.banner()
    assert "--doctor" in codex.banner()
    assert codex.press("\x1b") == b"\x1b"

    codex.wait(60)
    assert WARNING not in codex.banner()
    codex.spell("again\r")
    draw(codex, 6)
    assert WARNING not in codex.banner()


def test_a_short_answer_does_not_warn_and_a_later_long_one_does(codex):
    codex.spell("fix it\r")
    draw(codex, 2)
    codex.wait(5)
    assert WARNING not in codex.banner()
    codex.spell("again\r")
    draw(codex, 6)
    assert WARNING in codex.banner()


def test_a_run_that_was_seen_does_not_warn_though_the_drawing_goes_on(codex):
    codex.spell("fix it\r")
    codex.say(WORKING)
    draw(codex, 1)
    codex.say(DONE)
    draw(codex, 5)
    assert WARNING not in codex.banner()


@pytest.mark.parametrize("typed", ["", "\r", "/model\r"], ids=["nothing", "enter", "a command"])
def test_drawing_that_follows_no_prompt_does_not_warn(codex, typed):
    codex.spell(typed)
    draw(codex, 6)
    assert WARNING not in codex.banner()


def test_the_echo_of_the_next_prompt_does_not_warn(codex):
    codex.spell("fix it\r")
    for letter in "abcdef":
        codex.type(letter)
        draw(codex, 1)
    assert WARNING not in codex.banner()


def test_a_program_that_is_no_known_agent_does_not_warn(idle):
    idle.spell("make all\r")
    draw(idle, 6)
    assert WARNING not in idle.banner()
