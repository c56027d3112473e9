import json
import os
import signal
import socket
import subprocess

import pytest

from harness import INPUTLOCK, until
from harness.model import Call, Hold, text_of
from harness.pi import GATE
from harness.puppet import BLOCKED, DONE, WORKING, Puppet
from harness.world import write


def wrapped(world, name="puppet"):
    puppet = Puppet(world, name)
    pane = world.pane(*INPUTLOCK, *puppet.argv)
    puppet.say("\x1b[?2004hready")
    pane.shows("ready")
    return puppet, pane


def in_background(world, *arguments):
    command = world.ctl_command(*arguments)
    return world.enter_context(
        subprocess.Popen(command, env=world.env, stdout=subprocess.PIPE, text=True)
    )


def test_lock_unlock_toggle_and_hooks(world):
    puppet, pane = wrapped(world)
    steps = {
        "status": "IDLE idle",
        "lock": "WATCH idle",
        "toggle": "IDLE idle",
        "state working": "",
        "unlock": "OVERRIDE working",
        "state blocked": "",
        "wait": "blocked",
        "state idle": "",
        "wait --timeout 5": "idle",
    }
    assert {step: world.ctl(*step.split()).stdout.strip() for step in steps} == steps
    world.ctl("lock")
    pane.send("dropped")
    pane.banner_shows("key dropped")
    assert puppet.heard() == b""


def test_a_hook_outranks_a_report_until_that_run_ends(world):
    puppet, pane = wrapped(world)
    world.ctl("state", "working")
    puppet.say(DONE + " one")
    pane.shows("one", "WATCH")
    puppet.say(WORKING + " two")
    pane.shows("two")
    puppet.say(DONE)
    pane.unlocks()


def test_choosing_the_target(world):
    assert (world.ctl("status").returncode, world.ctl("list", "--json").stdout) == (3, "[]\n")
    (_, first), (_, second) = wrapped(world, "a"), wrapped(world, "b")
    listed = {row["pane"]: row for row in json.loads(world.ctl("list", "--json").stdout)}
    assert set(listed[first.id]) == {
        *"id command directory state activity source agent pane".split()
    }
    assert listed[first.id]["directory"] == str(world.project)
    ambiguous = world.ctl("lock")
    assert ambiguous.returncode == 3 and all(
        row["id"] in ambiguous.stderr for row in listed.values()
    )
    assert json.loads(world.ctl("--json", "--target", "%99", "lock").stdout)["code"] == 3
    world.ctl("--target", listed[second.id]["id"], "lock")
    assert [world.status(pane)["state"] for pane in (first, second)] == ["idle", "watch"]
    world.pane(*INPUTLOCK, "sh", "-c", '"$@" ctl lock; read x', "-", *INPUTLOCK).banner_shows(
        "WATCH"
    )
    os.kill(int(listed[first.id]["id"]), signal.SIGSTOP)
    assert "unresponsive" in world.ctl("list").stdout
    os.kill(int(listed[first.id]["id"]), signal.SIGCONT)


def test_send_types_text_past_the_lock_and_wait_waits_for_its_run(world):
    puppet, pane = wrapped(world)
    world.ctl("lock")
    assert world.ctl("send", "-", input="\ufeffone\r\ntwo\x03\x1b[201~\n").returncode == 0
    until(lambda: puppet.heard() == "\x1b[200~one\ntwo␃␛[201~\x1b[201~\r".encode(), puppet.heard)
    assert world.ctl("wait", "--timeout", "0.3").returncode == 4
    waiting = in_background(world, "wait")
    puppet.say(WORKING)
    until(lambda: world.status()["activity"] == "working")
    assert waiting.poll() is None
    puppet.say(BLOCKED)
    assert waiting.communicate()[0] == "blocked\n"
    refused = world.ctl("send", "more")
    assert (refused.returncode, refused.stderr) == (
        1,
        "inputlock: a dialog is open; answer it first\n",
    )
    puppet.say(WORKING)
    until(lambda: world.status()["activity"] == "working")
    assert world.ctl("send", "queued").returncode == 0
    puppet.say(DONE)
    assert world.ctl("wait", "--timeout", "0.3").returncode == 4


def test_a_wrapper_that_ends_under_a_request_gives_status_5(world):
    # The command ends at the first byte of the prompt, so ctl is connected and has no reply yet.
    script = r"stty raw; printf '\033[?2004hready'; head -c 1"
    pane = world.pane(*INPUTLOCK, "sh", "-c", script)
    pane.shows("ready")
    done = world.ctl("send", "a prompt")
    assert done.returncode == 5
    assert done.stderr == "inputlock: the wrapper has ended\n"


def test_send_waits_for_a_quiet_keyboard_and_leaves_a_draft_alone(world):
    puppet, pane = wrapped(world)
    pane.send("ab")
    until(puppet.heard)
    assert world.ctl("send", "early", "--timeout", "0.1").returncode == 4
    assert "holds a draft" in world.ctl("send", "prompt").stderr
    pane.send("\x7f\x7f")
    until(lambda: len(puppet.heard()) == 4)
    world.ctl("send", "--", "-p")
    until(lambda: puppet.heard() == b"ab\x7f\x7f\x1b[200~-p\x1b[201~\r", puppet.heard)


def test_send_and_wait_with_pi(world):
    world.extension("gate", GATE)
    hold = Hold()
    world.model.on("/first", [hold, "ONE"])
    world.model.on("second", Call("bash", {"command": "true"}))
    pane = world.pi("--api-key", "the-key", "--model", "p/m")
    assert "the-key" not in world.ctl("list").stdout
    pane.send("my draft")
    assert world.ctl("send", "/first\nline").returncode == 0
    assert world.ctl("send", "second").returncode == 0
    hold.release()
    assert world.ctl("wait").stdout == "blocked\n"
    said = [text_of(m) for m in world.model.requests[-1]["messages"] if m["role"] == "user"]
    assert said == ["/first\nline", "second"]
    pane.press("\r")
    pane.unlocks()
    assert world.ctl("wait").stdout == "idle\n"
    pane.shows("my draft")


def test_bad_clients_harm_nothing_and_stale_folders_go(world):
    wrapped(world)
    (path,) = world.runtime.glob("inputlock-*/wrapper-*/socket")
    assert path.parent.parent.stat().st_mode & 0o777 == 0o700
    stale = write(path.parent.parent / "wrapper-4194303/fork.jsonl", "")
    lines = [
        b"\xff\n",
        b"[]\n",
        b'{"type": []}\n',
        b'{"type": "ctl", "action": {}}\n',
        b"x" * 9_000_000,
    ]
    for line in [*lines, *[b"{"] * 300]:
        client = world.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(str(path))
        client.sendall(line)
    assert world.status()["state"] == "idle"
    assert not stale.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "ctl needs one of"),
        ("send a b", 2, "takes one argument"),
        ("state busy", 2, "working, blocked or idle"),
        ("wait --timeout soon", 2, "number of seconds"),
        ("send -", 1, "1024 KB at most"),
    ],
)
def test_bad_usage(world, arguments, status, message):
    done = world.ctl(*arguments.split(), input="x" * 2_000_000)
    assert done.returncode == status and message in done.stderr
