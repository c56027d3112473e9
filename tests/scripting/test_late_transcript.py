"""ctl around Claude Code, which writes an answer down late, and may not report a quick run."""

import json
import time

import pytest

from harness import hands_off, until
from harness.puppet import DONE, WORKING
from harness.rig import Rig
from harness.scripts import in_background, wrapped
from harness.world import write
from inputlock import ControlRequest, as_message

LONG_AGO = "2020-01-01T00:00:00.000Z"
LATER = "2999-01-01T00:00:00.000Z"
START = f"\x1b[?2004h{DONE}"


def run_entries(answer, at):
    reply = {"content": [{"type": "text", "text": answer}], "stop_reason": "end_turn"}
    entries = [
        {"type": "user", "message": {"content": "a question"}},
        {"type": "assistant", "message": reply},
        {"type": "system", "subtype": "turn_duration"},
    ]
    return "".join(json.dumps({**entry, "timestamp": at}) + "\n" for entry in entries)


@pytest.fixture
def transcript(tmp_path):
    record = {"sessionId": "one", "startedAt": int(time.time() + 60) * 1000}
    write(tmp_path / "sessions/0.json", record)
    return write(tmp_path / "projects/here/one.jsonl", run_entries("THE OLD ANSWER", LONG_AGO))


@pytest.fixture
def claude(tmp_path, transcript):
    return Rig(tmp_path, "claude", CLAUDE_CONFIG_DIR=str(tmp_path))


def test_with_no_run_yet_the_answer_comes_at_once(claude):
    assert claude.ctl("read")["value"]["answer"] == "THE OLD ANSWER"


@pytest.mark.parametrize(
    ("written", "answer"),
    [(run_entries("THE NEW ANSWER", LATER), "THE NEW ANSWER"), ("", "THE OLD ANSWER")],
    ids=["an answer", "a command that leaves none"],
)
def test_read_after_a_typed_run_waits_for_what_it_wrote(claude, transcript, written, answer):
    claude.say(WORKING + DONE)
    pipe = claude.connect(as_message(ControlRequest("read")))
    claude.wait(0.5)
    assert not pipe.outgoing
    transcript.write_text(transcript.read_text() + written)
    claude.wait(2)
    assert json.loads(pipe.outgoing)["value"]["answer"] == answer


def editor(row):
    rule = "─" * 20
    return f"\x1b[H\x1b[J{rule}\r\n{row}\r\n{rule}"


def asking(claude):
    """Enter comes only once Claude has drawn the paste."""
    claude.say(START + editor("❯"))
    pipe = claude.connect(as_message(ControlRequest("ask", "a question")))
    assert b"a question" in claude.passed()
    claude.say(editor("❯\xa0a question"))
    claude.wait(0.35)
    assert claude.passed() == b"\r"
    claude.say(editor("❯"))
    return pipe


def test_ask_finds_a_run_that_was_never_reported(claude, transcript):
    pipe = asking(claude)
    transcript.write_text(transcript.read_text() + run_entries("THE NEW ANSWER", LATER))
    claude.wait(0.1)
    reply = json.loads(pipe.outgoing)["value"]
    assert (reply["answer"], reply["outcome"]) == ("THE NEW ANSWER", "done")


@pytest.mark.parametrize(
    "written",
    [
        "",
        run_entries("COPIED FROM BEFORE", LONG_AGO),
        run_entries("ANOTHER'S", LATER).replace("a question", "not a question of ours"),
    ],
    ids=["nothing", "an old run", "another prompt"],
)
def test_a_report_of_success_is_no_evidence(claude, transcript, written):
    pipe = asking(claude)
    claude.say(WORKING + DONE)
    transcript.write_text(transcript.read_text() + written)
    claude.wait(5)
    reply = json.loads(pipe.outgoing)["value"]
    assert (reply["is_unproven"], reply["outcome"]) == (True, "")


def test_a_prompt_that_starts_no_run_does_not_get_the_answer_before(claude):
    pipe = asking(claude)
    claude.wait(35)
    assert json.loads(pipe.outgoing)["error"] == "the prompt did not arrive"


def test_a_prompt_that_enter_does_not_send_is_refused_and_erased(claude):
    pipe = asking(claude)
    claude.say(editor("❯\xa0a question"))
    claude.wait(20)
    assert "did not take the prompt" in json.loads(pipe.outgoing)["error"]
    assert claude.passed().startswith(b"\x15\x7f")


def test_ask_waits_for_a_claude_that_names_its_conversation_late(world):
    """Claude shows its editor before it writes the file that names the conversation."""
    puppet, pane = wrapped(world, "puppet", "--agent", "claude")
    puppet.say(START + editor("❯"))
    pane.shows("❯")
    pid = [pid for pid, command in pane.processes().items() if "puppet.py" in command][-1]
    script = in_background(world, "ask", "a question")
    hands_off(1)
    registration = {"sessionId": "one", "startedAt": int(time.time() * 1000)}
    write(world.home / f".claude/sessions/{pid}.json", registration)
    until(puppet.heard)
    puppet.say(editor("❯\xa0a question"))
    until(lambda: puppet.heard().endswith(b"\r"))
    puppet.say(editor("❯"))
    write(world.home / ".claude/projects/here/one.jsonl", run_entries("THE ANSWER", LATER))
    assert script.communicate() == ("THE ANSWER\n", "")
