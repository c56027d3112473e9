"""The lock and `ctl ask` around a Claude and a Codex that are six months older than the others."""

import pytest

from harness import INPUTLOCK, until
from harness.agents import (
    OLDER,
    RECIPES,
    answer_dialog,
    await_prompt,
    begin_run,
    get_past_the_first_turn,
    press_the_stop_keys,
    started,
)
from harness.model import Fail, Hold
from harness.scripts import in_background
from harness.world import write

pytestmark = pytest.mark.agents
both = pytest.mark.parametrize("name", OLDER)


def ask(world, prompt, *replies):
    world.model.on(prompt, *replies)
    return world.ctl("ask", prompt)


@both
def test_a_run_survives_the_stop_keys_and_its_dialog_can_be_answered(world, name):
    tool = OLDER[name].shell("touch begun; until [ -e go ]; do sleep 0.1; done")
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", tool, then=["FINISHED"])
    pane.banner_shows("WATCH")
    press_the_stop_keys(pane)
    hold.release()
    answer_dialog(pane, name)
    until((world.project / "begun").exists, pane.text)
    pane.banner_shows("WATCH")
    write(world.project / "go", "")
    pane.shows("FINISHED")
    pane.unlocks()


@both
def test_ask_tells_how_each_run_ended(world, name):
    pane = started(world, name)
    get_past_the_first_turn(world, name)
    good = ask(world, "first task", "THE ANSWER")
    assert (good.returncode, good.stdout) == (0, "THE ANSWER\n"), good.stderr + pane.text()

    # That Codex records a failure just as it does an empty reply.
    failed = ask(world, "second task", Fail(400))
    assert failed.returncode == (8 if name == "older-codex" else 6), failed.stderr + pane.text()

    blocked = ask(world, "third task", OLDER[name].shell("touch made"))
    assert blocked.returncode == 7, blocked.stderr + pane.text()
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    assert not (world.project / "made").exists()

    pane.press("a draft")
    pane.shows("a draft")
    pane.press("\x01")  # The cursor is then where it is in an empty editor.
    assert "holds a draft" in world.ctl("send", "mixed").stderr


@both
def test_interrupt_stops_a_run_in_the_middle_of_its_answer(world, name):
    """That Codex ignores Esc while it shows text that arrives."""
    pane = started(world, name)
    world.model.on("long task", ["Begun.\n\n", Hold()])
    asking = in_background(world, "ask", "long task")
    pane.shows("Begun.")
    pane.banner_shows("WATCH")
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    complaint = asking.communicate()[1]
    assert asking.returncode == 6 and "interrupted" in complaint, complaint + pane.text()


def test_ask_reads_a_thread_that_the_older_codex_began(world):
    older = started(world, "older-codex", wrapped=False)
    world.model.on("first task", "FROM BEFORE")
    older.submit("first task")
    older.shows("FROM BEFORE")
    older.submit("/quit")
    older.shows("[exit")

    pane = world.pane(*INPUTLOCK, *RECIPES["codex"].command(world), "resume", "--last")
    pane.shows("FROM BEFORE")
    await_prompt(pane, "codex")
    good = ask(world, "second task", "THE ANSWER")
    assert (good.returncode, good.stdout) == (0, "THE ANSWER\n"), good.stderr + pane.text()
    failed = ask(world, "third task", Fail(400))
    assert failed.returncode == 6 and "scripted failure" in failed.stderr, failed.stderr
