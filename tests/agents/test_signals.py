"""From reports, titles and screens to working, blocked or idle."""

import base64
import random

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.recordings import recording
from harness.rig import Rig, configured
from harness.world import write
from inputlock import agent_for, find_agent


def report(fields):
    return f"\x1b]7501;{fields}\x07"


def title(text):
    return f"\x1b]0;{text}\x07"


def working_at(message):
    return report(f"state=working:msg={base64.b64encode(message.encode()).decode()}")


@pytest.mark.parametrize(
    ("agent", "output", "activity"),
    [
        ("", report("state=working:future=1:msg=%%%"), "working"),
        ("", WORKING + report("state=unheard-of"), "working"),
        ("", WORKING + report("state=error"), "idle"),
        ("", WORKING + report("state=clear"), "idle"),
        ("", WORKING + "\x1bc", "idle"),
        ("", WORKING + "\x1b]133;A\x07", "idle"),
        ("", report("state=working:msg=" + "A" * 5000), "idle"),
        ("", DONE + report("state=working:id=task"), "idle"),
        ("", report("state=working:id=task"), "working"),
        ("", DONE + report("state=blocked:id=a/b"), "blocked"),
        ("", report("state=blocked:id=a/b") + report("state=clear:id=a"), "idle"),
        ("", report("state=blocked:id=ab") + report("state=clear:id=a"), "blocked"),
        ("", title("✦ Working") + "esc to interrupt", "idle"),
        ("claude", working_at("2 shells still running"), "idle"),
        ("claude", working_at("1 monitor still running"), "idle"),
        ("claude", working_at("1 shell, 2 monitors still running"), "idle"),
        ("claude", working_at("1 shell, 1 agent still running"), "working"),
        ("claude", title("◐ Task"), "working"),
        ("claude", title("◐ Task") + DONE, "idle"),
        ("claude", title("◐ Task") + DONE + report("state=clear"), "working"),
        ("codex", title("⠹ project"), "working"),
        ("codex", title("[mosh] ⠹ project"), "working"),
        ("gemini", title("[mosh] ✦  Working"), "working"),
        ("gemini", title("⏲ Working"), "working"),
        ("gemini", title("✋ Action Required") + "╰──╯\r\n Shell awaiting input", "working"),
        ("gemini", title("✋ Action Required") + "╰──╯", "blocked"),
    ],
)
def test_cases(tmp_path, agent, output, activity):
    rig = Rig(tmp_path, agent)
    rig.say(output)
    rig.wait(600)
    assert rig.activity == activity


@pytest.mark.parametrize(
    "name", ["pi-fullscreen", "pi-regular", "claude", "codex", "opencode", "gemini"]
)
def test_recordings_that_quote_every_marker(tmp_path, name):
    rig, rng = Rig(tmp_path, name.partition("-")[0]), random.Random(0)
    for activity, data in recording(name):
        seen = set()
        while data:
            size = rng.randint(1, 2000)
            rig.say(data[:size])
            rig.wait(0.005)
            seen.add(rig.activity)
            data = data[size:]
        rig.wait(0.4)
        assert rig.activity == activity
        assert activity != "working" or "blocked" not in seen


@pytest.mark.parametrize(
    ("agent", "footer"), [("claude", "Esc to cancel"), ("codex", "Press enter to confirm")]
)
@pytest.mark.parametrize("drawn", [True, False])
def test_an_esc_between_the_report_and_the_dialog_is_dropped(tmp_path, agent, footer, drawn):
    rig = Rig(tmp_path, agent)
    rig.say(WORKING + BLOCKED)
    assert rig.press("\x1b") == b""
    rig.say(footer * drawn)
    rig.wait(0 if drawn else 1)
    assert rig.press("\r") == b"\r"


def test_no_key_read_after_a_screen_signal_passes(tmp_path):
    rig = Rig(tmp_path, "opencode")
    rig.say("   ■■■⬝⬝⬝⬝⬝  esc interrupt")
    assert rig.type("\x03") == b""
    rig.say("\x1b[?2026h\x1b[2K")
    rig.wait(0.1)
    assert rig.type("\x03") == b""


@pytest.mark.parametrize(
    ("before", "hook", "after", "activity"),
    [
        (DONE, "idle", WORKING, "working"),
        (WORKING, "idle", WORKING, "working"),
        (WORKING, "blocked", WORKING, "working"),
        (DONE, "working", WORKING + DONE, "idle"),
        (DONE, "working", "other output", "working"),
        ("", "idle", title("◐ Task"), "working"),
        (title("◐ Task"), "blocked", title("◑ Task"), "blocked"),
    ],
)
def test_a_newer_report_outranks_a_hook(tmp_path, before, hook, after, activity):
    rig = Rig(tmp_path, "claude")
    rig.say(before)
    rig.ctl("state", hook)
    assert rig.activity == hook
    rig.say(after)
    assert rig.activity == activity


def test_half_a_frame_does_not_delay_a_title(tmp_path):
    rig = Rig(tmp_path, "gemini")
    rig.say(title("✦ Working") + "\x1b[?2026h")
    assert rig.type("\x03") == b""


def test_a_user_adds_and_changes_rows(tmp_path):
    rows = {"mine": {"commands": ["my-cli"], "progress": True, "passKeys": ["Ctrl+O"]}}
    rows["gemini"] = {"workingTitle": "^busy"}
    write(tmp_path / "inputlock/config.json", {"agents": rows})
    assert [agent_for(name, rows) for name in ("/opt/my-cli", "gemini", "mine")] == [
        "mine",
        "gemini",
        "",
    ]
    rig = Rig(tmp_path, "mine")
    rig.say("\x1b]9;4;3\x07")
    assert rig.press("\x1b[A\x0f") == b"\x0f"
    rig.say("\x1b]9;4;0\x07")
    assert rig.state == "IDLE"
    rig = Rig(tmp_path, "gemini")
    rig.say(title("busy"))
    assert rig.type("x") == b""
    assert rig.state == "WATCH"


@pytest.mark.parametrize(
    ("states", "count"),
    [("idle done", 1), ("done error done", 2), ("done done", 0), ("done idle", 0)],
)
def test_a_report_of_another_ending_is_a_run(tmp_path, states, count):
    rig = Rig(tmp_path, "claude")
    for state in states.split():
        rig.say(report(f"state={state}"))
    assert rig.ctl("status")["value"]["status"]["runs"] == count


@pytest.mark.parametrize(
    "row",
    [
        {"workingScreen": "busy", "blockedScreen": "allow"},
        {"workingTitle": "busy", "blockedScreen": "allow"},
        {"workingTitle": "busy", "blockedTitle": "allow"},
        {"progress": True, "blockedScreen": "allow"},
    ],
    ids=str,
)
def test_where_a_rows_signs_of_work_and_of_a_dialog_both_show_the_dialog_wins(tmp_path, row):
    rig = configured(tmp_path, "mine", agents={"mine": row})
    rig.say(report("state=clear") + title("busy, allow?") + "\x1b]9;4;3\x07busy, allow?")
    assert rig.press("\r") == b"\r"


@pytest.mark.parametrize("program", ["my-agent", "node", "sh"])
@pytest.mark.parametrize("output", ["", "Downloading 45% "])
@pytest.mark.parametrize("by_hook", [False, True])
def test_a_quiet_program_is_no_shell(tmp_path, program, output, by_hook):
    rig = Rig(tmp_path, program=program)
    rig.say("\x1b[?2004h")
    rig.ctl("state", "working") if by_hook else rig.say(WORKING)
    rig.say(f"\r\n{output}")
    rig.wait(5)
    assert rig.press("\x03") == b""


@pytest.mark.parametrize(
    ("command", "is_wrapped"),
    [
        ("claude --debug mcp", True),
        ("claude -d plugin", True),
        ("claude --a-flag-of-next-year update", True),
        ("claude -- mcp", True),
        ("claude --model=opus mcp list", False),
        ("claude --model opus mcp list", False),
        ("codex --yolo exec it", False),
        ("pi --model m list", True),
        ("pi --agent-dir here list", False),
    ],
)
def test_the_value_of_a_flag_is_no_subcommand(command, is_wrapped):
    assert find_agent(command.split(), "", {}).opens_an_interface == is_wrapped
