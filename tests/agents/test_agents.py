"""Claude Code, Codex, opencode and Gemini CLI, at pinned versions, against the scripted model."""

import re

import pytest

from harness import hands_off, until
from harness.agents import RECIPES, answer_dialog, started
from harness.model import Fail, Hold
from harness.recordings import DECOYS
from harness.terminals import TOGGLE

pytestmark = pytest.mark.agents
every_agent = pytest.mark.parametrize("name", RECIPES)


def states(world):
    return "".join(
        word[0] for word in re.findall(r"(IDLE|WATCH|OVERRIDE);", (world.root / "log").read_text())
    )


@every_agent
def test_control_the_bare_agent_is_stopped(world, name):
    hold = Hold("word{}\n\n")
    world.model.on("long task", [hold])
    pane = started(world, name, wrapped=False)
    pane.submit("long task")
    until(lambda: hold.ticks > 20)
    for _ in range(1 + (name == "opencode")):
        pane.press("\x1b")
    until(lambda: re.search("(?i)interrupted|cancelled", pane.text()), pane.text)


@every_agent
def test_a_run_with_a_retry_a_tool_and_a_dialog_survives_the_keyboard(world, name):
    hold = Hold("word{}\n\n")
    steps = [DECOYS, hold, RECIPES[name].shell("touch made")]
    world.model.on("long task", Fail(500), steps, [DECOYS, "FINISHED"])
    pane = started(world, name)
    before = len(states(world))
    pane.submit("long task")
    until(lambda: hold.ticks > 20, pane.text)
    pane.send(TOGGLE + "my draft")
    pane.shows("my draft")
    pane.send(TOGGLE)
    for keys in (
        "\x1b",
        "\x1b",
        "\x03",
        "\x03",
        "\x1b[A\x1b[A\x1b[A\x1b[5~\x1b[5~" + "\x1b[6~" * 9,
        "x\r",
    ):
        pane.press(keys)
    pane.shows("my draft")
    pane.banner_shows("› x · not sent")
    pane.press("\x1b")
    pane.send(TOGGLE + "\x15")
    pane.lacks("my draft")
    pane.send(TOGGLE)
    hands_off(1.5)  # So soon after the line's Enter, nothing would answer a dialog.
    hold.release()
    until(lambda: world.status()["activity"] == "blocked", pane.text)
    answer_dialog(pane, name)
    pane.shows("FINISHED")
    pane.unlocks()
    assert (world.project / "made").exists()
    assert re.fullmatch("I*[WO]+I+", states(world)[before:])
    assert not [line for line in pane.history() if "WATCH" in line]


@every_agent
def test_send_then_wait_and_an_abort_unlocks(world, name):
    hold = Hold("word{}\n\n")
    world.model.on("first task", "ONE")
    world.model.on("second task", [hold])
    pane = started(world, name)
    sent = world.ctl("send", "first task\nin two lines")
    assert (sent.stderr, world.ctl("wait").stdout) == ("", "idle\n")
    assert "first task\\nin two lines" in str(world.model.requests)
    pane.shows("ONE")
    pane.press("\x1b[A")
    until(lambda: "two lines" in "".join(pane.lines()[pane.cursor()[0] :]), pane.text)
    assert "holds a draft" in world.ctl("send", "mixed").stderr, pane.text()
    pane.send("\x03")
    pane.submit("second task")
    until(lambda: hold.ticks > 20, pane.text)
    pane.send(TOGGLE)
    for _ in range(1 + (name == "opencode")):
        pane.press("\x1b")
    pane.unlocks()


@every_agent
def test_it_looks_as_it_does_bare(world, name):
    def transcript(pane):
        world.model.on(
            "long task", "".join(f"- row {number}\n" for number in range(60)) + "\nFINISHED"
        )
        pane.submit("long task")
        pane.shows("FINISHED")

        def rows():
            return [re.match(r".*row \d+", line)[0] for line in pane.history() if " row " in line]

        return rows

    bare, wrapped = (
        transcript(started(world, name, wrapped=False, rows=29)),
        transcript(started(world, name)),
    )
    until(lambda: bare() == wrapped() != [], lambda: f"{bare()}\n{wrapped()}")


def test_claudes_background_shell_does_not_hold_the_lock(world):
    command = RECIPES["claude"].shell("touch x; sleep 100", run_in_background=True)
    world.model.on("serve it", command, "SERVING")
    pane = started(world, "claude")
    pane.submit("serve it")
    answer_dialog(pane, "claude")
    pane.shows("SERVING", "1 shell")
    pane.unlocks()


def test_geminis_hand_on_a_quiet_build_does_not_unlock(world):
    world.model.on("build it", RECIPES["gemini"].shell("echo building; sleep 100"))
    pane = started(world, "gemini")
    pane.submit("build it")
    answer_dialog(pane, "gemini")
    until(lambda: "✦" in pane["pane_title"] or "⏲" in pane["pane_title"])
    until(lambda: "✋" in pane["pane_title"], pane.text, timeout=90)
    pane.press("\x1b")
    pane.banner_shows("WATCH · Esc ignored")
