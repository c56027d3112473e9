"""/btw pane: the fork as a second, visible Pi."""

from harness import until
from harness.model import Hold
from harness.pi import TITLE, saved, working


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
    child.submit("/btw merge")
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
    child.submit("/new")
    child.shows("New session")
    child.submit("/btw merge more")
    child.shows("the side chat has no new answer")
    parent = world.pi("-c")
    parent.submit("/btw merge")
    parent.shows("PANE ANSWER", "ACTED")
