"""/btw pane: the fork as a second, visible Pi."""

import pytest

from harness import until
from harness.model import Hold
from harness.pi import TITLE, saved, working
from harness.processes import drive, server

LABEL = "side chat, not saved"


def open_child(world, parent, question):
    parent.press(f"/btw pane {question}\r")
    child = until(lambda: world.tmux.panes()[1:], parent.text)[0]
    return child


def test_the_child_is_locked_and_its_merge_waits_for_the_parent(world):
    answer = Hold()
    world.model.on("pane question", [answer, "PANE ANSWER"])
    world.model.on("act on it", "ACTED")
    parent, hold = working(world, "--api-key", "the-key", "--model", "p/m", rows=60)
    child = open_child(world, parent, "pane question")
    child.banner_shows("WATCH")
    answer.release()
    child.shows("PANE ANSWER")
    assert "the-key" not in str(child.processes()) and set(world.model.keys) == {"Bearer the-key"}
    assert world.model.asked("pane question") == world.model.asked("long task")[1:]
    child.submit("/reload")
    child.shows("Reloaded")
    child.submit("/btw help")
    child.shows("This pane is a side chat")
    assert TITLE not in child.text()
    child.submit("/merge")
    child.shows("What should the main agent do")
    child.press("act on it\r")
    parent.banner_shows("merge waits")
    hold.release()
    parent.shows("ACTED")
    until(lambda: len(world.tmux.panes()) == 1, child.text)
    assert len(world.model.asked("act on it")) == 1
    assert (
        saved(world).count("PANE ANSWER") == 1
        and len(list(world.pi_folder.glob("sessions/*/*"))) == 1
    )


@pytest.mark.parametrize(("columns", "is_beside"), [(200, True), (150, False)])
def test_it_opens_to_the_right_in_a_wide_window_and_says_what_it_is(world, columns, is_beside):
    parent = world.pi(rows=40, columns=columns)
    drive(world, parent, server("dev"))
    height = parent["pane_height"]
    before = {pane.id for pane in world.tmux.panes()}
    parent.submit("/btw pane")
    (child,) = until(lambda: [pane for pane in world.tmux.panes() if pane.id not in before])
    child.banner_shows(LABEL)
    assert (child["pane_height"] == parent["pane_height"] == height) == is_beside
    assert LABEL not in parent.text()


def test_a_stop_withdraws_the_panes_merge_and_the_pane_can_steer_anew(world):
    world.model.on("pane question", "PANE ANSWER")
    parent, _ = working(world, rows=60)
    child = open_child(world, parent, "pane question")
    child.shows("PANE ANSWER")
    child.unlocks()
    child.submit("/merge DROP THE TABLE")
    parent.banner_shows("merge waits")
    parent.press("/stop\r")
    child.shows("the merge is withdrawn")
    assert not list(world.state.glob("merges/*/*"))
    child.submit("/steer keep it")
    (request,) = until(lambda: world.model.asked("keep it"), parent.text)
    assert "PANE ANSWER" in str(request) and "DROP" not in str(request)
    until(lambda: len(world.tmux.panes()) == 1, child.text)


def test_a_merge_outlasts_the_parent_and_a_new_conversation_ends_the_link(world):
    world.model.on("pane question", "PANE ANSWER")
    world.model.on("act on it", "ACTED")
    parent = world.pi(rows=60)
    parent.submit("hello")
    parent.shows(" ok")
    child = open_child(world, parent, "pane question")
    child.shows("PANE ANSWER")
    parent.send("\x04")
    parent.shows("[exit 0]")
    child.submit("/btw merge act on it")
    child.shows("The merge is kept")
    child.banner_shows(LABEL)
    child.submit("/new")
    child.shows("New session")
    child.lacks(LABEL)
    child.submit("/btw merge more")
    child.shows("the side chat has no new answer")
    parent = world.pi("-c")
    parent.submit("/btw merge")
    parent.shows("PANE ANSWER", "ACTED")
