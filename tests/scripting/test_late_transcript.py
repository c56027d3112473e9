"""`ctl read` around Claude Code, which reports a run's end before it writes the answer down."""

import json
import time

import pytest

from harness.puppet import DONE, WORKING
from harness.rig import Rig
from harness.world import write
from inputlock import ControlRequest, as_message

LONG_AGO = "2020-01-01T00:00:00.000Z"
LATER = "2999-01-01T00:00:00.000Z"


def run_entries(answer, at):
    entries = [
        {"type": "user", "message": {"content": "a question"}},
        {"type": "assistant", "message": {"content": [{"type": "text", "text": answer}]}},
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
