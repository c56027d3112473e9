"""A prompt from `inputlock ctl` reaches the model as text, or is refused. No shell runs it."""

import pytest

from harness import hands_off, until
from harness.agents import (
    EVERY_VERSION,
    begin_run,
    get_past_the_first_turn,
    prompts,
    started,
    update_settings,
)
from harness.scripts import in_background
from harness.world import write

LIKE_COMMANDS = (
    "!touch made # one",
    "!! urgent; touch made # two",
    " \n !touch made # three",
    "![screen](shot.png) shows it\ntouch made # four",
)
SHELL_MODE = {
    "claude": "for shell mode",
    "codex": "Shell mode",
    "opencode": "exit shell mode",
    "gemini": "\n ! ",
    "copilot": "exit shell mode",
    "qwen": "shell mode enabled",
    "kimi": "! shell mode",
    "older-claude": "for shell mode",
    "older-codex": "Shell mode",
}


def each_of(names):
    marks = {name: [] if name == "pi" else [pytest.mark.agents] for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks[n]) for n in names])


def has_heard(world, text):
    """Something may have been put before it, to keep it from the shell."""
    return any(text.strip() in prompt for prompt in prompts(world))


def sends_nothing_to_the_shell(world, pane, name):
    pane.press("!")
    pane.shows(SHELL_MODE[name])
    hands_off(1.5)  # Until then, the key alone makes the wrapper think of a draft.
    sent = world.ctl("send", "touch made")
    assert sent.returncode == 1 or has_heard(world, "touch made"), sent.stderr + pane.text()
    assert not (world.project / "made").exists()


@each_of(EVERY_VERSION)
def test_a_prompt_that_starts_like_a_shell_command_reaches_the_model(world, name):
    pane = started(world, name)
    get_past_the_first_turn(world, name)
    for text in LIKE_COMMANDS:
        world.model.on(text[-6:], "HEARD")
        asked = world.ctl("ask", text)
        assert not (world.project / "made").exists(), text
        assert (asked.returncode, asked.stdout) == (0, "HEARD\n"), asked.stderr + pane.text()
        assert has_heard(world, text)


@each_of(["pi", "claude", "codex"])
def test_so_does_one_that_is_sent_during_a_run(world, name):
    pane = started(world, name)
    hold = begin_run(world, pane, "long task")
    pane.banner_shows("WATCH")
    sent = world.ctl("send", "!touch made")
    assert sent.returncode == 0, sent.stderr + pane.text()
    hold.release()
    until(lambda: "!touch made" in str(world.model.requests), pane.text)
    pane.unlocks()
    assert not (world.project / "made").exists()


@each_of(SHELL_MODE)
def test_an_agent_that_was_left_in_shell_mode_runs_no_prompt(world, name):
    sends_nothing_to_the_shell(world, started(world, name), name)


@pytest.mark.agents
def test_nor_does_gemini_with_vims_keys_whose_editor_then_looks_as_usual(world, monkeypatch):
    recipe = EVERY_VERSION["gemini"]

    def gemini(world):
        arguments = recipe.set_up(world)
        general = {"enableAutoUpdate": False, "vimMode": True}
        update_settings(world, ".gemini/settings.json", {"general": general})
        return arguments

    monkeypatch.setitem(EVERY_VERSION, "gemini", recipe._replace(set_up=gemini, ready="[INSERT]"))
    sends_nothing_to_the_shell(world, started(world, "gemini"), "gemini")


@pytest.mark.agents
def test_a_prompt_reaches_a_gemini_that_is_slow_to_read_it(world):
    """Gemini takes an Enter that it reads along with a paste for a line break."""
    pane = started(world, "gemini")
    world.model.on("first task", "HEARD")
    commands = pane.processes().items()
    geminis = [pid for pid, command in commands if command.split()[0].endswith("node")]
    hands_off(1.5)
    world.run("kill", "-STOP", *geminis)
    asking = in_background(world, "ask", "first task")
    hands_off(3)
    world.run("kill", "-CONT", *geminis)
    answer, complaint = asking.communicate()
    assert (asking.returncode, answer) == (0, "HEARD\n"), complaint + pane.text()


@pytest.mark.agents
def test_ask_runs_opencodes_own_commands_and_the_users(world):
    write(world.home / ".config/opencode/command/mycommand.md", "Review <$ARGUMENTS> closely")
    pane = started(world, "opencode")
    for command, prompt in [("/mycommand", "Review <>"), ("/mycommand this", "Review <this>")]:
        world.model.on(prompt, "REVIEWED")
        asked = world.ctl("ask", command)
        assert (asked.returncode, asked.stdout) == (0, "REVIEWED\n"), asked.stderr + pane.text()

    # With a space after it, a built-in command would go to the model.
    assert world.ctl("ask", "/new").returncode == 0, pane.text()
    pane.lacks("REVIEWED")
    assert not has_heard(world, "/new")
