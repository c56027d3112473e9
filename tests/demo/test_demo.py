"""`--demo`, from the lone file on a bare pty, as a newcomer goes through it."""

import json
import shutil
import sys

import pytest

from harness import MODULE, hands_off, until
from harness.world import write

DOWN = "\x1b[B"
ESC = "\x1b"


@pytest.fixture
def lone_file(world):
    shutil.copy(MODULE, world.project)
    return [sys.executable, "-S", "inputlock.py"]


def begin_a_run(world, *command):
    terminal = world.pty(*command, columns=120)
    terminal.expect("It is no model")
    terminal.send("hello\r")
    return terminal


def press(terminal, key):
    """It comes late enough to count as a press of its own."""
    hands_off(0.5)
    terminal.send(key)


def test_esc_kills_the_bare_practice_agent(world, lone_file):
    terminal = begin_a_run(world, *lone_file, "--practice-agent")
    terminal.expect("No inputlock guards this run")
    terminal.send(ESC)
    terminal.expect("The run has been stopped")
    terminal.send("\x04")
    assert terminal.wait() == 0 and terminal.is_restored()


def test_each_step_does_what_it_says(world, lone_file):
    terminal = begin_a_run(world, *lone_file, "--demo")
    terminal.expect("Step 1 of 6")
    press(terminal, ESC)
    terminal.expect("Esc ignored")
    press(terminal, "\x03")
    terminal.expect(r"Ctrl\+C ignored")
    press(terminal, DOWN)
    terminal.expect("Step 2 of 6")
    terminal.send("some words\r")
    terminal.expect("not sent")
    press(terminal, DOWN)
    terminal.expect("Step 3 of 6")
    terminal.send("please do not")
    press(terminal, DOWN)
    terminal.expect("Permission needed")
    press(terminal, " say ")
    press(terminal, "y")
    terminal.expect("please do not say y")
    assert world.status()["question"] == "Run rm -rf build?"
    terminal.send("\r")
    terminal.expect("Enter answers it")
    terminal.send("\x03")
    terminal.expect(r"(?s)You refused it.*Press Alt\+W.*, 0 keys received")
    press(terminal, "/side what now?\r")
    terminal.expect("(?s)I am a script.*Esc closes the side chat.*can read your files")
    terminal.expect("Esc closes")
    press(terminal, "\x1bw")
    press(terminal, DOWN)
    terminal.expect(r"Step 5 of 6. To say something to me, press Ctrl\+\]")
    press(terminal, "\x1d")
    press(terminal, "use redis\r")
    terminal.expect("(?s)> use redis.*Step 6 of 6")
    press(terminal, "/stop")
    press(terminal, "\r")
    terminal.expect("(?s)The run has been stopped.*python3 inputlock.py claude")
    until(lambda: terminal.read() is not None and world.status()["state"] == "idle")
    terminal.send("\x04")
    assert terminal.wait() == 0 and terminal.is_restored()
    assert [path.name for path in world.project.iterdir()] == ["inputlock.py"]


def test_ctl_drives_the_practice_agent(world, lone_file):
    terminal = world.pty(*lone_file, "--demo")
    terminal.expect("It is no model")
    assert world.ctl("--target", "demo", "send", "hello").returncode == 0
    terminal.expect("Step 1 of 6")
    assert world.ctl("keys", "down", "down", "down").returncode == 0
    assert world.ctl("wait").stdout == "blocked\n"
    assert "Permission needed" in world.ctl("read").stdout
    assert world.ctl("keys", "y").returncode == 0
    stopped = json.loads(world.ctl("--json", "interrupt").stdout)
    assert (stopped["state"], stopped["outcome"]) == ("idle", "interrupted")


def test_the_demo_keeps_the_users_keys_but_not_a_mode_that_would_belie_it(world, lone_file):
    write(world.config, {"toggleKey": "f9", "sideChatKey": "f8", "lockMode": "interrupts"})
    terminal = begin_a_run(world, *lone_file, "--demo")
    terminal.expect("WATCH")
    world.ctl("keys", "down", "down", "down", "y", "down")
    terminal.expect("(?s)Press F8.*press F9 to unlock")


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [(["pi"], 2, "takes no command"), (["--watch"], 2, "--watch"), ([], 1, "needs a terminal")],
)
def test_the_demo_refuses_what_it_cannot_show(world, lone_file, arguments, status, reason):
    refused = world.run(*lone_file, "--demo", *arguments)
    assert refused.returncode == status and reason in refused.stderr
