"""A script at a dialog: read, keys, ask --resume, and send --when-idle."""

import re
import shlex

import pytest

from harness import INPUTLOCK, hands_off, installed, until
from harness.agents import RECIPES, started
from harness.model import Call, Hold, text_of
from harness.pi import GATE
from harness.puppet import WORKING
from harness.scripts import background, wrapped


def at_a_dialog(world, name):
    if name == "pi":
        world.extension("gate", GATE)
        world.model.on("guarded", Call("bash", {"command": "touch made"}), "FINISHED")
        pane = world.pi()
    else:
        world.model.on("guarded", RECIPES[name].shell("touch made"), "FINISHED")
        pane = started(world, name)
    assert world.ctl("ask", "guarded").returncode == 7, pane.text()
    return pane


AGENTS = ["claude", "codex", "opencode", "gemini"]


@pytest.mark.parametrize(
    "name", ["pi", *(pytest.param(name, marks=pytest.mark.agents) for name in AGENTS)]
)
def test_a_script_reads_a_dialog_answers_it_and_gets_the_answer(world, name):
    pane = at_a_dialog(world, name)
    dialog = world.ctl("read")
    assert re.search("Yes|Allow once", dialog.stdout) and not dialog.stderr
    hands_off(1)  # Agents ignore keys at a dialog that has only just opened.
    assert world.ctl("keys", "enter").returncode == 0
    resumed = world.ctl("ask", "--resume")
    assert (resumed.returncode, resumed.stdout) == (0, "FINISHED\n"), pane.text()
    assert (world.project / "made").exists()
    assert "no ask has left" in world.ctl("ask", "--resume").stderr


def test_resume_waits_for_a_person_to_answer(world):
    pane = at_a_dialog(world, "pi")
    assert world.ctl("ask", "--resume", "--timeout", "0.5").returncode == 4
    resuming = background(world, *world.ctl_command("ask", "--resume"))
    pane.banner_shows("DIALOG · Enter answers it")
    pane.press("\r")
    assert resuming.communicate()[0] == "FINISHED\n"


def test_resume_after_a_timeout_gives_that_runs_answer_and_no_later_one(world):
    hold = Hold()
    world.model.on("slow task", [hold, "SLOW"])
    world.model.on("other task", "OTHER")
    pane = world.pi()
    assert world.ctl("ask", "--timeout", "2", "slow task").returncode == 4
    hold.release()
    pane.shows("SLOW")
    pane.unlocks()
    pane.submit("other task")
    pane.shows("OTHER")
    assert world.ctl("ask", "--resume").stdout.endswith("SLOW\n")


def test_when_idle_holds_each_prompt_for_a_run_of_its_own(world):
    hold = Hold()
    world.model.on("long task", [hold], "FINISHED")
    pane = world.pi()
    world.ctl("send", "long task")
    hold.wait()
    held = [background(world, *world.ctl_command("send", "--when-idle", f"then {n}")) for n in "12"]
    hands_off(2)
    assert "then" not in pane.text() and all(each.poll() is None for each in held)
    hold.release()
    assert [each.wait() for each in held] == [0, 0]
    world.ctl("wait")
    last = [text_of(request["messages"][-1]) for request in world.model.requests]
    assert sorted(last) == ["long task", "then 1", "then 2"]


def test_keys_pass_the_lock_as_a_terminal_sends_them(world):
    puppet, pane = wrapped(world)
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    names = "Down shift+tab Y space ctrl+c alt+b backspace pgdn esc enter".split()
    assert world.ctl("keys", *names).returncode == 0
    until(lambda: puppet.heard() == b"\x1b[B\x1b[ZY \x03\x1bb\x7f\x1b[6~\x1b\r", puppet.heard)


@pytest.mark.parametrize(
    "arguments", ["keys enter", "--target a keys", "--target a keys down entre", "wait --resume"]
)
def test_bad_usage_presses_nothing(world, arguments):
    puppet, _ = wrapped(world, "a", "--name", "a")
    assert world.run(*INPUTLOCK, "ctl", *arguments.split()).returncode == 2
    assert puppet.heard() == b""


@pytest.mark.parametrize("prefix", [[], ["env", "-u", "INPUTLOCK_SOCKET"]])
def test_an_agent_cannot_press_its_own_keys(world, prefix):
    call = [*prefix, *INPUTLOCK, "ctl", "--target=me", "--timeout=20", "keys", "y"]
    pane = world.pane(*INPUTLOCK, "--name", "me", "sh", "-c", f"{shlex.join(map(str, call))}; cat")
    pane.shows("the wrapper that it runs under")


def test_resume_is_for_the_latest_ask_even_if_that_was_never_sent(world):
    world.model.on("slow task", [Hold()])
    world.pi()
    assert world.ctl("ask", "--timeout", "2", "slow task").returncode == 4
    assert world.ctl("ask", "--timeout", "1", "--when-idle", "second").returncode == 4
    assert "no ask has left" in world.ctl("ask", "--resume", "--timeout", "9").stderr


def test_a_prompt_at_the_start_does_not_displace_the_one_on_the_command_line(world):
    asking = background(
        world, *INPUTLOCK, "ctl", "--target=me", "--timeout=99", "ask", "--when-idle", "second"
    )
    world.pane(*INPUTLOCK, "--name", "me", installed("pi", "pi"), "first")
    assert asking.wait() == 0
    assert [text_of(each["messages"][-1]) for each in world.model.requests] == ["first", "second"]
