"""Real Gemini CLI, whose title tells of neither some dialogs nor the ways in which a run fails."""

import json

import pytest

from harness import INPUTLOCK, until
from harness.agents import RECIPES, await_prompt, started
from harness.model import Fail

pytestmark = pytest.mark.agents


def started_with(world, settings):
    command = RECIPES["gemini"].command(world)
    path = world.home / ".gemini/settings.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))
    pane = world.pane(*INPUTLOCK, *command)
    await_prompt(pane, "gemini")
    return pane


@pytest.mark.parametrize(
    ("reply", "option", "key"),
    [(Fail(404), "Keep trying", "2"), ("the same words again " * 60, "Keep loop detection", "1")],
    ids=["a missing model", "a loop"],
)
def test_a_dialog_that_the_title_omits_gets_its_keys(world, reply, option, key):
    pane = started(world, "gemini")
    pane.press("\x03")  # It ends the sentence by which the test saw that Gemini listens.
    world.model.on("a task", *[reply] * 12)
    assert world.ctl("ask", "a task").returncode == 7, pane.text()
    pane.shows(option)
    pane.banner_shows("keys pass")
    pane.press(key)
    pane.lacks(option)
    until(lambda: world.status()["outcome"] == "error", pane.text)


@pytest.mark.parametrize(
    ("settings", "reply", "note"),
    [
        ({"ui": {"errorVerbosity": "full"}}, Fail(400), "API Error"),
        ({"model": {"maxSessionTurns": 1}}, "fine", "maximum number of turns"),
    ],
    ids=["errors shown in full", "too many turns"],
)
def test_each_way_to_fail_is_an_error(world, settings, reply, note):
    pane = started_with(world, settings)
    assert world.ctl("ask", "hello").returncode == 0, pane.text()
    world.model.on("a task", *[reply] * 12)
    assert world.ctl("ask", "a task").returncode == 6, pane.text()
    assert note in pane.text()
