"""Where the screen shows no sign of a run, the lock goes by what the agent itself tells."""

import pytest

from harness import INPUTLOCK, hands_off
from harness.agents import (
    EVERY_VERSION,
    THREE_MORE,
    answer_dialog,
    await_prompt,
    begin_run,
    press_the_stop_keys,
    started,
    update_settings,
)
from harness.model import Call, Hold

pytestmark = pytest.mark.agents

GUARD = ("--lock-mode", "interrupts")
STATUS_LINE = {"statusLine": {"type": "command", "command": "echo my status"}}
# Each version of Codex's protocol for subagents has its own flags and its own tool.
SUBAGENTS = {
    "v1": ([], "multi_agent_v1", {}),
    "v2": (["--enable", "multi_agent_v2"], "collaboration", {"task_name": "look"}),
}


def survives_the_stop_keys(world, pane, hold):
    # A lock that went by the screen alone would have opened by now.
    hands_off(1.5)
    assert world.status(pane)["activity"] == "working", pane.text()
    press_the_stop_keys(pane)
    hold.release()
    pane.unlocks()


def test_with_a_status_line_the_bare_older_claude_shows_no_hint_and_esc_stops_it(world):
    update_settings(world, ".claude/settings.json", STATUS_LINE)
    pane = started(world, "older-claude", wrapped=False)
    begin_run(world, pane, "long task")
    pane.shows("my status", "Begun.")
    assert "esc to interrupt" not in pane.text()
    pane.press("\x1b")
    pane.shows("Interrupted")


@pytest.mark.parametrize("has_title", [True, False], ids=["title", "no title"])
def test_the_older_claude_is_locked_behind_a_status_line(world, has_title):
    """With no title, only its file for the process tells of the run."""
    if not has_title:
        world.env["CLAUDE_CODE_DISABLE_TERMINAL_TITLE"] = "1"
    update_settings(world, ".claude/settings.json", STATUS_LINE)
    pane = started(world, "older-claude")
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.shows("my status")
    survives_the_stop_keys(world, pane, hold)
    pane.shows("FINISHED")


def test_the_older_claude_stays_guarded_while_its_editor_has_a_draft(world):
    pane = started(world, "older-claude", *GUARD)
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("GUARD")
    pane.spell("a draft")
    pane.shows("a draft")
    survives_the_stop_keys(world, pane, hold)
    pane.shows("FINISHED")


def test_the_older_claudes_picker_and_background_shell_are_no_run(world):
    pane = started(world, "older-claude")
    pane.submit("/model")
    pane.shows("Select model")
    hands_off(1.5)
    assert pane.lock_state() == "idle"
    pane.press("\x1b")
    pane.lacks("Select model")

    server = EVERY_VERSION["older-claude"].shell("touch x; sleep 100", run_in_background=True)
    world.model.on("serve it", server, "SERVING")
    pane.submit("serve it")
    answer_dialog(pane, "older-claude")
    pane.shows("SERVING", "1 shell")
    pane.unlocks()


@pytest.mark.parametrize("name", ["kimi", "copilot"])
def test_a_run_is_locked_in_a_pane_of_eight_rows(world, name):
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.resize(8, 100)
    survives_the_stop_keys(world, pane, hold)
    pane.resize(30, 100)
    pane.shows("FINISHED")


def test_kimi_reports_its_state_under_tmux_and_is_guarded_behind_its_help(world):
    pane = started(world, "kimi", *GUARD)
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("GUARD")
    pane.submit("/help")
    pane.shows("showing 1-")
    hands_off(1.5)
    status = world.status()
    assert (status["activity"], status["source"]) == ("working", "status"), pane.text()
    hold.release()
    pane.unlocks()


def test_kimis_compaction_is_not_taken_for_an_interrupt(world):
    """Kimi reports the end of both with the same word."""
    pane = started(world, "kimi")
    assert world.ctl("ask", "hello").returncode == 0, pane.text()
    hold = Hold()
    world.model.on("summary", [hold, "SHORTER"], needs_tools=False)
    pane.submit("/compact")
    hold.wait()
    pane.banner_shows("WATCH")
    hold.release()
    pane.unlocks()
    assert world.status()["result"] == "ended"


def test_copilot_is_guarded_on_another_tab_until_its_run_ends(world):
    pane = started(world, "copilot", *GUARD)
    hold = begin_run(world, pane, "long task")
    pane.banner_shows("GUARD")
    pane.press("\t")
    pane.shows("n new session")
    hands_off(1.5)
    assert world.status()["activity"] == "working", pane.text()
    hold.release()
    pane.unlocks()


def test_a_copilot_is_not_locked_by_the_run_of_another_or_of_one_that_was_killed(world):
    """All of them share one file, in which a killed one stays at work."""

    def takes_a_prompt(prompt):
        pane.unlocks()
        world.model.on(prompt, prompt.upper())
        pane.submit(prompt)
        pane.shows(prompt.upper())
        pane.unlocks()

    pane = started(world, "copilot")
    other = started(world, "copilot", wrapped=False)
    begin_run(world, other, "long task")
    takes_a_prompt("first task")
    world.run("kill", "-KILL", *(set(other.processes()) - {other.pid()}))
    other.shows("[exit")
    takes_a_prompt("second task")


def test_copilots_background_shell_does_not_lock_on_another_tab(world):
    """Its file says that it works for as long as the shell runs."""
    pane = started(world, "copilot")
    server = THREE_MORE["copilot"].shell("touch x; sleep 100", mode="async")
    world.model.on("serve it", server, "SERVING")
    pane.submit("serve it")
    answer_dialog(pane, "copilot")
    pane.shows("SERVING", "Waiting for background shells")
    pane.unlocks()
    pane.press("\t")
    pane.shows("n new session")
    hands_off(1.5)
    assert pane.lock_state() == "idle"


def codex_with_a_subagent(world, version, *wrapper):
    """Gives the pane, once the main turn has ended, and the hold on the subagent's reply."""
    flags, namespace, more = SUBAGENTS[version]
    subagent = Hold()
    spawn = Call("spawn_agent", {"message": "subjob", **more}, namespace)
    world.model.on("subjob", [subagent, "SUBDONE"])
    world.model.on("delegate", spawn, "LAUNCHED")
    pane = world.pane(*wrapper, *EVERY_VERSION["codex"].command(world), *flags)
    await_prompt(pane, "codex")
    pane.submit("delegate")
    subagent.wait()
    pane.shows("LAUNCHED", "Worked for")
    return pane, subagent


def test_ctrl_c_quits_a_bare_codex_whose_subagent_works(world):
    pane, _ = codex_with_a_subagent(world, "v1")
    pane.press("\x03")
    pane.shows("[exit")


@pytest.mark.parametrize("version", SUBAGENTS)
def test_ctrl_c_is_dropped_while_only_codexs_subagent_works(world, version):
    pane, subagent = codex_with_a_subagent(world, version, *INPUTLOCK)
    hands_off(1.5)
    pane.press("\x03")
    pane.banner_shows("Ctrl+C ignored")
    subagent.release()
    pane.unlocks()


def test_a_codex_is_not_locked_by_the_subagent_of_another(world):
    pane = started(world, "codex")
    codex_with_a_subagent(world, "v1")
    world.model.on("short task", "FINISHED")
    pane.submit("short task")
    pane.shows("FINISHED")
    pane.unlocks()
