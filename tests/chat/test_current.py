"""The side chat keeps up with the main Pi: its conversation, its model and its run."""

import json

import pytest

from harness import until
from harness.model import Call, Hold, text_of
from harness.pi import ALT_W, TITLE, ask, opened, saved
from harness.processes import server
from harness.world import write
from inputlock import CATCH_UP_BYTES

both_versions = pytest.mark.parametrize("version", ["pi", "pi-oldest"])


@both_versions
def test_a_question_brings_what_is_new_after_the_last_requests_prefix(world, version):
    hold = Hold()
    steps = [Call("bash", {"command": "seq 100000 101000"})] * 12
    world.model.on("long task", [hold, *steps], "MAIN NEWS")
    world.model.on("first side", "ONE")
    pane = world.pi(version=version)
    pane.submit("long task")
    hold.wait()
    pane.send(ALT_W)
    ask(pane, "first side", "ONE")
    hold.release()
    pane.unlocks()
    for question in ("second side", "third side"):
        world.model.on(question, question.upper())
        ask(pane, question, question.upper())
    first, second, third = (request["messages"] for request in world.model.asked("first side"))
    assert second[: len(first)] == first
    assert third[: len(second)] == second
    (news,) = [text for text in map(text_of, third) if "MAIN NEWS" in text]
    assert "Earlier steps are left out" in news
    assert len(news) < CATCH_UP_BYTES + 500
    assert news in map(text_of, second)


def test_after_new_the_chat_forks_the_new_conversation_and_back_returns(world):
    world.model.on("old side", "OLD ANSWER")
    world.model.on("new task", "NEW DONE")
    pane = world.pi()
    pane.submit("old task")
    pane.shows(" ok")
    pane.submit("/btw old side")
    pane.shows("OLD ANSWER", "Esc closes")
    pane.send("\x14" + ALT_W)
    pane.press("/new\r")
    pane.shows("New session")
    pane.submit("new task")
    pane.shows("NEW DONE")
    pane.submit("/btw new side")
    pane.shows("side chat · read-only", "/back returns")
    request = json.dumps(until(lambda: world.model.asked("new side")))
    assert "NEW DONE" in request
    assert "old task" not in request
    ask(pane, "/back", "OLD ANSWER")
    ask(pane, "once more")
    request = json.dumps(until(lambda: world.model.asked("once more")))
    assert "OLD ANSWER" in request
    assert "new task" not in request


@both_versions
def test_the_chat_follows_the_main_model_until_one_is_picked(world, version):
    def model_of(question):
        world.model.on(question, question.upper())
        ask(pane, question, question.upper())
        return world.model.requests[-1]["model"]

    models = json.loads((world.pi_folder / "models.json").read_text())
    models["providers"]["p"]["models"] += [{"id": "second"}, {"id": "third"}]
    write(world.pi_folder / "models.json", models)
    pane = world.pi(version=version)
    pane.press(ALT_W)
    assert model_of("one?") == "m"
    pane.send(ALT_W)
    pane.press("\x10")  # Pi's key for its next model
    pane.shows("second")
    pane.press(ALT_W)
    assert model_of("two?") == "second"
    pane.shows("side chat · read-only · second")
    ask(pane, "/model", "p/third")
    settings = (world.pi_folder / "settings.json").read_text()
    ask(pane, "/model third", "side chat · read-only · third")
    assert model_of("three?") == "third"
    assert (world.pi_folder / "settings.json").read_text() == settings


@pytest.mark.parametrize(("version", "goes_on"), [("pi", True), ("pi", False), ("pi-oldest", True)])
def test_a_steer_lands_in_the_run_under_way(world, version, goes_on):
    then = Call("ls", {}) if goes_on else "FINISHED"
    world.model.on("side question", "SIDE ANSWER")
    world.model.on("change course", [Hold("steered{} ")])
    pane, hold = opened(world, version=version, then=then)
    ask(pane, "side question", "SIDE ANSWER")
    if goes_on:
        ask(pane, "/steer change course")
    else:
        pane.send(ALT_W)
        pane.press("/btw steer change course\r")
    pane.banner_shows("merge waits")
    assert "Steered" not in pane.text()
    hold.release()
    pane.shows("Steered", "steered2")
    assert len(world.model.requests) == 3
    assert "SIDE ANSWER" in text_of(world.model.requests[-1]["messages"][-1])
    assert saved(world).count("SIDE ANSWER") == 1


def test_a_full_chat_leaves_the_editor_and_the_process_list_in_view(world):
    world.model.on("serve", server("alpha"), server("beta"), server("gamma"), "SERVING")
    world.model.on("count", "".join(f"row {number}\n" for number in range(60)))
    pane = world.pi()
    pane.submit("serve")
    pane.shows("SERVING")
    pane.unlocks()
    pane.press("my draft")
    pane.press(ALT_W)
    ask(pane, "count", "row 59")
    pane.shows(TITLE, "my draft", "alpha", "gamma")
