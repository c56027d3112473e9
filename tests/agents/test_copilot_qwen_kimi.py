"""GitHub Copilot CLI, Qwen Code and Kimi Code, at pinned versions, against the scripted model.

They start slowly, so each test takes one agent through several steps.
"""

import json
import re
import shlex

import pytest

from harness import INPUTLOCK, hands_off, program, until
from harness.agents import (
    THREE_MORE,
    answer_dialog,
    await_prompt,
    begin_run,
    press_the_stop_keys,
    started,
)
from harness.model import Call, Fail, Hold
from harness.scripts import in_background
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import SHELL_SILENCE_S, copilot_entries

pytestmark = pytest.mark.agents
all_three = pytest.mark.parametrize("name", THREE_MORE)

# An answer that quotes what these agents show while they work and while they ask.
DECOYS = (
    "🌕 Working…\n\n↑/↓ select · ↵ confirm\n\nctrl+d decline · esc cancel\n\nesc esc interrupt\n\n"
)
FINDINGS = "\n\n".join(f"Finding {number}: look at line {number * 7919}." for number in range(60))
COLOURS = [{"label": "red", "description": "warm"}, {"label": "blue", "description": "cold"}]
QUESTIONS = {"questions": [{"question": "Which?", "header": "Colour", "options": COLOURS}]}
FORM = {"properties": {"colour": {"type": "string", "enum": ["red", "blue"]}}}
ASKS_THE_USER = {
    "copilot": Call("ask_user", {"message": "Which?", "requestedSchema": FORM}),
    "qwen": Call("ask_user_question", QUESTIONS),
    "kimi": Call("AskUserQuestion", QUESTIONS),
}
MENU_OF_COMMANDS = {"copilot": "❯ /model  ", "qwen": "Switch the model", "kimi": "Switch LLM model"}
PLAIN_USES = {
    "copilot": ["--version", "-p hello", "mcp list"],
    "qwen": ["--version", "-p hello", "mcp list"],
    "kimi": ["-V", "-p hello", "doctor"],
}


def lock_states(world):
    """The first letter of each state that the log has."""
    words = re.findall(r"(IDLE|WATCH|OVERRIDE);", (world.root / "log").read_text())
    return "".join(word[0] for word in words)


def locks_while_it_compacts(world, pane):
    hold = Hold()
    world.model.on("summary", [hold, "SHORTER"], needs_tools=False)
    pane.submit("/compact")
    hold.wait()
    pane.shows("Compacting")
    press_the_stop_keys(pane)
    hold.release()
    pane.unlocks()


@all_three
def test_a_run_survives_the_keyboard_and_a_sentence_does_not_answer_its_dialog(world, name):
    recipe = THREE_MORE[name]
    answering = Hold("word{}\n\n")
    tool = recipe.shell("touch begun; until [ -e go ]; do sleep 0.1; done; touch ended")
    world.model.on("long task", Fail(500), [DECOYS, answering, tool], ["FINISHED\n\n", DECOYS])
    pane = started(world, name)
    before = len(lock_states(world))
    pane.submit("long task")
    until(lambda: answering.ticks > 20, pane.text)
    press_the_stop_keys(pane)

    pane.spell("and then ")
    answering.release()
    pane.spell("update the 1 or 2 readme files")
    pane.banner_shows("Enter ends this line")
    pane.send("\r")
    hands_off(1)
    pane.shows(recipe.dialog)
    assert not (world.project / "begun").exists()
    answer_dialog(pane, name)

    until((world.project / "begun").exists, pane.text)
    pane.banner_shows("WATCH")
    pane.spell("/restore\r")
    pane.banner_shows("OVERRIDE")
    pane.shows("and then update the 1 or 2 readme files")
    pane.press("\x15" + TOGGLE)
    pane.banner_shows("WATCH")
    press_the_stop_keys(pane)
    write(world.project / "go", "")
    pane.shows("FINISHED")
    pane.unlocks()
    assert (world.project / "ended").exists()
    assert re.fullmatch("I*[WO]+I+", lock_states(world)[before:])


@all_three
def test_in_guard_esc_closes_a_menu_and_only_stop_or_an_unlock_ends_the_run(world, name):
    pane = started(world, name, "--lock-mode", "interrupts")
    begin_run(world, pane, "first task")
    pane.banner_shows("GUARD")
    pane.spell("/mod")
    pane.shows(MENU_OF_COMMANDS[name])
    pane.press("\x1b")
    pane.lacks(MENU_OF_COMMANDS[name])
    pane.press("\x15a draft")
    pane.shows("a draft")
    press_the_stop_keys(pane)
    assert world.status()["activity"] == "working"
    # The draft is still in the editor, where it could take the first key.
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    pane.press("\x15")

    begin_run(world, pane, "second task")
    pane.banner_shows("GUARD")
    pane.spell("/stop\r")
    pane.unlocks()
    pane.press("\x15")

    begin_run(world, pane, "third task")
    pane.banner_shows("GUARD")
    pane.send(TOGGLE)
    pane.press("\x03")
    pane.unlocks()


@all_three
def test_ask_tells_how_each_run_ended_in_a_small_pane_in_true_colour(world, name):
    def ask(prompt, *replies):
        world.model.on(prompt, *replies)
        return world.ctl("ask", prompt)

    world.env["COLORTERM"] = "truecolor"
    world.tmux("set", "-g", "window-style", "fg=#dddddd,bg=#101010")
    pane = world.pane(*INPUTLOCK, *THREE_MORE[name].command(world), rows=14, columns=60)
    until(lambda: "id" in world.status())

    search = Call("Glob" if name == "kimi" else "glob", {"pattern": "*"})
    good = ask("first task", ["I will look.", search], FINDINGS)
    assert (good.returncode, good.stdout) == (0, f"{FINDINGS}\n"), good.stderr + pane.text()

    failed = ask("second task", Fail(400))
    assert failed.returncode == 6, failed.stderr + pane.text()
    assert "scripted failure" in failed.stderr

    hold = Hold()
    world.model.on("third task", [hold])
    asking = in_background(world, "ask", "third task")
    hold.wait()
    pane.banner_shows("WATCH")
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    complaint = asking.communicate()[1]
    if name == "qwen":  # Its log has no entry for an interrupt that comes before any text.
        assert asking.returncode in (6, 8), complaint + pane.text()
    else:
        assert asking.returncode == 6, complaint + pane.text()
        assert "the run was interrupted" in complaint

    for prompt, call in [
        ("fourth task", THREE_MORE[name].shell("touch made")),
        ("fifth task", ASKS_THE_USER[name]),
    ]:
        blocked = ask(prompt, call)
        assert blocked.returncode == 7, blocked.stderr + pane.text()
        assert "a dialog is open" in world.ctl("send", "yes").stderr
        assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
        if name == "qwen":  # It can lose a prompt that follows a declined dialog at once.
            hands_off(1.5)
    assert not (world.project / "made").exists()

    pane.press("a draft")
    pane.shows("a draft")
    assert "holds a draft" in world.ctl("send", "mixed").stderr


def test_copilots_subagent_compaction_and_background_shell(world):
    task = {"name": "n", "description": "look", "prompt": "subjob", "agent_type": "explore"}
    subagent = Hold()
    world.model.on("subjob", [subagent, "THE SUBAGENT'S"])
    world.model.on("delegate", Call("task", {**task, "mode": "background"}), "THE MAIN")
    pane = started(world, "copilot")
    pane.submit("delegate")
    pane.shows("Waiting for background agents")
    press_the_stop_keys(pane)
    subagent.release()
    pane.unlocks()
    (record,) = world.home.glob(".copilot/session-state/*/events.jsonl")
    lines = record.read_text().splitlines()
    texts = [entry.text for line in lines for entry in copilot_entries(json.loads(line))]
    assert "THE SUBAGENT'S" in record.read_text()
    assert "THE MAIN" in texts and "THE SUBAGENT'S" not in texts

    locks_while_it_compacts(world, pane)

    server = THREE_MORE["copilot"].shell("touch x; sleep 100", mode="async")
    world.model.on("serve it", server, "SERVING")
    pane.submit("serve it")
    answer_dialog(pane, "copilot")
    pane.shows("SERVING", "Waiting for background shells")
    pane.unlocks()
    begin_run(world, pane, "long task")
    pane.banner_shows("WATCH")


def test_behind_a_shell_copilot_is_guarded_also_after_it_was_killed(world):
    """Copilot draws no frames and is silent at a dialog, so it resembles a shell."""
    recipe = THREE_MORE["copilot"]
    command = shlex.join(recipe.command(world))
    pane = world.pane(*INPUTLOCK, "--agent", "copilot", program("bash"), "--norc")
    pane.shows("bash-")
    others = set(pane.processes())
    for prompt in ("first task", "second task"):
        hold = Hold()
        world.model.on(prompt, recipe.shell("touch made"), [hold])
        pane.press(f"clear; {command}\n")
        pane.lacks("Working")
        await_prompt(pane, "copilot")
        pane.submit(prompt)
        pane.shows(recipe.dialog)
        hands_off(2 * SHELL_SILENCE_S)
        answer_dialog(pane, "copilot")
        hold.wait()
        pane.banner_shows("WATCH")
        world.run("kill", "-KILL", *(set(pane.processes()) - others))
        pane.unlocks()


def test_kimi_is_locked_after_a_list_of_tasks_and_while_it_compacts(world):
    todos = [{"title": f"step {number}", "status": "pending"} for number in range(8)]
    hold = Hold()
    world.model.on("long task", Call("TodoList", {"todos": todos}), [hold, "FINISHED"])
    pane = started(world, "kimi")
    pane.submit("long task")
    hold.wait()
    pane.shows("Update todos")
    press_the_stop_keys(pane)
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    pane.resize(30, 44)  # The tip beside "Compacting" then takes several rows.
    locks_while_it_compacts(world, pane)


@all_three
def test_what_opens_no_interface_is_not_wrapped(world, name):
    command = THREE_MORE[name].command(world)
    for use in PLAIN_USES[name]:
        terminal = world.pty(*INPUTLOCK, *command, *use.split())
        assert terminal.wait() == 0, bytes(terminal.output)
        assert terminal.output and b"inputlock" not in terminal.output, use
