"""Keys that are brushed during a run are no part of the next prompt, as they are with no lock."""

import pytest

from harness import hands_off, until
from harness.agents import begin_run, hears, prompts, started
from harness.terminals import pasted
from inputlock import PAUSE_S

pi_and_claude = pytest.mark.parametrize(
    "name", ["pi", pytest.param("claude", marks=pytest.mark.agents)]
)


def brushed_during_a_run(world, name, keys, wrapped=True):
    pane = started(world, name, wrapped=wrapped)
    hold = begin_run(world, pane, "long task", "FINISHED")
    if wrapped:
        pane.banner_shows("WATCH")
    pane.press(keys)
    hands_off()
    hold.release()
    pane.shows("FINISHED")
    if wrapped:
        pane.unlocks()
    hands_off(PAUSE_S + 0.5)
    return pane


@pi_and_claude
@pytest.mark.parametrize(
    "keys",
    ["asdf", "!", "hello world", "git reset --hard\r", pasted("token-0123456789")],
    ids=["a word", "a bang", "two words", "a command", "a paste"],
)
def test_the_next_prompt_reaches_the_model_alone(world, name, keys):
    pane = brushed_during_a_run(world, name, keys)
    before = set(prompts(world))
    pane.spell("touch made\r")
    hears(world, pane, "touch made")
    # Claude adds reminders of its own, each in a tag.
    added = [text for text in set(prompts(world)) - before if not text.startswith("<")]
    assert added == ["touch made"]
    assert not (world.project / "made").exists()


@pi_and_claude
def test_control_the_bare_agent_joins_a_word_to_the_next_prompt(world, name):
    pane = brushed_during_a_run(world, name, "asdf", wrapped=False)
    pane.spell("say hello\r")
    hears(world, pane, "asdfsay hello")


@pi_and_claude
def test_control_after_a_bang_the_bare_agent_runs_the_next_prompt_in_a_shell(world, name):
    pane = brushed_during_a_run(world, name, "!", wrapped=False)
    pane.spell("touch made\r")
    until((world.project / "made").exists, pane.text)
