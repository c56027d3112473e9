"""What a script learns from each real agent: answers, outcomes, questions and refusals."""

import json

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.agents import ALL_FIVE, all_five, begin_run, started
from harness.model import Fail, Hold
from harness.scripts import in_background
from harness.world import write


@all_five
@pytest.mark.parametrize(("rows", "columns"), [(12, 80), (30, 100), (20, 170)])
def test_ask_tells_how_each_run_ended(world, name, rows, columns):
    pane = started(world, name, rows=rows, columns=columns)
    world.model.on("first task", "Line one.\n\nLine two.")
    good = world.ctl("ask", "first task")
    assert (good.returncode, good.stderr) == (0, ""), pane.text()
    answer = world.ctl("read").stdout
    assert good.stdout == answer == "Line one.\n\nLine two.\n"
    assert world.status()["outcome"] == "done"

    world.model.on("second task", *[Fail(400)] * 12)
    failed = world.ctl("ask", "second task")
    assert failed.returncode == 6, failed.stderr + pane.text()
    assert "the run failed" in failed.stderr and "scripted failure" in failed.stderr
    assert world.status()["outcome"] == "error"

    hold = Hold("word{}\n\n")
    world.model.on("third task", [hold])
    asking = in_background(world, "ask", "third task")
    until(lambda: hold.ticks > 20, pane.text)
    assert world.status()["outcome"] is None
    stopped = world.ctl("interrupt")
    assert (stopped.stdout, stopped.stderr) == ("IDLE idle\n", ""), pane.text()
    assert asking.communicate()[1] == "inputlock: the run was interrupted\n", pane.text()
    assert (asking.returncode, world.status()["outcome"]) == (6, "interrupted")

    world.model.on("fourth task", ALL_FIVE[name].shell("touch made"))
    blocked = world.ctl("--json", "ask", "fourth task")
    assert blocked.returncode == 7, blocked.stderr + pane.text()
    question = json.loads(blocked.stdout)["question"]
    assert (question is None) == (name in ("codex", "gemini")), question
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    assert not (world.project / "made").exists()

    world.model.on("fifth task", "WELL AGAIN")
    again = world.ctl("ask", "fifth task")
    assert (again.returncode, again.stderr) == (0, ""), pane.text()
    assert "WELL AGAIN" in again.stdout


@all_five
def test_send_goes_by_the_screen_and_names_a_picker(world, name):
    pane = started(world, name)
    world.ctl("ask", "hello")  # Until it has started up, Gemini takes a command for a prompt.
    pane.submit("/models" if name == "opencode" else "/model")
    hands_off(1)
    refused = world.ctl("send", "into a picker")
    assert refused.returncode == 1 and "picker" in refused.stderr, refused.stderr + pane.text()
    pane.press("\x1b")
    pane.press("foo")
    pane.shows("foo")
    pane.press("\x17")
    pane.lacks("foo")
    world.model.on("a task", "ANSWERED")
    asked = world.ctl("ask", "a task")
    assert "ANSWERED" in asked.stdout, asked.stderr + pane.text()


@all_five
def test_a_prompt_that_waits_in_the_agents_queue_is_no_draft(world, name):
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", "FINISHED")
    world.model.on("second task", [hold])  # Codex starts its reply again at once.
    world.model.on("third task", "THE LAST")
    for prompt in ("second task", "third task"):
        sent = world.ctl("send", prompt)
        assert sent.returncode == 0, sent.stderr + pane.text()
    hold.release()
    world.ctl("wait")
    assert "THE LAST" in world.ctl("read").stdout, pane.text()


def test_two_scripts_that_ask_at_once_each_get_their_own_answer(world):
    hold = Hold()
    world.model.on("task A", [hold, "ANSWER A"])
    world.model.on("task B", "ANSWER B")
    world.pi()
    first = in_background(world, "ask", "task A")
    hold.wait()
    second = in_background(world, "ask", "task B")
    hands_off()
    hold.release()
    assert first.communicate()[0] == "ANSWER A\n"
    assert second.communicate()[0] == "ANSWER B\n"


def test_an_answer_and_the_doctors_report_are_whole_in_an_ascii_locale(world):
    ascii_locale = {**world.env, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    world.model.on("a task", "Zoë — 你好")
    world.pi()
    asked = world.ctl("ask", "a task", env=ascii_locale)
    assert (asked.stdout, asked.stderr) == ("Zoë — 你好\n", "")
    write(world.config, {"sideChatModel": "Zoë"})
    assert '"Zoë"' in world.run(*INPUTLOCK, "--doctor", env=ascii_locale).stdout
