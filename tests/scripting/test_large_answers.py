"""The stated limits on an answer hold. A puppet stands for Kimi, and the test writes its log."""

import json
import re
from pathlib import Path

import pytest

from harness import until
from harness.puppet import DONE, WORKING
from harness.scripts import in_background, wrapped
from harness.world import write

MB = 1024 * 1024
JAPANESE_MB = "答" * (MB // 3)


def editor(text):
    return f"\x1b[H\x1b[J ╭────────╮\r\n │ > {text}   │\r\n ╰────────╯"


def loop_event(**event):
    return {"type": "context.append_loop_event", "event": event}


def answer_part(text):
    return loop_event(type="content.part", part={"type": "text", "text": text})


def ask(world, *parts):
    """Each part is a text of the answer, or the size of a line that is no JSON."""
    puppet, _ = wrapped(world, "puppet", "--agent", "kimi")
    puppet.say(DONE + editor(""))
    asking = in_background(world, "ask", "a task")
    until(puppet.heard)
    puppet.say(editor("a task"))
    until(lambda: puppet.heard().endswith(b"\r"))
    puppet.say(WORKING + editor(""))

    def line(entry):
        return json.dumps(entry, ensure_ascii=False).encode() + b"\n"

    draft = write(world.root / "wire.jsonl", "")
    with draft.open("wb") as log:
        log.write(line({"type": "turn.prompt", "input": [{"type": "text", "text": "a task"}]}))
        for part in parts:
            if isinstance(part, int):
                log.seek(log.tell() + part)  # A hole takes no time to write.
                log.write(b"\n")
            else:
                log.write(line(answer_part(part)))
        log.write(line(loop_event(type="step.end", finishReason="end_turn")))
        log.write(line({"type": "turn.ended", "reason": "completed"}))
    draft.replace(write(world.home / ".kimi-code/sessions/a/b/agents/main/wire.jsonl", ""))
    puppet.say(DONE)
    answer, complaint = asking.communicate()
    return asking.returncode, answer, complaint


def test_36_mb_of_japanese_arrive_whole(world):
    code, answer, complaint = ask(world, JAPANESE_MB * 36)
    assert (code, complaint) == (0, "")
    is_whole = answer == JAPANESE_MB * 36 + "\n"  # pytest would take minutes to show a difference.
    assert is_whole


def test_a_larger_answer_than_the_limit_is_refused_in_those_words(world):
    code, answer, complaint = ask(world, *[JAPANESE_MB * 22] * 3)
    assert (code, len(answer)) == (1, 0)
    assert complaint == "inputlock: the answer is larger than 64 MB\n"
    assert world.status()["activity"] == "idle"


def test_an_overlong_line_is_skipped_and_the_answer_after_it_counts(world):
    assert ask(world, "I will look.", 70 * MB, "THE ANSWER") == (0, "THE ANSWER\n", "")


def test_an_overlong_line_that_may_be_the_answer_gives_8(world):
    code, answer, _ = ask(world, "I will look.", 70 * MB)
    assert (code, answer) == (8, "")


@pytest.mark.linux  # A Mac does not tell the peak of another process's memory.
def test_an_overlong_line_is_never_held_whole(world):
    assert ask(world, 300 * MB, "THE ANSWER")[0] == 0
    status = Path(f"/proc/{world.status()['id']}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 200 * MB
