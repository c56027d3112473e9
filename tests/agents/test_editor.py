"""An external editor that is opened during a run gets every key, and no other program does."""

import shlex
import sys

import pytest

from harness import INPUTLOCK, hands_off, raw_editor, until
from harness.agents import all_five, started
from harness.model import Hold
from harness.raw_editor import GREETING, QUIT, SAVED_TEXT
from harness.scripts import in_background
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import RELOCK_AFTER_ENTER_S

ESC = "\x1b"
CTRL_G = "\x07"
TIME_TO_NOTICE_S = 1.5  # An editor is noticed in a fraction of this.


def set_editor(world):
    """Returns the file that will hold the keys that the editor gets."""
    record = write(world.root / "editor.keys", "")
    command = shlex.join([sys.executable, "-S", raw_editor.__file__, str(record)])
    # Gemini gives up the terminal only to an editor whose name it knows.
    script = write(world.root / "nano", f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    world.env["EDITOR"] = str(script)
    return record


def open_editor(pane, name, mode):
    if name != "opencode":
        pane.press(CTRL_G)
    elif mode == "all":
        pane.press("\x18")
        pane.send("e")
    else:  # GUARD drops Ctrl+X, since Ctrl+X, Q quits.
        pane.submit("/editor")
    pane.shows(GREETING)
    pane.banner_shows("EDITOR · every key passes")


def reaches_the_editor(pane, record, key):
    before = record.read_bytes()
    pane.press(key)
    until(lambda: record.read_bytes() == before + key.encode(), pane.text)


@all_five
@pytest.mark.parametrize("mode", ["all", "interrupts"], ids=["WATCH", "GUARD"])
def test_the_editor_gets_every_key_and_the_run_is_guarded_afterwards(world, name, mode):
    record = set_editor(world)
    pane = started(world, name, "--lock-mode", mode)
    hold = Hold()
    world.model.on("long task", [hold, "FINISHED"])
    asking = in_background(world, "ask", "long task")
    hold.wait()
    pane.banner_shows("WATCH" if mode == "all" else "GUARD")
    if mode == "all":
        pane.press(TOGGLE)

    open_editor(pane, name, mode)
    for key in (ESC, "\x03", "\x1d", "\r"):
        reaches_the_editor(pane, record, key)
    hands_off(RELOCK_AFTER_ENTER_S + 1)
    assert pane.lock_state() == ("override" if mode == "all" else "watch")
    reaches_the_editor(pane, record, ESC)
    assert asking.poll() is None, asking.communicate()

    pane.send(QUIT)
    pane.shows(SAVED_TEXT)
    pane.send(TOGGLE + ESC if mode == "all" else ESC)
    pane.banner_shows("Esc ignored")
    assert asking.poll() is None, asking.communicate()
    hold.release()
    output, errors = asking.communicate()
    assert (asking.returncode, output) == (0, "FINISHED\n"), errors + pane.text()


# Its first argument says when it starts a child, and its second how. Ctrl+G is its editor's key.
SMALL_AGENT = r"""
import os, subprocess, sys, tty
when, how = sys.argv[1:]
ways = {
    "as an editor": {},
    "with another input": {"stdin": subprocess.DEVNULL},
    "in another group": {"preexec_fn": os.setpgrp},
}
def start():
    subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do sleep 1; done"], **ways[how])
    os.write(1, b"started ")
tty.setraw(0)
if when == "before the run":
    start()
os.write(1, b"\x1b]7501;state=working\x1b\\")
with open("heard", "ab", buffering=0) as heard:
    while keys := os.read(0, 1024):
        heard.write(keys)
        if (when, keys) in [("at the shortcut", b"\x07"), ("at a letter", b"x")]:
            start()
"""


def small_agent(world, when, how, *options):
    script = write(world.root / "agent.py", SMALL_AGENT)
    write(world.project / "heard", "")
    return world.pane(*INPUTLOCK, *options, sys.executable, "-S", script, when, how)


def heard(world):
    return (world.project / "heard").read_text()


def test_control_a_new_program_on_the_terminal_gets_esc(world):
    pane = small_agent(world, "at the shortcut", "as an editor", "--lock-mode", "interrupts")
    pane.banner_shows("GUARD")
    pane.press(CTRL_G)
    pane.banner_shows("EDITOR")
    pane.press(ESC)
    until(lambda: heard(world) == CTRL_G + ESC, pane.text)


@pytest.mark.parametrize(
    ("when", "how", "key"),
    [
        ("before the run", "as an editor", CTRL_G),
        ("at the shortcut", "with another input", CTRL_G),
        ("at the shortcut", "in another group", CTRL_G),
        ("at a letter", "as an editor", "x"),
    ],
)
def test_a_helper_or_a_tools_command_does_not_open_the_lock(world, when, how, key):
    pane = small_agent(world, when, how, "--lock-mode", "interrupts")
    pane.banner_shows("GUARD")
    pane.press(key)
    pane.shows("started")
    hands_off(TIME_TO_NOTICE_S)
    pane.send(ESC)
    pane.banner_shows("GUARD · Esc ignored")
    assert heard(world) == key


@pytest.mark.parametrize("way", ["--watch", "ctl lock"])
def test_no_program_opens_a_lock_that_is_held_shut(world, way):
    options = ["--watch"] if way == "--watch" else []
    pane = small_agent(world, "at the shortcut", "as an editor", *options)
    pane.banner_shows("WATCH")
    pane.press(TOGGLE + CTRL_G)
    pane.shows("started")
    hands_off(TIME_TO_NOTICE_S)
    if way == "--watch":
        pane.send(TOGGLE)
    else:
        assert world.ctl("lock").returncode == 0
    pane.banner_shows("WATCH")
    pane.press(ESC)
    pane.banner_shows("WATCH · Esc ignored")
    assert heard(world) == CTRL_G
