"""A run that is over before the agent's screen is read, or before the agent has drawn it."""

import json

import pytest

from harness.agents import all_five, started
from harness.model import Fail
from harness.rig import Rig
from harness.world import write
from inputlock import ControlRequest, as_message

SPINNER = "   ■■■⬝⬝⬝⬝⬝  esc interrupt"
DONE = ["     fine", "", "     ▣  Build · m · 39ms"]
FAILED = ["  ┃  scripted failure", "", "     ▣  Build · m"]


def asked(prompt):
    return ["  ┃", f"  ┃  {prompt}", "  ┃", ""]


def frame(transcript, footer="   ctrl+p commands", sidebar=""):
    """opencode's screen, with the cursor in an empty editor."""
    editor = ["", "  ┃", "  ┃", "  ┃", "  ┃  Build · m mock"]
    rows = [f"{row:62}{sidebar}" for row in [*[""] * 23, *transcript, *editor][-27:]]
    rows += ["  ╹" + "▀" * 57, footer]
    return "\x1b[?2026h\x1b[H\x1b[2J" + "\r\n".join(rows) + "\x1b[25;6H\x1b[?2026l"


def opencode(folder, transcript, **parts):
    rig = Rig(folder, "opencode")
    rig.say("\x1b[?2004h" + frame(transcript, **parts))
    rig.wait(3)
    return rig


def ask(rig, prompt):
    pipe = rig.connect(as_message(ControlRequest("ask", prompt)))
    assert prompt.encode() in rig.passed(), pipe.outgoing
    rig.wait(0.4)
    assert rig.passed() == b"\r"
    return pipe


def ending(rig, pipe):
    """The outcome, or None while ask waits."""
    rig.wait(1)
    return json.loads(pipe.outgoing)["value"]["status"]["outcome"] if pipe.outgoing else None


def runs(rig):
    rig.wait(1)
    return rig.ctl("status")["value"]["status"]["runs"]


def test_a_spinner_that_the_next_frame_replaces_at_once_is_a_run(tmp_path):
    rig = opencode(tmp_path, [*asked("one"), *DONE])
    typed = [*asked("one"), *DONE, *asked("two")]
    rig.say(frame(typed, SPINNER) + frame([*typed, *FAILED]))
    assert runs(rig) == 1
    assert (rig.state, rig.ctl("status")["value"]["status"]["outcome"]) == ("IDLE", "error")


def test_a_spinner_that_stays_is_one_run(tmp_path):
    rig = opencode(tmp_path, [])
    rig.say(frame(asked("one"), SPINNER) * 3)
    assert runs(rig) == 1
    rig.say(frame(asked("one"), SPINNER) + frame([*asked("one"), *DONE]))
    assert runs(rig) == 1


@pytest.mark.parametrize(
    ("agent", "output"),
    [
        ("gemini", "\x1b]0;✦ Working\x07\x1b]0;◇ Ready\x07"),
        ("mine", "\x1b]9;4;3\x07\x1b]9;4;0\x07"),
    ],
)
def test_a_signal_that_is_taken_back_in_the_same_read_is_a_run(tmp_path, agent, output):
    write(tmp_path / "inputlock/config.json", {"agents": {"mine": {"progress": True}}})
    rig = Rig(tmp_path, agent)
    rig.say(output)
    assert runs(rig) == 1
    rig.say(output)
    assert (runs(rig), rig.state) == (2, "IDLE")


@pytest.mark.parametrize(
    ("states", "count"),
    [("idle done", 1), ("done error done", 2), ("done done", 0), ("done idle", 0)],
)
def test_a_report_of_another_ending_is_a_run(tmp_path, states, count):
    rig = Rig(tmp_path, "claude")
    for state in states.split():
        rig.say(f"\x1b]7501;state={state}\x07")
    assert runs(rig) == count


@pytest.mark.parametrize("sidebar", ["", "LSPs are disabled"])
@pytest.mark.parametrize(("result", "outcome"), [(DONE, "done"), (FAILED, "error")])
def test_ask_sees_a_run_that_drew_no_spinner(tmp_path, sidebar, result, outcome):
    before = [*asked("one"), *DONE]
    rig = opencode(tmp_path, before, sidebar=sidebar)
    pipe = ask(rig, "two")
    rig.say(frame([*before, *asked("two"), *result], sidebar=sidebar))
    assert ending(rig, pipe) == outcome


def test_ask_sees_a_repeated_failure_that_leaves_the_screen_as_it_was(tmp_path):
    failures = [*asked("again"), FAILED[0], ""] * 6
    rig = opencode(tmp_path, [*failures, FAILED[-1]])
    pipe = ask(rig, "again")
    rig.say(frame([*failures, *asked("again"), FAILED[-1]]) + frame([*failures, FAILED[-1]]))
    assert ending(rig, pipe) == "error"


@pytest.mark.parametrize(
    "meanwhile",
    [
        [*asked("again"), *DONE],
        [" " * 40 + "a toast", *asked("again"), *DONE],
        [*asked("again"), *DONE, *asked("again")],
    ],
)
def test_ask_does_not_take_the_run_before_for_its_own(tmp_path, meanwhile):
    before = [*asked("again"), *DONE]
    rig = opencode(tmp_path, before)
    pipe = ask(rig, "again")
    rig.say(frame(meanwhile))
    assert ending(rig, pipe) is None
    rig.say(frame([*before, *asked("again"), *FAILED]))
    assert ending(rig, pipe) == "error"


def test_ask_waits_on_if_the_spinner_comes_late(tmp_path):
    rig = opencode(tmp_path, DONE)
    pipe = ask(rig, "one")
    rig.say(frame([*asked("one"), FAILED[-1]]))
    rig.wait(0.1)
    rig.say(frame([*asked("one"), FAILED[-1]], SPINNER))
    assert ending(rig, pipe) is None
    rig.say(frame([*asked("one"), *DONE]))
    assert ending(rig, pipe) == "done"


@all_five
def test_each_real_agent_in_a_pane_wide_enough_for_a_sidebar(world, name):
    pane = started(world, name, rows=20, columns=170)
    for index, code in enumerate([0, 6, 6, 0, 0, 0]):
        answer = f"ANSWER {index}."
        world.model.on(f"task {index}x", *([Fail(400)] * 12 if code else [answer]))
        asked = world.ctl("ask", f"task {index}x")
        assert asked.returncode == code, asked.stderr + pane.text()
        assert code or answer in asked.stdout, asked.stdout
