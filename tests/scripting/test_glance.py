"""Several agents at a glance: the last run's result, the bell, names, and the log."""

import json
import shlex
import types

import pytest

from harness import INPUTLOCK, hands_off, installed, until
from harness.model import Hold
from harness.puppet import BLOCKED, DONE, WORKING
from harness.scripts import background, wrapped
from harness.world import write
from inputlock import Status, ring_for_news

ENDINGS = {"done": "✓ done", "error": "✗ failed"}


def runs(puppet, pane, state="done"):
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    puppet.say(DONE.replace("done", state))
    pane.unlocks()


@pytest.mark.parametrize("state", ["done", "error"])
def test_the_result_shows_everywhere_until_the_next_key(world, state):
    puppet, pane = wrapped(world)
    runs(puppet, pane, state)
    ending = ENDINGS[state]
    pane.banner_shows(ending)
    until(lambda: pane["@inputlock_result"] == pane.banner(), pane.text)
    assert pane.banner() in world.ctl("list").stdout
    status = world.status()
    assert status["result"] == ending[2:] and 0 <= status["took"] < 60
    pane.send("\x1b[I")
    hands_off()
    assert ending in pane.banner()
    pane.press("x")
    until(lambda: not (pane.banner() or pane["@inputlock_result"]), pane.text)
    assert (world.status()["result"], world.status()["outcome"]) == (None, state)


def test_an_unknown_outcome_is_no_success(world):
    _, pane = wrapped(world)
    world.ctl("state", "working")
    pane.banner_shows("WATCH")
    world.ctl("state", "idle")
    pane.banner_shows("ended ")


def test_a_stopped_run_of_pi_says_so(world):
    world.model.on("long task", [Hold()])
    pane = world.pi()
    world.ctl("send", "long task")
    pane.banner_shows("WATCH")
    world.ctl("interrupt")
    pane.banner_shows("stopped ")
    assert "the last run stopped" in world.ctl("read").stderr


def test_focus_goes_to_a_dialog_and_then_to_a_result(world):
    finished, asking, _ = (wrapped(world, name) for name in ("a", "b", "c"))
    runs(*finished)
    asking[0].say(BLOCKED)
    asking[1].banner_shows("DIALOG")
    assert json.loads(world.ctl("--json", "focus").stdout)["pane"] == asking[1].id
    asking[0].say(WORKING)
    asking[1].banner_shows("WATCH")
    assert json.loads(world.ctl("--json", "focus").stdout)["pane"] == finished[1].id


@pytest.mark.parametrize("is_on", [True, False])
def test_the_bell_rings_at_a_dialog_and_after_a_long_run(is_on):
    rung = []
    display = types.SimpleNamespace(ring=lambda: rung.append(step))
    steps = {
        "working": Status(activity="working"),
        "dialog": Status(activity="blocked"),
        "unlocked at it": Status(activity="blocked", state="override"),
        "long run": Status(took=10.1, result="ended"),
        "its late outcome": Status(took=10.1, result="done"),
        "next run": Status(activity="working"),
        "short run": Status(took=9.9, result="done"),
    }
    for before, step in zip([Status(), *steps.values()], steps):
        ring_for_news({"bell": is_on}, display, before, steps[step])
    assert rung == ["dialog", "long run"] * is_on


def test_tmux_flags_the_window_whose_bell_rang(world):
    write(world.config, {"bell": True})
    puppet, pane = wrapped(world)
    world.tmux("new-window", "-t", pane["session_id"], "cat")
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    assert pane["window_bell_flag"] == "0"
    puppet.say(BLOCKED)
    until(lambda: pane["window_bell_flag"] == "1")


@pytest.mark.linux
def test_tmux_names_the_window_after_the_agent(world):
    pane = world.pane("sh", "-i")
    pane.submit(shlex.join(map(str, [*INPUTLOCK, "--agent", "opencode", "cat"])))
    pane.banner_shows("guards opencode")
    until(lambda: pane["pane_current_command"] == "opencode", pane.text)
    until(lambda: pane.press("x") or pane["window_name"] == "opencode", pane.text)


def test_a_folders_name_is_a_target_unless_it_is_an_agents_or_a_given_name(world):
    panes = {}
    for folder, options in {"api": [], "web": [], "claude": [], "x": ["--name", "web"]}.items():
        (world.root / folder).mkdir()
        argv = [*INPUTLOCK, *options, "--agent", "codex", "cat"]
        panes[folder] = world.pane(*argv, cwd=world.root / folder)
        panes[folder].banner_shows("guards")

    def found(target):
        reply = json.loads(world.ctl("--target", target, "--json", "status").stdout)
        return reply.get("pane") or reply["code"]

    assert list(map(found, ["api", "web", "claude"])) == [panes["api"].id, panes["x"].id, 3]


def test_with_a_timeout_an_action_waits_for_its_target(world):
    gone = world.ctl("--target", "late", "--timeout", "0.3", "status")
    assert gone.returncode == 3
    world.model.on("a task", "ANSWER")
    asking = background(world, *INPUTLOCK, "ctl", "--target=late", "--timeout=99", "ask", "a task")
    hands_off()
    world.pane(*INPUTLOCK, "--name", "late", installed("pi", "pi"))
    assert asking.communicate()[0] == "ANSWER\n"


def test_the_log_has_each_change_of_title_and_report_and_the_pattern(world):
    log = world.root / "log"
    puppet, pane = wrapped(world, "puppet", "--agent", "gemini", "--log", log)
    puppet.say("\x1b]0;✦ Working\x07" * 2)
    pane.banner_shows("WATCH")
    puppet.say(DONE)
    pane.unlocks()
    lines = [line.split(" ", 2)[2] for line in log.read_text().splitlines()]
    assert lines[1:4] == [
        "title: ✦ Working",
        "WATCH; working, by title (workingTitle)",
        "status report: state=done",
    ]
