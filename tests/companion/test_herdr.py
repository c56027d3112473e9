"""The wrapper inside a pane of Herdr, judged by what Herdr itself then believes and does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import INPUTLOCK, is_alive, until
from harness.herdr import Herdr
from harness.model import Call, Hold, text_of
from harness.pi import GATE
from harness.processes import drive, pid_of, server
from harness.puppet import DONE, WORKING, Puppet
from harness.world import write

# Older versions of Claude Code spin this in their title. Herdr knows it, and inputlock does not.
BRAILLE_TITLE = "\x1b]0;⠋ Thinking\x07"


@pytest.fixture
def herdr(world):
    return Herdr(world)


@pytest.fixture
def script(world):
    """Runs a script's calls beside the test, which meanwhile plays the person."""
    pool = ThreadPoolExecutor(1)
    world.callback(pool.shutdown, wait=False)
    return pool


def wrapped_puppet(world, herdr):
    puppet = Puppet(world)
    herdr.own.run(*INPUTLOCK, "--agent", "claude", *puppet.argv)
    puppet.say("READY")
    herdr.own.shows("READY")
    herdr.own.becomes("idle")
    return puppet


def prompts(world):
    messages = world.model.requests[-1]["messages"]
    return [text_of(message) for message in messages if message["role"] == "user"]


# ---- Closing panes


def test_closing_its_pane_ends_a_process(world, herdr):
    pane = herdr.pi()
    drive(world, pane, server("dev"))
    (other,) = herdr.others()
    other.close()
    until(lambda: not is_alive(pid_of(world, "dev")))
    pane.lacks("Processes")


# ---- Whose word counts


def test_a_permission_dialog_shows_as_blocked(world, herdr):
    world.extension("gate", GATE)
    hold = Hold()
    world.model.on("guarded", Call("bash", {"command": "true"}), [hold, "FINISHED"])
    pane = herdr.pi()
    pane.submit("guarded")
    pane.shows("Allow it?")
    pane.becomes("blocked")
    pane.press("\r")
    pane.becomes("working")
    hold.release()
    pane.becomes("idle")


def test_a_blocked_rule_reaches_the_integration(world, herdr):
    herdr.install_pi_integration()
    write(world.config, {"blocked": {"tools": [{"name": "bash", "label": "a command"}]}})
    world.model.on("run it", Call("bash", {"command": "until [ -e go ]; do sleep 0.05; done"}))
    pane = herdr.pi()
    pane.submit("run it")
    pane.becomes("blocked")
    until(lambda: pane.info().get("state_labels") == {"blocked": "a command"}, pane.info)
    write(world.project / "go", "")
    pane.becomes("idle")


def test_what_we_know_outranks_herdrs_guess(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    puppet.say(WORKING)
    herdr.own.becomes("working")
    puppet.say(BRAILLE_TITLE + DONE)
    herdr.own.becomes("idle")


def test_the_pane_is_handed_back_when_the_agent_exits(world, herdr):
    pane = herdr.pi()
    pane.press("\x04")
    pane.becomes("unknown")
    assert pane.info().get("agent") is None


# ---- A script drives a worker


def test_stray_keys_do_not_stop_a_worker_that_a_script_waits_for(world, herdr, script):
    hold = Hold("word{} ")
    world.model.on("first task", [hold, "FINISHED"])
    worker = herdr.pi(herdr.split())
    waiting = script.submit(worker.prompt, "first task\nin two lines")
    worker.shows("word2")
    for keys in ("stray", "\x1b", "\x03", "\x04"):
        worker.press(keys)
    assert not waiting.done()
    hold.release()
    assert waiting.result() == "idle"
    worker.shows("FINISHED")
    assert prompts(world) == ["first task\nin two lines"]


def test_a_scripts_wait_ends_at_a_dialog_and_its_next_prompt_is_refused(world, herdr):
    world.extension("gate", GATE)
    world.model.on("guarded", Call("bash", {"command": "touch ran"}))
    worker = herdr.pi(herdr.split())
    assert worker.prompt("guarded") == "blocked"
    refused = herdr.ask("agent.prompt", target=worker.id, text="more")
    assert refused["error"]["code"] == "agent_blocked"
    assert not (world.project / "ran").exists()
