"""Real agents as people set them up, which changes what their screens hold."""

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.agents import RECIPES, await_prompt, begin_run, started, update_settings
from harness.model import Fail, Hold

pytestmark = pytest.mark.agents
GEMINI_SETTINGS = ".gemini/settings.json"


def started_with(world, name, file, settings, *arguments):
    command = RECIPES[name].command(world)
    update_settings(world, file, settings)
    return world.pane(*INPUTLOCK, *command, *arguments)


def asked(world, prompt, *replies):
    world.model.on(prompt, *replies)
    return world.ctl("ask", prompt)


def tells_each_ending(world, pane, name):
    good = asked(world, "first task", "FINE")
    assert good.returncode == 0 and "FINE" in good.stdout, good.stderr + pane.text()
    assert asked(world, "second task", *[Fail(400)] * 12).returncode == 6, pane.text()
    dialog = RECIPES[name].shell("touch made")
    assert asked(world, "third task", dialog).returncode == 7, pane.text()


@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_with_no_colours(world, name):
    world.env["NO_COLOR"] = "1"
    tells_each_ending(world, started(world, name), name)


def test_claude_with_its_title_and_so_its_reports_switched_off(world):
    world.env["CLAUDE_CODE_DISABLE_TERMINAL_TITLE"] = "1"
    tells_each_ending(world, started(world, "claude"), "claude")
    assert world.status()["source"] == "screen"


def test_codex_in_a_terminal_that_does_not_tell_its_colours(world):
    pane = started(world, "codex", tells_colours=False)
    pane.shows("────────\n›")
    tells_each_ending(world, pane, "codex")


@pytest.mark.parametrize("ui", [{"useAlternateBuffer": True}, {"errorVerbosity": "full"}], ids=str)
def test_geminis_other_looks(world, ui):
    pane = started_with(world, "gemini", GEMINI_SETTINGS, {"ui": ui})
    await_prompt(pane, "gemini")
    tells_each_ending(world, pane, "gemini")


def test_opencode_in_a_transparent_theme(world):
    pane = started_with(world, "opencode", ".config/opencode/tui.json", {"theme": "lucent-orng"})
    await_prompt(pane, "opencode")
    assert "╹▀" not in pane.text()
    tells_each_ending(world, pane, "opencode")


def test_geminis_limit_on_turns_is_a_refusal(world):
    pane = started_with(world, "gemini", GEMINI_SETTINGS, {"model": {"maxSessionTurns": 1}})
    await_prompt(pane, "gemini")
    first, second = (world.ctl("ask", prompt) for prompt in ("one", "two"))
    assert (first.returncode, second.returncode) == (0, 1)
    assert "maximum number of turns" in second.stderr


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("claude", ".claude.json", {"editorMode": "vim"}),
        ("gemini", GEMINI_SETTINGS, {"general": {"vimMode": True, "enableAutoUpdate": False}}),
    ],
    ids=["claude", "gemini"],
)
def test_in_vim_mode_a_run_is_interrupted_and_the_next_is_sent(world, name, file, settings):
    pane = started_with(world, name, file, settings)
    pane.shows("INSERT")
    hold = Hold("word{}\n\n")
    world.model.on("long task", [hold])
    assert world.ctl("send", "long task").returncode == 0, pane.text()
    until(lambda: hold.ticks > 20, pane.text)
    assert world.ctl("interrupt").stdout == "IDLE idle\n", pane.text()
    again = asked(world, "next task", "FINE")
    assert "FINE" in again.stdout, again.stderr + pane.text()


def test_a_prompt_that_claude_suggests_is_no_draft_and_a_draft_is_no_suggestion(world):
    world.env["CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION"] = "1"
    world.model.on("SUGGESTION MODE", "run the tests", needs_tools=False)
    pane = started(world, "claude")
    world.ctl("ask", "one")
    begin_run(world, pane, "two", "DONE").release()
    pane.shows("run the tests")
    assert asked(world, "three", "FINE").stdout == "FINE\n", pane.text()
    pane.press("\x1b[200~" + "a line\n" * 30 + "\x1b[201~")
    pane.shows("Pasted text")
    pane.press("\x01")
    assert "holds a draft" in world.ctl("send", "four").stderr, pane.text()


@pytest.mark.parametrize(
    ("name", "file", "settings", "arguments"),
    [
        ("gemini", GEMINI_SETTINGS, {}, ["--screen-reader"]),
        ("gemini", GEMINI_SETTINGS, {"ui": {"hideWindowTitle": True}}, []),
        ("claude", ".claude/settings.json", {"axScreenReader": True}, []),
        ("claude", ".claude/settings.json", {"showTurnDuration": False}, []),
        ("codex", "unused.json", {}, ["--no-alt-screen"]),
        ("opencode", "unused.json", {}, ["--mini"]),
        ("opencode", "unused.json", {}, ["--pure"]),
    ],
    ids=lambda value: str(value).strip("{}[]") if value else "",
)
def test_in_plain_modes_it_locks_and_a_dialog_takes_its_answer(
    world, name, file, settings, arguments
):
    pane = started_with(world, name, file, settings, *arguments)
    pane.shows("manual mode" if name == "claude" else RECIPES[name].ready)
    hands_off(3)
    hold = begin_run(world, pane, "long task", RECIPES[name].shell("touch made"), then=["FINISHED"])
    pane.banner_shows("WATCH")
    pane.press("\x03")
    hold.release()
    pane.banner_shows("DIALOG")
    if "axScreenReader" in settings:
        pane.press("1")
    pane.press("\r")
    until((world.project / "made").exists, pane.text)
    pane.shows("FINISHED")
    pane.unlocks()
    done = asked(world, "next task", [Hold.persistent(1), "FINE"])
    assert done.returncode == (8 if name == "opencode" else 0), done.stderr + pane.text()
    assert "FINE" in done.stdout


@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_a_trust_screen_is_a_dialog(world, name):
    command = RECIPES[name].command(world)
    world.git("init")
    if name == "codex":
        config = world.home / ".codex/config.toml"
        config.write_text(config.read_text().partition("[projects")[0])
    else:
        auth = {"selectedType": "gemini-api-key"}
        update_settings(world, GEMINI_SETTINGS, {"security": {"auth": auth}})
    pane = world.pane(*INPUTLOCK, *command)
    pane.shows("1. Trust")
    assert world.ctl("wait").stdout == "blocked\n"
    assert "a dialog is open" in world.ctl("send", "a task").stderr
    pane.press("\r")
    pane.lacks("1. Trust")
