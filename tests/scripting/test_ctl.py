import base64
import json
import os
import signal
import socket

import pytest

from harness import INPUTLOCK, PATIENCE_S, until
from harness.agents import answer_dialog
from harness.model import Call, Hold, text_of
from harness.pi import GATE
from harness.puppet import BLOCKED, DONE, WORKING
from harness.scripts import in_background, wrapped
from harness.world import write
from inputlock import CONNECTION_LIMIT, ControlRequest, as_message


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
    pane.send("\x03")
    pane.banner_shows("Ctrl+C ignored")
    assert puppet.heard() == b""


@pytest.mark.parametrize("hooked", ["idle", "blocked"])
def test_a_newer_report_outranks_a_hook(world, hooked):
    puppet, pane = wrapped(world)
    world.ctl("state", hooked)
    assert world.status()["source"] == "hook"
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    assert world.status()["source"] == "status"


def test_the_hook_of_an_unwrapped_agent_does_nothing(world):
    puppet, pane = wrapped(world)
    puppet.say(WORKING)
    pane.banner_shows("WATCH")
    done = world.run(*INPUTLOCK, "ctl", "state", "idle")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert world.status()["state"] == "watch"


def test_with_no_wrapper(world):
    assert world.ctl("status").returncode == 3
    assert world.ctl("list", "--json").stdout == "[]\n"


def test_list_describes_a_wrapper(world):
    _, pane = wrapped(world)
    (row,) = json.loads(world.ctl("list", "--json").stdout)
    fields = "id name agent command directory pane state activity source since outcome question"
    assert set(row) == {*fields.split(), "draft", "result", "took"}
    assert row["pane"] == pane.id
    assert row["directory"] == str(world.project)


def test_list_shows_a_suspended_wrapper_as_unresponsive(world):
    wrapped(world)
    wrapper = int(world.status()["id"])
    os.kill(wrapper, signal.SIGSTOP)
    listing = world.ctl("list").stdout
    os.kill(wrapper, signal.SIGCONT)
    assert "unresponsive" in listing


def test_among_several_wrappers_the_target_must_be_named(world):
    _, first = wrapped(world, "a")
    _, second = wrapped(world, "b")
    first_id = world.status(first)["id"]
    second_id = world.status(second)["id"]
    ambiguous = world.ctl("lock")
    assert ambiguous.returncode == 3
    assert first_id in ambiguous.stderr
    assert second_id in ambiguous.stderr
    assert json.loads(world.ctl("--json", "--target", "%99", "lock").stdout)["code"] == 3
    world.ctl("--target", second_id, "lock")
    assert world.status(first)["state"] == "idle"
    assert world.status(second)["state"] == "watch"


def test_under_a_wrapper_the_target_is_that_wrapper(world):
    _, other = wrapped(world)
    pane = world.pane(*INPUTLOCK, "sh", "-c", '"$@" ctl lock; read x', "-", *INPUTLOCK)
    pane.banner_shows("WATCH")
    assert world.status(other)["state"] == "idle"


def test_send_types_plain_text_past_the_lock(world):
    puppet, _ = wrapped(world)
    world.ctl("lock")
    assert (
        world.ctl("send", "--force", "-", input="\ufeffone\r\ntwo\x03\x1b[201~\n").returncode == 0
    )
    until(lambda: puppet.heard() == "\x1b[200~one\ntwo␃␛[201~\x1b[201~\r".encode(), puppet.heard)


def test_wait_waits_for_the_run_of_a_sent_prompt(world):
    puppet, _ = wrapped(world)
    sent = world.ctl("send", "--force", "a prompt")
    assert sent.returncode == 0 and "no session log" in sent.stderr
    assert world.ctl("wait", "--timeout", "0.3").returncode == 4
    waiting = in_background(world, "wait")
    puppet.say(WORKING)
    until(lambda: world.status()["activity"] == "working")
    assert waiting.poll() is None
    puppet.say(BLOCKED)
    assert waiting.communicate()[0] == "blocked\n"


def test_send_does_not_type_into_a_dialog(world):
    puppet, _ = wrapped(world)
    puppet.say(BLOCKED)
    until(lambda: world.status()["activity"] == "blocked")
    refused = world.ctl("send", "more")
    assert refused.returncode == 1
    assert refused.stderr == "inputlock: a dialog is open; answer it first\n"
    assert puppet.heard() == b""


def test_wait_outlasts_the_gap_before_a_queued_prompt(world):
    puppet, _ = wrapped(world)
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
    done = world.ctl("send", "--force", "a prompt")
    assert done.returncode == 5
    assert done.stderr == "inputlock: the wrapper has ended\n"


def test_send_waits_for_a_quiet_keyboard_and_leaves_a_draft_alone(world):
    puppet, pane = wrapped(world)
    puppet.say(DONE)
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
    pane.banner_shows("Enter switches to the dialog")
    pane.press("\r")
    answer_dialog(pane, "pi")
    pane.unlocks()
    assert world.ctl("wait").stdout == "idle\n"
    pane.shows("my draft")


def test_the_runtime_folder_is_private_and_stale_folders_go(world):
    wrapped(world)
    assert world.sockets.stat().st_mode & 0o777 == 0o700
    stale = write(world.sockets / "wrapper-4194303/fork.jsonl", "")
    world.ctl("list")
    assert not stale.parent.exists()


def test_bad_clients_harm_nothing(world):
    wrapped(world)
    (path,) = world.sockets.glob("wrapper-*/socket")
    lines = [
        b"\xff\n",
        b"[]\n",
        b'{"type": []}\n',
        b'{"type": "ctl", "action": {}}\n',
        b"x" * (65 * 1024 * 1024),
    ]
    for line in [*lines, *[b"{"] * 300]:
        client = world.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(str(path))
        client.sendall(line)
    assert world.status()["state"] == "idle"


def test_past_the_limit_on_clients_the_error_names_that(world):
    wrapped(world, "puppet", "--name", "busy")
    (path,) = world.sockets.glob("wrapper-*/socket")
    for _ in range(CONNECTION_LIMIT):
        client = world.enter_context(socket.socket(socket.AF_UNIX))
        client.settimeout(PATIENCE_S)
        client.connect(str(path))
        client.sendall(json.dumps(as_message(ControlRequest("watch"))).encode() + b"\n")
        assert client.recv(1)
    for line in ["status", "--target busy status", "events"]:
        refused = world.ctl(*line.split())
        assert refused.returncode not in (0, 5)
        assert f"{CONNECTION_LIMIT} clients already" in refused.stderr
    wrapped(world, "other", "--name", "free")
    following_all = in_background(world, "events")
    assert f"{CONNECTION_LIMIT} clients already" in following_all.stderr.readline()
    assert "free" in following_all.stdout.readline()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "ctl needs one of"),
        ("send a b", 2, "takes one argument"),
        ("state busy", 2, "working, blocked or idle"),
        ("wait --timeout soon", 2, "number of seconds"),
        ("status --any", 2, "--any goes with wait"),
        ("ask", 2, "takes one argument"),
        ("send -", 1, "1024 KB at most"),
    ],
)
def test_bad_usage(world, arguments, status, message):
    done = world.ctl(*arguments.split(), input="x" * 2_000_000)
    assert done.returncode == status and message in done.stderr


def test_list_has_the_real_directory_and_survives_a_byte_that_is_no_text(world):
    command = ["env", "PWD=/", *INPUTLOCK, "sh", "-c", "echo READY; cat", os.fsdecode(b"\xff")]
    world.pty(*command).expect(b"READY")
    world.env["PYTHONIOENCODING"] = "utf-8:strict"
    listing = world.ctl("list").stdout
    assert str(world.project) in listing
    assert listing.endswith("cat ?\n")


@pytest.mark.parametrize("action", [["send", "do NOT run that"], ["ask", "no"], ["interrupt"]])
def test_a_program_of_which_nothing_is_known_gets_no_keys(world, action):
    puppet, _ = wrapped(world)
    refused = world.ctl(*action)
    assert refused.returncode == 1 and "--force" in refused.stderr
    assert puppet.heard() == b""


@pytest.mark.parametrize(("ending", "code"), [("done", 8), ("error", 6), ("idle", 6)])
def test_with_no_record_ask_gives_the_screen_and_never_success(world, ending, code):
    puppet, _ = wrapped(world)
    puppet.say(DONE)
    until(lambda: world.status()["source"] == "status")
    asking = in_background(world, "ask", "review it")
    until(lambda: puppet.heard().endswith(b"\r"))
    puppet.say(f"{WORKING} LGTM\x1b]7501;state={ending}\x07")
    output, errors = asking.communicate()
    assert (asking.returncode, output) == (code, "ready LGTM\n")
    assert ("only its screen" in errors) == (code == 8)
    assert "only its screen" in world.ctl("read").stderr


def test_events_gives_a_long_question_whole(world):
    puppet, _ = wrapped(world)
    question = "may I? " * 100
    puppet.say(f"\x1b]7501;state=blocked:msg={base64.b64encode(question.encode()).decode()}\x07")
    until(lambda: world.status()["activity"] == "blocked")
    assert in_background(world, "events").stdout.readline().endswith(f"\t{question.strip()}\n")
