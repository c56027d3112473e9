"""What the model, the side chat and the user can learn of a process, and do about it."""

import json

import pytest

from harness import is_alive, until
from harness.model import Call, Hold
from harness.pi import ALT_W, ask
from harness.processes import action, drive, pid_of, server, start
from harness.world import write

RIGHT = "\x1b[C"


def mortal(name):
    """It dies when the test makes a file. Its last words are not in its command."""
    wait = f"until [ -e {name}.die ]; do sleep 0.05; done"
    command = f"echo up; {wait}; echo {name} crashed | tr a-z A-Z; exit 3"
    return start(command, label=name, readyMatch="up")


def kill(world, pane, name):
    write(world.project / f"{name}.die", "")
    pane.shows(f"✗ {name}")


def last_request(world):
    return json.dumps(world.model.requests[-1]["messages"])


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_the_model_hears_of_a_death_once_in_its_next_request(world, version):
    hold = Hold()
    step = Call("bash", {"command": "true"})
    world.model.on("serve", *map(mortal, ["one", "two", "six"]), [hold, step], "FINISHED")
    pane = world.pi(version=version, rows=70)
    pane.submit("serve")
    hold.wait()
    kill(world, pane, "one")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    assert "exited with status 3. Its last lines:\\nup\\nONE CRASHED" in last_request(world)

    kill(world, pane, "two")
    pane.shows("TWO CRASHED")
    last_answer = Hold()
    world.model.on("go on", [last_answer, "WENT ON"])
    pane.submit("go on")
    last_answer.wait()
    assert last_request(world).count("TWO CRASHED") == 1

    kill(world, pane, "six")
    last_answer.release()
    pane.shows("WENT ON", "SIX CRASHED")
    pane.unlocks()
    pane.submit("once more")
    until(lambda: world.model.asked("once more"))
    assert [last_request(world).count(f"{n} CRASHED") for n in ("ONE", "TWO", "SIX")] == [1, 1, 1]
    assert len(world.model.requests) == 7  # No death started a run of its own.


def test_the_read_only_chat_may_list_and_read_logs_and_no_more(world):
    pane = world.pi(rows=60)
    drive(world, pane, server("dev"))
    world.model.on("look", action("list"), action("logs"), action("stop"), "LOOKED")
    world.model.on("launch", server("other"), "REFUSED")
    pane.press(ALT_W)
    ask(pane, "look", "LOOKED")
    listed, logs, stopped = world.model.tool_results()[-3:]
    assert listed.startswith("dev\t")
    assert logs.endswith("running:\nup")
    assert "blocked in this side chat" in stopped
    ask(pane, "launch", "REFUSED")
    assert is_alive(pid_of(world, "dev"))
    assert len(world.tmux.panes()) == 2


def test_the_list_restarts_a_process_and_goes_to_its_pane(world):
    pane = world.pi(rows=60)
    drive(world, pane, server("dev"))
    first = pid_of(world, "dev")
    (world.project / "dev.pid").unlink()
    pane.press(RIGHT)
    pane.shows("r restart")
    pane.press("r")
    pane.shows("Restart dev")
    pane.press("\r")
    until((world.project / "dev.pid").exists, pane.text)
    pane.shows("● dev")
    assert not is_alive(first)
    assert is_alive(pid_of(world, "dev"))
    until(lambda: len(world.tmux.panes()) == 2)
    other = world.tmux.panes()[1]
    assert other["pane_active"] == "0"
    pane.shows("Enter goes to its pane")
    pane.press("\r")
    until(lambda: other["pane_active"] == "1", pane.text)
    assert len(world.model.requests) == 2
    pane.submit("what now")
    until(lambda: world.model.asked("what now"))
    assert f"The user restarted dev (pane {other.id})" in last_request(world)


def test_the_model_hears_that_the_user_stopped_a_process(world):
    pane = world.pi(rows=60)
    drive(world, pane, server("dev"))
    for key in (RIGHT, "s", "\r"):
        pane.press(key)
    pane.shows("The user stopped dev")
    pane.submit("what now")
    until(lambda: world.model.asked("what now"))
    assert "The user stopped dev" in last_request(world)
