"""Real Gemini CLI, whose title does not tell of all its dialogs."""

import pytest

from harness import until
from harness.agents import started
from harness.model import Fail

pytestmark = pytest.mark.agents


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
    pane.banner_shows("Enter answers it")
    pane.press(key)
    pane.lacks(option)
    until(lambda: world.status()["outcome"] == "error", pane.text)
