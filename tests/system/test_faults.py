"""Whatever breaks, the run survives where it can, and keyboard and terminal are given back."""

import os
import shutil
import signal
import socket
import sys
import time

import pytest

from harness import INPUTLOCK, MODULE, PROJECT, hands_off, installed, is_alive, until
from harness.model import Call, Hold
from harness.pi import ALT_W, TITLE, ask, pis, working
from harness.processes import action, pid_of, start
from harness.puppet import DONE, WORKING, Puppet
from harness.rig import Rig
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import Places

# Runs the real module, with one function made to raise once a file exists.
SABOTEUR = f"""
import os, sys
sys.path.insert(0, {str(PROJECT)!r})
import inputlock
owner, _, name = sys.argv.pop(1).rpartition(".")
owner = getattr(inputlock, owner) if owner else inputlock
real = getattr(owner, name)
def faulty(*args, **options):
    if os.path.exists("break"):
        raise RuntimeError("sabotage")
    return real(*args, **options)
setattr(owner, name, faulty)
sys.exit(inputlock.main())
"""


def sabotaged(function):
    return [sys.executable, "-c", SABOTEUR, function]


def logged_once(world):
    assert world.error_log.read_text().count("RuntimeError: sabotage") == 1
    world.error_log.unlink()


@pytest.mark.parametrize(
    "function",
    "complete_length next_event Screen.feed Display.draw Signals.reading Keyboard.on_key Line.edit"
    " Banner.row Wrapper._route".split(),
)
def test_an_error_in_the_keys_the_lock_or_the_display_leaves_a_plain_relay(world, function):
    puppet = Puppet(world)
    pane = world.pane(*sabotaged(function), *puppet.argv)
    puppet.say("\x1b[?1049h\x1b[?1002h" + WORKING)
    pane.banner_shows("WATCH")
    wrapper = int(world.status()["id"])
    (world.project / "break").touch()
    puppet.say("\x1b[mbefore")
    pane.send("x" + TOGGLE)
    world.ctl("status")
    pane.shows("before", "inputlock failed; the lock is off")
    pane.send("free")
    until(lambda: puppet.heard().endswith(b"free"))
    os.kill(wrapper, signal.SIGTERM)
    pane.shows("[exit 143]")
    assert [pane[flag] for flag in ("alternate_on", "mouse_any_flag", "scroll_region_lower")] == [
        "0",
        "0",
        "29",
    ]
    logged_once(world)


def test_an_error_before_the_first_turn_still_runs_the_command(world):
    (world.project / "break").touch()
    terminal = world.pty(*sabotaged("assemble"), "sh", "-c", "read x; exit $x")
    terminal.expect("inputlock failed")
    terminal.send("5\r")
    assert terminal.wait() == 5 and terminal.is_restored()
    logged_once(world)


def test_an_error_during_a_suspension_does_not_leave_the_command_stopped(world):
    (world.project / "break").touch()
    terminal = world.pty(*sabotaged("Wrapper.resize"), "sh", "-c", "kill -TSTP $$; exit 5")
    assert terminal.wait() == 5 and terminal.is_restored()
    logged_once(world)


@pytest.mark.parametrize(
    ("function", "notice"),
    [("Tmux.publish", "Reporting to the multiplexer failed"), ("Link._file", "socket failed")],
)
def test_an_error_in_a_report_or_on_the_socket_leaves_the_lock_on(world, function, notice):
    puppet = Puppet(world)
    pane = world.pane(*sabotaged(function), *puppet.argv, columns=160)
    pane.banner_shows("is no known agent")
    (world.project / "break").touch()
    puppet.say(WORKING)
    world.ctl("status")
    pane.banner_shows(notice)
    pane.send("\x03" + TOGGLE + "heard")
    until(lambda: puppet.heard() == b"heard", puppet.heard)
    logged_once(world)


@pytest.mark.parametrize(
    "function", ["PiChat._handle_line", "Transcript.stream", "Page.frame", "ChatInput.edit"]
)
def test_an_error_in_the_chat_ends_the_chat_and_the_lock_stays_on(world, function):
    hold = Hold("word{} ")
    world.model.on("long task", [hold, "FINISHED"])
    world.model.on("question", [Hold("side{} ")])
    pane = world.pane(*sabotaged(function), installed("pi", "pi"), "long task", columns=160)
    pane.shows("word2")
    pane.send(ALT_W)
    ask(pane, "question")
    pane.shows("side2")
    side_pi = pis(pane)[1]
    (world.project / "break").touch()
    pane.send("x")
    pane.lacks(TITLE)
    until(lambda: not is_alive(side_pi))
    pane.press("\x03")
    pane.press("\x1b")
    pane.press(ALT_W)
    pane.shows("WATCH", "The side chat failed, and is off")
    hold.release()
    pane.shows("FINISHED")
    logged_once(world)


@pytest.mark.parametrize(
    ("function", "notice"),
    [("Processes._start", "The companion failed"), ("Pi._handle_event", "The bridge to Pi failed")],
)
def test_an_error_in_the_companion_or_the_bridge_leaves_the_lock_on(world, function, notice):
    first = Hold("word{} ")
    second = Hold()
    world.model.on("long task", [first, start("true")], [second, "FINISHED"])
    pane = world.pane(*sabotaged(function), installed("pi", "pi"), "long task", columns=160)
    pane.shows("word2")
    (world.project / "break").touch()
    first.release()
    pane.shows(notice)
    second.wait()
    pane.press("\x1b")
    pane.banner_shows("Esc ignored")
    second.release()
    pane.shows("FINISHED")
    logged_once(world)


def test_an_error_in_the_headless_helper_leaves_pi_running(world):
    world.env.update(TMUX=f"{world.tmux.socket},0,0", TMUX_PANE=world.pane("cat").id)
    (world.project / "break").touch()
    done = world.run(*sabotaged("assemble_headless"), installed("pi", "pi"), "-p", "hello")
    assert (done.stdout, done.returncode) == ("ok\n", 0)
    logged_once(world)


def test_an_error_in_a_keeper_leaves_its_process_running_until_it_is_stopped(world):
    copy = world.root / "inputlock.py"
    fault = "        self._output += data\n"
    copy.write_text(MODULE.read_text().replace(fault, "        raise RuntimeError('sabotage')\n"))
    command = start("echo $$ >dev.pid; echo up; exec sleep 1000", label="dev")
    hold = Hold()
    world.model.on("serve", command, [hold, action("stop")], "STOPPED")
    pane = world.pane(sys.executable, copy, installed("pi", "pi"), "serve", rows=50)
    hold.wait()
    world.tmux.panes()[1].shows("up", "log failed")
    assert is_alive(pid_of(world, "dev"))
    hold.release()
    pane.shows("STOPPED")
    assert not is_alive(pid_of(world, "dev"))
    logged_once(world)


def test_the_plain_relay_leaves_a_sessions_process_running(world):
    world.model.on("serve", start("echo $$ >dev.pid; exec sleep 1000", label="dev"), "STARTED")
    pane = world.pane(*sabotaged("Keyboard.on_key"), installed("pi", "pi"), "serve", rows=50)
    pane.shows("STARTED")
    (world.project / "break").touch()
    pane.send("x")
    until(world.error_log.exists)
    time.sleep(1)
    assert is_alive(pid_of(world, "dev"))
    logged_once(world)


def bridge_impostor(world):
    """Takes the bridge's place, as a newer connection does."""
    (path,) = world.runtime.glob("inputlock-*/wrapper-*/socket")
    impostor = world.enter_context(socket.socket(socket.AF_UNIX))
    impostor.connect(str(path))
    impostor.sendall(
        b'{"type": "hello", "role": "main", "idle": false, "commands": [1, {}], "cwd": 7}\n'
    )
    return impostor


def test_a_bridge_that_talks_rubbish_and_dies_leaves_the_status_reports(world):
    pane, hold = working(world)
    impostor = bridge_impostor(world)
    rubbish = [
        b"\xff\xfe",
        b"[" * 99999,
        b'{"re": []}',
        b'{"type": "event", "name": {}, "editor": 3}',
    ]
    rubbish += [
        b'{"type": "tool", "call": [], "params": 1}',
        b'{"type": "abort"}',
        b'{"type": "bus"}',
    ]
    impostor.sendall(b"\n".join(rubbish) + b"\n")
    until(lambda: b"switched off" in impostor.recv(99999))
    impostor.close()
    until(lambda: world.status()["source"] == "status")
    pane.banner_shows("WATCH")
    pane.send(ALT_W)
    pane.banner_shows("needs Pi's bridge")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    pane.submit("bare again")
    (request,) = until(lambda: world.model.asked("bare again"))
    assert "herdr_process" not in str(request["tools"])


def test_with_no_status_reports_a_dead_bridge_opens_the_lock(world):
    pane, _ = working(world, version="pi-oldest")
    bridge_impostor(world).close()
    pane.unlocks()


@pytest.mark.linux  # With a Mac's small socket buffer, the side Pi waits to write and never asks.
def test_the_side_pi_is_refused_everything_when_we_do_not_answer(world):
    side = Hold()
    world.model.on("question", [side, Call("ls", {})])
    pane, _ = working(world)
    pane.send(ALT_W)
    ask(pane, "question")
    side.wait()
    wrapper = int(world.status()["id"])
    os.kill(wrapper, signal.SIGSTOP)
    side.release()
    until(lambda: len(world.model.asked("question")) == 2)
    os.kill(wrapper, signal.SIGCONT)
    assert world.model.tool_results() == ["inputlock is silent"]


def test_a_reload_in_the_middle_of_a_run(world):
    world.extension(
        "reloader", 'pi.registerCommand("force", { handler: (_, ctx) => ctx.reload() })'
    )
    pane, hold = working(world)
    pane.send(TOGGLE)
    pane.submit("/force")
    pane.submit("/reload")
    pane.send(TOGGLE)
    pane.banner_shows("WATCH")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    assert world.status()["source"] == "bridge"


def locks(world, *prefix, options=()):
    puppet = Puppet(world)
    pane = world.pane(*prefix, *INPUTLOCK, *options, *puppet.argv)
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    pane.send("dropped\x03" + TOGGLE + "heard")
    until(lambda: puppet.heard() == b"heard")
    return pane


@pytest.mark.linux  # A Mac has no /dev/full.
def test_a_log_on_a_full_disk_or_in_no_folder(world):
    locks(world, options=["--log", "/dev/full"])
    terminal = world.pty(*INPUTLOCK, "--log", "no/log", "true")
    assert terminal.wait() == 0 and b"--log: No such file" in terminal.output


def test_with_no_room_for_the_bridge_pi_is_locked_by_its_reports(world):
    shutil.rmtree(world.state)
    # A limit of 4 KB a file stops the bridge's source, as a full disk would.
    script = 'ulimit -S -f 8; unset COVERAGE_PROCESS_CONFIG; exec "$@"'
    unlimited = ["sh", "-c", 'ulimit -S -f unlimited; exec "$0" "$@"', installed("pi", "pi")]
    world.model.on("long task", [Hold()])
    pane = world.pane("sh", "-c", script, "-", *INPUTLOCK, "--agent", "pi", *unlimited)
    pane.shows("0.0%/")
    pane.banner_shows("cannot write")
    pane.submit("long task")
    pane.banner_shows("WATCH")
    assert not list(world.home.glob("**/*.tmp"))


@pytest.mark.parametrize("home", ["/dev/null/none", None], ids=["unwritable", "unset"])
def test_with_no_usable_home_the_bridge_still_works(world, home):
    # Without HOME, Python would ask the password file, and the test would leave its own folder.
    world.env.update(PI_CODING_AGENT_DIR=str(world.pi_folder), XDG_CONFIG_HOME=str(world.home))
    world.env["XDG_STATE_HOME"] = "/dev/null/state"
    unset = ["env", f"HOME={home}"] if home else ["env", "-u", "HOME"]
    world.pane(*unset, *INPUTLOCK, installed("pi", "pi"))
    until(lambda: world.status().get("source") == "bridge")
    assert list(world.runtime.glob("inputlock-*/bridge-*/inputlock.mjs"))


@pytest.mark.parametrize("flaw", ["too long", "open to others", "a link"])
def test_an_unsafe_runtime_folder_is_passed_over(world, flaw):
    world.env["TMPDIR"] = str(world.home)
    folder = world.sockets
    if flaw == "too long":
        world.env["XDG_RUNTIME_DIR"] = str(world.runtime / ("x" * 100))
    elif flaw == "a link":
        folder.symlink_to(world.project)
    else:
        folder.mkdir()
        folder.chmod(0o777)
        if os.getuid() == 0:  # only root can hand a folder to someone else
            folder.chmod(0o700)
            os.chown(folder, 12345, 12345)
    del world.env["INPUTLOCK_RUNTIME_DIR"]
    places = Places(world.env)
    places._roots.remove(f"/tmp/inputlock-{os.getuid()}")  # The user's own wrappers share it.
    assert places.root() == str(world.home / f"inputlock-{os.getuid()}")


@pytest.mark.parametrize("script", ["exec sleep 1000", "exec yes", "trap '' HUP; read x; read x"])
def test_the_terminal_goes_away(world, script):
    terminal = world.pty(*INPUTLOCK, "--watch", "sh", "-c", f"echo pid $$.; {script}")
    pid = int(terminal.expect(r"pid (\d+)\.")[1])
    terminal.hang_up()
    assert terminal.process.wait(30) == 129
    until(lambda: not is_alive(pid) and not world.leftovers())


def test_a_terminal_that_does_not_read_blocks_neither_ctl_nor_a_signal(world):
    terminal = world.pty(*INPUTLOCK, "--watch", "yes")
    terminal.expect("y\r\ny")
    assert world.ctl("unlock").stdout == "OVERRIDE working\n"
    terminal.process.terminate()
    assert terminal.process.wait(30) == 143 and terminal.is_restored()


def test_a_storm_of_resizes_and_absurd_sizes(world):
    puppet = Puppet(world)
    terminal = world.pty(*INPUTLOCK, *puppet.argv, rows=0, columns=0)
    puppet.say(WORKING + "ready")
    terminal.expect("ready")
    for rows, columns in [(1, 1), (0, 0), (2, 1), (3, 2), (65535, 65535), (50, 200), (5, 5)] * 30:
        terminal.resize(rows, columns)
        puppet.say("你好\x1b[9;9H\x1b7\x1b[J\r\n\x1b8")
        terminal.read(0.002)
    terminal.resize(20, 80)
    terminal.expect(r"(?s)\x1b\[1;19r.*WATCH")
    terminal.send(TOGGLE + "heard")
    until(lambda: terminal.read() is not None and puppet.heard() == b"heard", puppet.heard)


@pytest.mark.parametrize(
    "script",
    [
        "exec >&- 2>&- <&-; sleep 0.2; exit 3",
        "(trap '' HUP; exec sleep 5) & exit 3",
        "(trap '' HUP; exec yes) & exit 3",
    ],
)
def test_a_child_that_closes_its_tty_or_leaves_it_held(world, script):
    terminal = world.pty(*INPUTLOCK, "sh", "-c", script)
    assert terminal.wait() == 3 and terminal.is_restored()


@pytest.mark.parametrize("opener", ["\x1b]0;", "\x1bPq", "\x1b["])
def test_an_unterminated_sequence_from_the_child(world, opener):
    puppet = Puppet(world)
    terminal = world.pty(*INPUTLOCK, *puppet.argv)
    puppet.say(WORKING + opener + "1" * 100_000)
    terminal.expect("1{60000}")
    terminal.send(TOGGLE)
    terminal.expect("OVERRIDE")
    puppet.say(DONE + "next")
    terminal.expect("next")
    assert world.status()["state"] == "idle"


def test_an_unterminated_paste_does_not_hold_the_lock(world):
    terminal = world.pty(*INPUTLOCK, "--watch", "cat")
    terminal.expect("WATCH")
    terminal.send("\x1b[200~never ends")
    terminal.expect("never ends")
    hands_off()
    terminal.send(TOGGLE)
    terminal.expect("OVERRIDE")


def test_a_paste_into_an_agent_that_is_slow_to_read_stays_whole(world):
    paste = b"\x1b[200~" + b"x" * 3_000_000 + b"\x1b[201~"
    script = (
        f"stty raw -echo; printf ready; sleep 2.5; printf '{WORKING}'; head -c {len(paste)} >got"
    )
    terminal = world.pty(*INPUTLOCK, "sh", "-c", script)
    terminal.expect("ready")
    terminal.send(paste)
    assert terminal.wait() == 0
    assert (world.project / "got").read_bytes() == paste


def test_btw_with_no_bridge_keeps_the_question(tmp_path):
    rig = Rig(tmp_path, "pi", watch=True, with_bridge=True)
    rig.spell("/btw why\r")
    assert "needs Pi's bridge" in rig.banner()
    assert rig.press(TOGGLE) == b"/btw why"


def test_a_stalled_side_pi_ends_with_the_wrapper(world):
    pane = world.pi()
    pane.send(ALT_W)
    ask(pane, "question", " ok")
    side_pi = pis(pane)[1]
    os.kill(side_pi, signal.SIGSTOP)
    os.kill(int(world.status()["id"]), signal.SIGTERM)
    until(lambda: not is_alive(side_pi))


def test_sequences_in_a_settings_key_stay_inert(world):
    write(world.config, {"\x1b]0;evil\x07": 1})
    pane = world.pane(*INPUTLOCK, "cat", columns=160)
    pane.banner_shows("␛]0;evil␇ is not a setting")
    assert pane["pane_title"] != "evil"
