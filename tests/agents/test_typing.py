"""A person types during a real agent's run: nothing is lost, and nothing answered by accident."""

import base64
import json
import re

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.agents import (
    ALL_FIVE,
    all_five,
    answer_dialog,
    await_prompt,
    begin_run,
    hears,
    prompts,
    started,
)
from harness.model import Call, Hold
from harness.terminals import TOGGLE, pasted
from harness.world import write
from inputlock import PAUSE_S, RELOCK_AFTER_ENTER_S

FIRST_HALF = "and then "
SECOND_HALF = "also update the 2 readme files"
ONE_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def run_towards_a_dialog(world, pane, name):
    """The dialog opens once the hold is released."""
    command = ALL_FIVE[name].shell("touch made")
    hold = begin_run(world, pane, "long task", command, then=["FINISHED"])
    hands_off(1)
    return hold


def is_waiting(world, pane, name):
    hands_off(1)
    pane.shows(ALL_FIVE[name].dialog)
    return not (world.project / "made").exists()


@all_five
def test_a_sentence_does_not_answer_the_dialog_that_opens_under_it(world, name):
    pane = started(world, name)
    hold = run_towards_a_dialog(world, pane, name)
    pane.spell(FIRST_HALF)
    hold.release()
    pane.spell(SECOND_HALF)
    pane.banner_shows("Enter ends this line")
    pane.send("\r")
    assert is_waiting(world, pane, name)
    answer_dialog(pane, name)
    pane.shows("FINISHED")
    assert (world.project / "made").exists()
    pane.banner_shows("/restore brings it back")
    assert SECOND_HALF not in str(world.model.requests)
    pane.spell("/restore\r")
    pane.shows(FIRST_HALF + SECOND_HALF)


@pytest.mark.agents
@pytest.mark.parametrize("name", ["claude", "codex"])
def test_control_these_hold_their_dialog_back_when_bare(world, name):
    pane = started(world, name, wrapped=False)
    hold = run_towards_a_dialog(world, pane, name)
    pane.spell(FIRST_HALF)
    hold.release()
    pane.spell(SECOND_HALF + "\r")
    assert is_waiting(world, pane, name)


@all_five
def test_a_sentence_arrives_whole_across_the_end_of_a_run_and_across_the_toggle(world, name):
    pane = started(world, name)
    first = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("WATCH")
    pane.spell("Do NOT ")
    first.release()
    pane.banner_shows("DRAFT › Do NOT")
    hands_off(PAUSE_S + 0.5)
    second = Hold()
    world.model.on("users table", ["Begun.\n\n", second, "SPARED"])
    pane.spell("drop the users table\r")
    pane.banner_shows("Do NOT drop the users table · not sent")
    assert "users table" not in str(world.model.requests)
    pane.send(TOGGLE)
    pane.press("\r")
    hears(world, pane, "Do NOT drop the users table")

    pane.banner_shows("WATCH")
    pane.spell("nor 表 ")
    pane.banner_shows("nor 表")
    pane.send(TOGGLE)
    pane.banner_shows("OVERRIDE")
    world.model.on("orders", [second, "SPARED"])  # Codex starts its reply again at once.
    pane.spell("orders\r")
    pane.banner_shows("WATCH")
    pane.send("\x1b")
    pane.banner_shows("Esc ignored")
    second.release()
    hears(world, pane, "nor 表 orders")


@pytest.mark.agents
@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "wrapped"])
def test_a_sentence_in_claudes_editor_stays_whole_while_claude_asks(world, wrapped):
    pane = started(world, "claude", wrapped=wrapped)
    hold = run_towards_a_dialog(world, pane, "claude")
    if wrapped:
        pane.send(TOGGLE)
    pane.spell(FIRST_HALF)
    hold.release()
    pane.spell(SECOND_HALF + "\r")
    assert is_waiting(world, pane, "claude")
    pane.lacks("Send or clear")
    hands_off(2)
    pane.press("\r")
    until(lambda: FIRST_HALF + SECOND_HALF in str(world.model.requests), pane.text)


@pytest.mark.agents
def test_restore_in_claudes_editor_brings_the_text_back_after_the_run(world):
    pane = started(world, "claude")
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("WATCH")
    pane.spell("keep this\x03")
    pane.banner_shows("/restore")
    hold.release()
    pane.unlocks()
    pane.spell("/restore\r")
    pane.shows("keep this")
    assert "Unknown" not in pane.text()
    pane.press("\r")
    hears(world, pane, "keep this")


@pytest.mark.agents
def test_with_only_a_subagent_at_work_claude_gets_typing_and_no_interrupt(world):
    subagent = Hold()
    task = {"description": "look", "prompt": "subjob", "subagent_type": "general-purpose"}
    world.model.on("subjob", [subagent, "SUBDONE"])
    world.model.on("delegate", Call("Agent", {**task, "run_in_background": True}), "LAUNCHED")
    pane = started(world, "claude")
    pane.submit("delegate")
    subagent.wait()
    pane.banner_shows("GUARD")
    for key, label in {"\x1b": "Esc", "\x03": "Ctrl+C"}.items():
        pane.press(key)
        pane.banner_shows(f"{label} ignored")
    pane.spell("next one\r")
    hears(world, pane, "next one")
    assert world.status()["activity"] == "working"
    subagent.release()
    until(lambda: "SUBDONE" in str(world.model.requests), pane.text)
    pane.unlocks()


@all_five
def test_a_held_enter_answers_one_of_two_dialogs(world, name):
    recipe = ALL_FIVE[name]
    world.model.on("do both", recipe.shell("touch one"), recipe.shell("touch two"), "FINISHED")
    pane = started(world, name)
    pane.submit("do both")
    answer_dialog(pane, name)
    hands_off(0.5)
    for _ in range(60):
        pane.send("\r")
        hands_off(0.03)
    until((world.project / "one").exists, pane.text)
    pane.shows("two" if name != "pi" else recipe.dialog, recipe.dialog)
    assert not (world.project / "two").exists()
    answer_dialog(pane, name)
    until((world.project / "two").exists, pane.text)


@pytest.mark.agents
def test_the_click_that_focuses_the_window_does_not_press_opencodes_allow(world):
    world.model.on("ask me", ALL_FIVE["opencode"].shell("touch made"), "FINISHED")
    pane = started(world, "opencode")
    pane.submit("ask me")
    pane.shows("Allow once", "DIALOG")
    y, row = next((y, row) for y, row in enumerate(pane.lines(), 1) if "Allow once" in row)
    place = f"\x1b[<0;{row.index('Allow once') + 3};{y}"
    click = f"{place}M{place}m"
    pane.press("\x1b[O")
    pane.press("\x1b[I" + click)
    pane.banner_shows("Click ignored")
    assert is_waiting(world, pane, "opencode")
    pane.press(click)
    until((world.project / "made").exists, pane.text)


@pytest.mark.agents
def test_text_right_after_esc_on_claudes_dialog_all_arrives(world):
    world.model.on("ask me", ALL_FIVE["claude"].shell("mv a b"))
    pane = started(world, "claude")
    pane.submit("ask me")
    pane.shows("Do you want to proceed?", "DIALOG")
    pane.press("\x1b")
    hands_off(0.15)
    pane.spell("use git mv\r")
    until(lambda: "use git mv" in map(str.strip, prompts(world)), pane.text)


@pytest.mark.agents
@pytest.mark.parametrize("name", ["pi", "claude", "codex", "opencode"])
def test_an_unlock_does_not_lapse_while_the_user_reads_a_picker(world, name):
    """Gemini opens none during a run."""
    pane = started(world, name)
    hold = begin_run(world, pane, "long task")
    world.model.on("a follow-up", [hold])  # Codex starts its reply again at once.
    pane.banner_shows("WATCH")
    pane.press(TOGGLE)
    pane.submit("/models" if name == "opencode" else "/model")
    hands_off(RELOCK_AFTER_ENTER_S + 1)
    assert pane.lock_state() == "override", pane.text()
    pane.send("\x1b")
    hands_off(1)
    pane.submit("a follow-up")
    pane.banner_shows("WATCH")


@all_five
@pytest.mark.parametrize(
    ("first", "rest", "whole"),
    [
        ("use ", "port 80\x7f\x7f443", "use port 443"),
        ("edit build", "/old\nnow", "edit build/old\nnow"),
    ],
    ids=["backspace", "slash"],
)
def test_the_toggle_joins_the_line_to_the_editors_text_as_typed(world, name, first, rest, whole):
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("WATCH")
    pane.send(TOGGLE)
    pane.spell(first)
    pane.press(TOGGLE)
    pane.banner_shows("WATCH")
    pane.spell(rest)
    hold.release()
    pane.banner_shows("DRAFT")
    pane.press(TOGGLE)
    pane.press("\r")
    hears(world, pane, whole)


@all_five
def test_in_guard_a_dialog_cuts_a_sentence_and_it_arrives_as_typed(world, name):
    pane = started(world, name, "--lock-mode", "interrupts")
    hold = run_towards_a_dialog(world, pane, name)
    pane.spell("port 80")
    hold.release()
    until(lambda: world.status()["activity"] == "blocked", pane.text)
    pane.spell("\x7f\x7f443\r")
    assert is_waiting(world, pane, name)
    hands_off(1)
    pane.press("\r")
    pane.shows("FINISHED", "port 443")
    assert (world.project / "made").exists()


@pytest.mark.agents
@pytest.mark.parametrize("name", ["claude", "codex", "opencode"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["bare", "wrapped"])
def test_a_dropped_image_attaches(world, name, wrapped):
    image = world.project / "bug.png"
    image.write_bytes(ONE_PIXEL)
    pane = started(world, name, wrapped=wrapped)
    begin_run(world, pane, "long task")
    hands_off(1)
    pane.spell("see ")
    pane.send(pasted(image))
    hands_off()
    pane.spell(" for the bug")
    if wrapped:
        pane.send(TOGGLE)
    until(lambda: re.search(r"see \[Image #?1\] +for the bug", pane.text()), pane.text)


MENUS = {
    "pi": {"@not": "nota.md", "/se": "settings"},
    "claude": {"@not": "nota.md", "/st": "/statusline", "/status\r": "esc to close"},
    "codex": {"@not": "nota.md", "/st": "/statusline", "/model\r": "Select Model"},
    "opencode": {"@not": "nota.md", "/models\r": "Select model"},
    "gemini": {"@not": "nota.md", "/st": "Check session stats"},
}


@all_five
def test_in_guard_esc_closes_a_menu_and_the_run_goes_on(world, name):
    world.git("init")
    write(world.project / "nota.md", "x")
    write(world.project / "notes.md", "x")
    pane = started(world, name, "--lock-mode", "interrupts")
    hold = begin_run(world, pane, "long task", "FINISHED")
    for keys, menu in MENUS[name].items():
        pane.press("\x15")
        pane.lacks("@notx")  # Until opencode has drawn its empty editor, it still completes files.
        pane.spell(keys)
        pane.shows(menu)
        pane.press("\x1b")
        pane.lacks(menu)
        pane.press("\x1b")
        pane.banner_shows("Esc ignored")
        pane.press("x")
    hold.release()
    pane.shows("FINISHED")


@pytest.mark.agents
def test_in_guard_esc_leaves_vims_insert_mode_and_the_run_goes_on(world):
    command = ALL_FIVE["claude"].command(world)
    state = world.home / ".claude.json"
    write(state, {**json.loads(state.read_text()), "editorMode": "vim"})
    pane = world.pane(*INPUTLOCK, "--lock-mode", "interrupts", *command)
    await_prompt(pane, "claude")
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.shows("-- INSERT --", "GUARD")
    for _ in range(3):
        pane.send("\x1b")
        hands_off(0.4)
    pane.lacks("-- INSERT --")
    hold.release()
    pane.shows("FINISHED")


@all_five
def test_stop_ends_a_run(world, name):
    pane = started(world, name)
    begin_run(world, pane, "long task")
    pane.banner_shows("WATCH")
    pane.spell("/stop\r")
    pane.unlocks()
