"""The lock around real Pi, in tmux."""

import json
import re
import shlex
import shutil

import pytest

from harness import INPUTLOCK, hands_off, installed, program, until
from harness.agents import hears
from harness.model import Call, Fail, Hold
from harness.pi import GATE, SETUPS, working
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import Screen

MASHING = "abc\r\x1b[27u\x03\x04\x1a\x07\x1b[A\x1b[D\x1b[Z\x1b[200~pasted\r\x1b[201~\x1b[99;5u\x1b"


def test_control_esc_stops_bare_pi(world):
    pane, _ = working(world, wrapped=False)
    pane.send("\x1b")
    pane.shows("aborted")


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_the_run_and_the_draft_survive_a_lean_on_the_keyboard(world, setup):
    pane, hold = working(world, *setup[1:], version=setup[0])
    pane.banner_shows("🔒 WATCH")
    pane.send(TOGGLE + "my draft\x1b[D\x1b[D")
    pane.shows("my draft")
    pane.send(TOGGLE)
    pane.press(MASHING + "\x1b[5~")
    pane.press("\x1b")
    pane.banner_shows("Esc ignored")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    pane.press("X")
    pane.shows("my draXft")
    assert len(world.model.requests) == 1
    assert not [line for line in pane.history() if "WATCH" in line or "aborted" in line]


@pytest.mark.parametrize("keys", [[TOGGLE, "\x1b"], ["\x1d", "\x1b"], ["/stop\r"]], ids=repr)
def test_a_run_can_be_stopped_and_the_follow_up_is_still_there(world, keys):
    pane, _ = working(world)
    pane.press("and also this\r")
    pane.banner_shows("not sent")
    for key in keys:
        pane.press(key)
    pane.shows("aborted")
    pane.unlocks()
    if keys == ["/stop\r"]:  # Unlike the toggle, it does not put the text in Pi's editor.
        pane.banner_shows("/restore brings it back")
        pane.submit("/restore")
    pane.shows("and also this")
    assert len(world.model.requests) == 1
    pane.press("\r")
    hears(world, pane, "and also this")


def test_an_unlock_lapses_after_the_key_that_queues_a_follow_up(world):
    pane, _ = working(world)
    pane.press("and also this" + TOGGLE + "\x1b\r")
    pane.shows("Follow-up: and also this")
    until(lambda: "WATCH" in pane.banner(), pane.text, timeout=20)


def test_typed_commands_in_the_banner_and_in_the_editor(world):
    pane, _ = working(world)
    pane.press("/lock\r")
    pane.banner_shows("OVERRIDE")
    pane.submit("/input-lock status")
    pane.shows("Input lock is enabled: OVERRIDE")
    pane.submit("/lock")
    pane.banner_shows("WATCH")
    pane.press("/input-lock disable\r")
    until(lambda: world.status()["state"] == "idle")
    pane.submit("/input-lock enable")
    pane.banner_shows("WATCH")


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_retries_and_compaction_stay_locked(world, version):
    world.model.on("flaky", Fail(500), "RECOVERED " * 30)
    pane = world.pi(version=version, options=["--log", world.root / "log"])
    pane.submit("flaky")
    pane.shows("RECOVERED")
    pane.unlocks()
    states = re.findall(r"(IDLE|WATCH);", (world.root / "log").read_text())
    assert re.fullmatch("(IDLE)+(WATCH)+(IDLE)+", "".join(states))
    hold = Hold()
    world.model.on("flaky", [hold, "a summary"], needs_tools=False)
    pane.submit("/compact")
    hold.wait()
    pane.banner_shows("WATCH")
    pane.send("\x1b")
    pane.banner_shows("Esc ignored")
    hold.release()
    pane.unlocks()
    assert "cancelled" not in pane.text().lower()


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_a_dialog_takes_its_answer_and_no_stray_key(world, version):
    world.extension("gate", GATE)
    hold = Hold("word{} ")
    world.model.on("guarded", Call("bash", {"command": "touch ran"}), [hold, "FINISHED"])
    pane = world.pi(version=version)
    pane.submit("guarded")
    pane.shows("Allow it?")
    pane.banner_shows("DIALOG")
    pane.press("\r\x1b")
    pane.shows("word9")
    pane.banner_shows("WATCH")
    hold.release()
    pane.shows("FINISHED")
    assert (world.project / "ran").exists()


def test_a_dialog_of_several_steps_loses_no_key(world):
    world.extension(
        "steps",
        """pi.on("tool_call", async (event, ctx) => {
            const answers = [await ctx.ui.select("First?", ["red", "green"]),
                             await ctx.ui.input("Name?")];
            return { block: true, reason: answers.join("/") };
        })""",
    )
    world.model.on("ask me", Call("bash", {"command": "true"}), "FINISHED")
    pane = world.pi()
    pane.submit("ask me")
    pane.shows("First?", "DIALOG")
    pane.press("\x1b[B\r")
    pane.shows("Name?")
    pane.send("Ada\r")
    pane.shows("FINISHED")
    assert world.model.tool_results() == ["green/Ada"]


def test_a_picker_and_an_editor_that_reads_whole_lines_get_the_keys(world):
    world.env["EDITOR"] = str(
        write(world.root / "editor", "#!/bin/sh\necho EDITING; read x; echo $x >$1")
    )
    (world.root / "editor").chmod(0o755)
    pane, _ = working(world)
    pane.send(TOGGLE + "\x0c")
    pane.lacks("Working")
    pane.send(TOGGLE)
    pane.banner_shows("DIALOG")
    pane.send("\x1b")
    pane.banner_shows("WATCH")
    pane.send(TOGGLE + "\x07")
    pane.shows("EDITING")
    pane.banner_shows("EDITOR")
    pane.send("from outside\r")
    pane.shows("from outside", "Working")
    pane.press(TOGGLE)
    pane.banner_shows("WATCH")


def test_the_expand_key_passes_only_if_allowed(world):
    write(world.pi_folder / "pi-input-lock.json", {"allowToolExpandInWatch": True})
    write(world.pi_folder / "keybindings.json", {"app.tools.expand": "ctrl+y"})
    world.model.on("count", Call("bash", {"command": "seq 101 118"}), [Hold()])
    pane = world.pi()
    pane.submit("count")
    pane.shows("118", "WATCH")
    assert " 103" not in pane.text()
    pane.press("\x0f")
    pane.banner_shows("Ctrl+O ignored")
    pane.press("\x19")
    pane.shows(" 103")


def test_in_guard_the_users_own_stop_key_is_dropped_and_typing_passes(world):
    write(world.pi_folder / "keybindings.json", {"app.interrupt": "f8", "app.exit": "f7"})
    pane, hold = working(world, options=["--lock-mode", "interrupts"])
    pane.banner_shows("GUARD")
    for key, label in {"\x1b[19~": "F8", "\x1b[18~": "F7", "\x03": "Ctrl+C"}.items():
        pane.press(key)
        pane.banner_shows(f"{label} ignored")
        pane.press("x\x7f")
        pane.lacks("ignored")
    pane.press("and  more\x01\x04\x04\x04\x04\x04\r")
    hold.release()
    hears(world, pane, "more")
    assert "aborted" not in pane.text()


def test_jumping_to_the_top_and_the_end_passes_in_fullscreen(world):
    world.model.on("long task", ["".join(f"row {n}\n\n" for n in range(40)), Hold()])
    pane = world.pi("--tui-mode", "fullscreen")
    pane.submit("long task")
    pane.shows("row 39", "WATCH")
    pane.press("\x1b[1;5H")
    pane.shows("row 0")
    pane.press("\x1b[1;5F")
    pane.shows("row 39")
    assert "ignored" not in pane.banner()


def test_scrolling_passes_and_clicks_on_the_editor_do_not(world):
    world.model.on("long task", ["".join(f"row {n}\n\n" for n in range(40)), Hold()])
    pane = world.pi()
    pane.submit("long task")
    pane.shows("row 39", "WATCH")
    pane.send(TOGGLE + "draft")
    pane.shows("draft")
    y, x = pane.cursor()
    pane.send(f"{TOGGLE}\x1b[<0;2;{y + 1}M\x1b[<0;2;{y + 1}m\x1b[<0;2;2M\x1b[<0;2;2m\x1b[5~")
    pane.shows("row 20")
    pane.send(TOGGLE + "!")
    pane.shows("draft!")


def test_ctrl_z_and_fg(world):
    pane = world.pane("env", "PS1=$ ", program("bash"), "--norc")
    pane.submit(shlex.join([*INPUTLOCK, installed("pi", "pi")]))
    until(lambda: world.status().get("source") == "bridge")
    pane.press("\x1a")
    pane.shows("Stopped")
    assert (pane["alternate_on"], pane["scroll_region_lower"]) == ("0", "29")
    pane.submit("fg")
    pane.shows("0.0%/")
    world.model.on("long task", [Hold("word{} ")])
    pane.submit("long task")
    pane.shows("word2", "🔒 WATCH")


@pytest.mark.parametrize("mode", ["fullscreen", "regular"])
@pytest.mark.parametrize("hardware_cursor", [False, True])
def test_between_frames_the_cursor_rests_in_the_editor(world, mode, hardware_cursor):
    world.set_up_pi(showHardwareCursor=hardware_cursor)
    pane, hold = working(world, "--tui-mode", mode)
    output = world.root / "output"
    pane.resize(31, 100)  # makes Pi draw all of itself
    world.tmux("pipe-pane", "-t", pane.id, f"cat >{output}")
    pane.resize(30, 100)
    for _ in range(3):
        pane.press("x")
        pane.send(TOGGLE + TOGGLE)
    screen, rests = Screen(30, 100), 0
    screen.feed(b"\x1b[1;29r")
    stream = output.read_bytes()
    # A frame ends where the next begins: one of Pi's, or one of ours.
    frames = re.split(rb"(?=\x1b\[\?2026h|(?:\x1b\[\?25l)?(?<!\x1b\[\?25l)\x1b7)", stream)
    for number, frame in enumerate(frames[:-1]):
        screen.feed(frame)
        if number > len(frames) // 3 and b"\x1b7" not in frames[number + 1][:10]:
            assert screen.line(screen.y - 1).startswith("──"), frame
            assert screen.line(screen.y + 1).startswith("──"), frame
            rests += 1
    assert rests > 10 and b"WATCH" in stream
    assert (b"\x1b[?25h" in stream) == hardware_cursor
    assert not re.search(rb"\x1b7(?:(?!\x1b8).)*\x1b\[\?25h", stream, re.DOTALL)


def test_a_broken_settings_file_stays_readable_and_the_lock_is_on(world):
    write(world.config, '{\n  "enabled": false\n]')
    pane = world.pi()
    pane.shows("config.json: line 3")
    world.model.on("long task", [Hold()])
    pane.submit("long task")
    pane.banner_shows("WATCH")


def test_print_json_and_rpc_modes_are_untouched(world):
    pi = [*INPUTLOCK, installed("pi", "pi")]
    world.model.on("hello", "ANSWER", "ANSWER")
    terminal = world.pty(*pi, "-p", "hello")
    assert terminal.wait() == 0
    assert re.sub(rb"\x1b\[\?25h", b"", terminal.output) == b"ANSWER\r\n"
    events = world.run(*pi, "--mode", "json", "hello").stdout.splitlines()
    assert "agent_end" in [json.loads(line)["type"] for line in events]
    reply = world.run(*pi, "--mode", "rpc", input='{"id": "1", "type": "get_state"}\n')
    assert json.loads(reply.stdout.splitlines()[0])["success"]


def test_subcommands_run_untouched(world):
    terminal = world.pty(*INPUTLOCK, installed("pi", "pi"), "--agent-dir", world.pi_folder, "list")
    assert terminal.wait() == 0
    assert b"No packages" in terminal.output and b"\x1b[1;29r" not in terminal.output
    assert world.model.requests == []


def test_the_bridge_outlives_the_wrapper_and_does_nothing_alone(world):
    shutil.rmtree(world.state)
    pane = world.pi()
    pane.press("\x04")
    pane.shows("[exit 0]")
    (bridge,) = world.state.glob("bridge-*/inputlock.mjs")
    hands_off()
    done = world.run(installed("pi", "pi"), "-e", bridge, "-p", "hello")
    assert (done.stdout, done.stderr, done.returncode) == ("ok\n", "", 0)


BUSY_GATE = """pi.on("tool_call", async (event, ctx) => {
    const fs = await import("node:fs");
    fs.writeFileSync("busy", "");
    while (!fs.existsSync("go"));
    if (!(await ctx.ui.confirm("Allow it?", "bash"))) return { block: true, reason: "denied" };
})"""


@pytest.mark.parametrize(
    ("version", "wrapped"), [("pi", True), ("pi-oldest", True), ("pi", False)], ids=str
)
def test_keys_on_their_way_as_a_dialog_opens_stay_in_the_sentence(world, version, wrapped):
    world.extension("gate", BUSY_GATE)
    options = {"version": version, "wrapped": wrapped, "options": ["--lock-mode", "interrupts"]}
    pane, hold = working(world, then=Call("bash", {"command": "touch made"}), **options)
    pane.press("and")
    pane.shows("and")
    hold.release()
    until((world.project / "busy").exists)
    pane.press(" then\r")
    hands_off()
    write(world.project / "go", "")
    if wrapped:
        pane.shows("Allow it?", "Steering: and then")
        assert not (world.project / "made").exists()
    else:
        until((world.project / "made").exists, pane.text)
