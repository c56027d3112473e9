"""The command as a process: its pty, signals, exit status and streams."""

import hashlib
import os
import random
import shlex
import signal
import sys

import pytest

from harness import INPUTLOCK, is_alive, program, until
from harness.puppet import WORKING, Puppet
from harness.terminals import TOGGLE
from harness.world import write

MODES_ON = (
    r"\033[?1049h\033[?1002;1006h\033[?2004h\033[>7u\033[>4;2m\033[?25l\033[?1h\033=\033[3;9r"
)


def shell(world, script, *options, **terminal):
    return world.pty(*INPUTLOCK, *options, "sh", "-c", script, **terminal)


def test_the_pty_is_one_row_shorter_and_follows_resizes(world):
    terminal = shell(world, "trap 'stty size' WINCH; stty size; while :; do read x; done")
    terminal.expect("29 100")
    terminal.resize(40, 120)
    terminal.expect("39 120")
    shell(world, "stty size", "--no-banner").expect("30 100")


INHERITED = {
    "blocked signals": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "ignored signals": "for n in signal.SIGCHLD, signal.SIGWINCH: signal.signal(n, signal.SIG_IGN)",
    "leaked descriptors": (
        "resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))\n"
        "for _ in range(1100): os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)"
    ),
    "no standard error": "os.close(2)",
    "input that does not block": "os.set_blocking(0, False)",
}


@pytest.mark.parametrize("wrapper", [[], INPUTLOCK], ids=["bare", "wrapped"])
@pytest.mark.parametrize("oddity", INHERITED.values(), ids=INHERITED)
def test_what_a_parent_leaves_behind_does_no_harm(world, oddity, wrapper):
    parent = f"import os, resource, signal, sys\n{oddity}\nos.execvp(sys.argv[1], sys.argv[1:])"
    script = "echo ready; until stty size | grep ' 120'; do :; done; exit 7"
    terminal = world.pty(sys.executable, "-c", parent, *wrapper, "sh", "-c", script)
    terminal.expect("ready")
    terminal.resize(40, 120)
    assert terminal.wait() == 7
    assert terminal.is_restored()


def test_output_passes_byte_for_byte(world):
    rng = random.Random(1)
    pieces = [
        b"text ",
        "你🔒".encode(),
        b"\xff\xc3",
        b"\x1b[38;2;1;2;3m",
        b"\x1b[7;9H",
        b"\r\n",
        b"\0",
    ]
    pieces += [
        b"\x1b]8;;file:///x\x1b\\",
        b"\x1b]0;title\x07",
        b"\x1b[?25l",
        b"\x1b7a\x1b8",
        b"\x1b[2J",
    ]
    data = b"".join(rng.choices(pieces, k=100_000)) + b"\x1b_G" + b"A" * 300_000 + b"\x1b\\end"
    (world.project / "data").write_bytes(data)
    terminal = shell(world, "stty -echo; read go; stty raw; cat data")
    terminal.expect(r"--watch locks any command.*\x1b\[K\x1b8")
    terminal.send("\r")
    assert terminal.wait() == 0
    assert data in terminal.output


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -9 $$", 137)]
)
def test_exit_status_and_last_output(world, script, status):
    terminal = shell(world, f"seq 30000; {script}")
    assert terminal.wait() == status
    assert b"\r\n30000\r\n" in terminal.output
    assert terminal.is_restored()
    assert world.leftovers() == []


@pytest.mark.parametrize("on_terminal", [True, False])
@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("no-such", 127, "command not found"),
        ("./plain", 126, "Permission denied"),
        ("", 127, "command not found"),
    ],
)
def test_a_command_that_cannot_start(world, on_terminal, command, status, cause):
    write(world.project / "plain", "")
    if on_terminal:
        terminal = world.pty(*INPUTLOCK, command)
        result = terminal.wait(), terminal.output.decode().replace("\r", "")
    else:
        done = world.run(*INPUTLOCK, command)
        result = done.returncode, done.stderr
    assert result == (status, f"inputlock: {command}: {cause}\n")


@pytest.mark.parametrize("name", ["TERM", "HUP", "INT"])
def test_signals_reach_the_child(world, name):
    terminal = shell(
        world, f"trap 'echo caught; exit 7' {name}; echo ready; while :; do read x; done"
    )
    terminal.expect("ready")
    terminal.process.send_signal(signal.Signals[f"SIG{name}"])
    terminal.expect("caught")
    assert terminal.wait() == 7
    assert terminal.is_restored()


def test_killing_the_wrapper_hangs_up_the_child(world):
    terminal = shell(world, "echo pid $$.; exec sleep 1000")
    pid = int(terminal.expect(r"pid (\d+)\.")[1])
    terminal.process.kill()
    until(lambda: not is_alive(pid) and not world.leftovers())


def test_all_modes_are_put_back_after_a_sigkill_of_the_child(world):
    script = f"stty raw -echo; printf '{MODES_ON}'; kill -9 $$"
    pane = world.pane(*INPUTLOCK, "--watch", "sh", "-c", script)
    pane.shows("[exit 137]")
    flags = "alternate_on mouse_any_flag mouse_sgr_flag keypad_flag keypad_cursor_flag cursor_flag"
    assert [pane[flag] for flag in flags.split()] == ["0", "0", "0", "0", "0", "1"]
    assert (pane["scroll_region_upper"], pane["scroll_region_lower"], pane.banner()) == (
        "0",
        "29",
        "",
    )
    terminal = shell(world, script)
    terminal.wait()
    for undo in (b"\x1b[<1u\x1b[?1049l", b"\x1b[?2004l", b"\x1b[>4m"):
        assert undo in terminal.output
    assert terminal.is_restored()


def test_ctrl_z_and_fg_with_a_cooked_child(world):
    pane = world.pane("env", "PS1=$ ", program("bash"), "--norc")
    pane.submit(f"{shlex.join(INPUTLOCK)} cat -n")
    until(lambda: pane["scroll_region_lower"] == "28")
    pane.send("one\r")
    until(lambda: ["1", "one"] in map(str.split, pane.lines()), pane.text)
    pane.send("\x1a")
    pane.shows("Stopped")
    assert pane["scroll_region_lower"] == "29"
    pane.submit("fg")
    until(lambda: pane["scroll_region_lower"] == "28")
    pane.send("two\r")
    until(lambda: ["2", "two"] in map(str.split, pane.lines()), pane.text)
    pane.send("\x1a")
    until(lambda: pane.text().count("Stopped") == 2)
    pane.submit("kill %1; echo killed")
    until(lambda: not world.leftovers(), pane.text)


def test_ctrl_z_with_no_shell_to_return_to_goes_on(world):
    terminal = shell(world, "echo ready; read x; echo got $x")
    terminal.expect("ready")
    terminal.send("\x1a")
    terminal.expect(r"\x1b\[r.*\x1b\[1;29r")
    terminal.send("on\r")
    terminal.expect("got on")


def test_with_no_terminal_the_command_is_bare(world):
    script = "echo $$; cat; echo oops >&2; env | grep -v RUNTIME_DIR | grep -c INPUT; exit 3"
    done = world.run(
        "sh", "-c", 'echo $$; exec "$@"', "-", *INPUTLOCK, "sh", "-c", script, input="in\n"
    )
    first, second, *rest = done.stdout.split()
    assert (first, rest, done.stderr, done.returncode) == (second, ["in", "0"], "oops\n", 3)


def test_a_redirected_stderr_stays_redirected(world):
    world.pty("sh", "-c", '"$@" 2>errors', "-", *INPUTLOCK, "sh", "-c", "echo oops >&2").wait()
    assert (world.project / "errors").read_text() == "oops\n"


def test_the_child_gets_our_environment_and_default_signals(world):
    world.env.update(LANG="C", PI_INPUT_LOCK="1", HERDR_AGENT="pi")
    shell(world, "env >env; yes | head -1 2>&1; (yes; echo $? >status) | true").wait()
    names = {line.partition("=")[0] for line in (world.project / "env").read_text().splitlines()}
    added = {name for name in names - set(world.env) if not name.startswith("COVERAGE")}
    assert added - {"PWD", "SHLVL", "_"} == {"INPUTLOCK_SOCKET", "INPUTLOCK_TTY"}
    assert set(world.env) - names == {"PI_INPUT_LOCK", "HERDR_AGENT"}
    assert (world.project / "status").read_text() == "141\n"


@pytest.mark.parametrize(
    ("switch", "enabled", "state"), [("0", True, "idle"), ("1", False, "watch")]
)
def test_the_variable_switches_the_lock(world, switch, enabled, state):
    world.env["PI_INPUT_LOCK"] = switch
    write(world.config, {"enabled": enabled})
    puppet = Puppet(world)
    terminal = world.pty(*INPUTLOCK, *puppet.argv)
    puppet.say(WORKING + "ready")
    terminal.expect("ready")
    assert (world.status()["state"], world.status()["activity"]) == (state, "working")


def test_one_under_another_gives_one_lock(world):
    puppet = Puppet(world)
    inner = shlex.join(
        map(str, [*INPUTLOCK, "sh", "-c", 'stty size; exec "$@"', "-", *puppet.argv])
    )
    pane = world.pane(*INPUTLOCK, "sh", "-c", f"{inner}; echo back; read x; stty size; read x")
    puppet.say(WORKING)
    pane.shows("29 100", "WATCH")
    assert pane.text().count("WATCH") == 1
    pane.send("dropped\x03" + TOGGLE + "heard")
    until(lambda: puppet.heard() == b"heard", puppet.heard)
    assert world.status()["state"] == "override"
    os.kill(int(world.status()["id"]), signal.SIGTERM)
    pane.shows("back")
    until(lambda: pane["scroll_region_lower"] == "28")


def test_the_pane_is_reported_again_once_an_inner_wrapper_has_gone(world):
    inner = shlex.join(map(str, [*INPUTLOCK, "--watch", "sh", "-c", "read x"]))
    pane = world.pane(*INPUTLOCK, "--agent", "qwen", "sh", "-c", f"read x; {inner}; read x")
    until(lambda: pane["@inputlock_agent"] == "qwen")
    pane.send("\r")
    until(lambda: pane["@inputlock_lock"] == "watch")
    pane.send(TOGGLE + "\r")
    until(lambda: (pane["@inputlock_agent"], pane["@inputlock_lock"]) == ("qwen", "idle"))


@pytest.mark.linux  # A Mac's small reads would make the child print 95 MB.
def test_a_5_mb_paste_into_a_flooding_child_completes(world):
    paste = b"\x1b[200~" + b"0123456789 pasted\r" * 300_000 + b"\x1b[201~"
    child = f"""
import hashlib, os, tty
tty.setraw(0)
os.write(1, b"ready")
data = bytearray()
while len(data) < {len(paste)}:
    os.write(1, b"flood " * 3000)
    data += os.read(0, 65536)
print("sum", hashlib.sha1(data).hexdigest())"""
    terminal = world.pty(*INPUTLOCK, sys.executable, "-c", child)
    terminal.expect("ready")
    terminal.send(paste)
    assert terminal.wait() == 0
    assert hashlib.sha1(paste).hexdigest().encode() in terminal.output[-500:]


def test_watch_lets_a_password_through_and_holds_for_the_rest(world):
    script = (
        "stty -echo; printf 'Password: '; read secret; stty echo; echo; echo got $secret;"
        "printf 'Continue? '; read answer; echo answer $answer"
    )
    pane = world.pane(*INPUTLOCK, "--watch", "--log", "log", "sh", "-c", script)
    pane.banner_shows("DIALOG")
    pane.press("sesame\r")
    pane.shows("got sesame", "Continue?")
    pane.banner_shows("WATCH")
    pane.press("stray\x03")
    pane.press("\x03")
    pane.banner_shows("Ctrl+C ignored")
    pane.send(TOGGLE + "yes\r")
    pane.shows("answer yes", "[exit 0]")
    log = (world.project / "log").read_text()
    assert "WATCH" in log and "OVERRIDE" in log
    assert "sesame" not in log and "stray" not in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a command"),
        (["--nope", "sh"], "unknown option --nope"),
        (["--watch=1", "sh"], "--watch takes no value"),
        (["--agent"], "--agent needs a value"),
        (["--agent=nope", "sh"], "not one of pi, claude"),
        (["--toggle-key", "x", "sh"], "needs Ctrl, Alt"),
    ],
)
def test_bad_command_lines(world, arguments, message):
    done = world.run(*INPUTLOCK, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_options_end_at_the_command(world):
    assert world.run(*INPUTLOCK, "--watch", "echo", "--version", "--").stdout == "--version --\n"
    assert world.run(*INPUTLOCK, "--version").stdout.startswith("inputlock 0.")
    assert "--toggle-key" in world.run(*INPUTLOCK, "--help").stdout


def test_doctor_shows_settings_problems_and_keys(world):
    write(world.config, {"toggleKey": "Ctrl+Alt+I", "typo": 1})
    terminal = world.pty(*INPUTLOCK, "--doctor")
    terminal.expect(r'toggleKey = "ctrl\+alt\+i"  \(.*config.json\)')
    terminal.expect("Press keys")
    terminal.send(TOGGLE)
    terminal.expect(r"alt\+tab .*<- toggleKey")
    terminal.send("q")
    terminal.expect("PROBLEM: .*typo is not a setting")
    assert terminal.wait() == 1
    assert terminal.is_restored()


@pytest.mark.parametrize("typed", ["", "my own words\r"])
def test_a_draft_that_is_lost_at_the_end_is_mentioned_and_not_printed(world, typed):
    script = "until [ -e go ]; do sleep 0.05; done"
    pane = world.pane(*INPUTLOCK, "--watch", "sh", "-c", script)
    pane.banner_shows("WATCH")
    if typed:
        pane.send(typed)
        pane.banner_shows("own words")
    write(world.project / "go", "")
    pane.shows("[exit 0]")
    assert ("is lost" in pane.text(), "words" in pane.text()) == (bool(typed), False)
