"""The wrapper inside a pane of Herdr, judged by what Herdr itself then believes and does."""

import contextlib
import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import INPUTLOCK, hands_off, installed, is_alive, until
from harness.herdr import Herdr
from harness.model import Call, Hold, text_of
from harness.pi import GATE
from harness.processes import action, drive, pid_of, server, start
from harness.puppet import BLOCKED, DONE, WORKING, Puppet
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import PAUSE_S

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


def test_stopping_a_process_does_not_freeze_herdr(world, herdr):
    pane = herdr.pi()
    drive(world, pane, server("dev"), action("stop"))
    until(lambda: not herdr.others())
    assert not is_alive(pid_of(world, "dev"))
    assert herdr.freezes == []


def test_closing_its_pane_ends_a_process(world, herdr):
    pane = herdr.pi()
    drive(world, pane, server("dev"))
    (other,) = herdr.others()
    other.close()
    until(lambda: not is_alive(pid_of(world, "dev")))
    pane.lacks("Processes")


def test_closing_its_pane_ends_a_process_that_ignores_hup_and_term(world, herdr):
    command = "trap '' HUP TERM; echo $$ >stubborn.pid; echo up; exec sleep 1000"
    drive(world, herdr.pi(), start(command, readyMatch="up"))
    pid = pid_of(world, "stubborn")
    try:
        (other,) = herdr.others()
        other.close()
        until(lambda: not is_alive(pid), lambda: "the process outlived its pane")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_cleaning_up_a_worktree_closes_the_pane_and_does_not_freeze_herdr(world, herdr):
    path = world.root / "linked"
    world.git("init", "-b", "main")
    world.git("commit", "--allow-empty", "-m", "first")
    world.git("worktree", "add", "-b", "feature", path)
    pane = herdr.pi(herdr.split(cwd=path))
    pane.submit("/herdr-worktree cleanup")
    pane.shows("Remove this worktree?")
    pane.press("\r")
    until(lambda: herdr.calls("pane.close"), pane.text)
    assert herdr.others() == []
    assert not path.exists()
    assert herdr.freezes == []
    until(lambda: not world.leftovers(), world.leftovers)


# ---- Whose word counts


@pytest.mark.parametrize("integration", [False, True], ids=["alone", "with the integration"])
def test_a_permission_dialog_shows_as_blocked(world, herdr, integration):
    if integration:
        herdr.install_pi_integration()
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


def test_a_helper_does_not_speak_for_its_parents_pane(world, herdr):
    helper = shlex.join([*INPUTLOCK, installed("pi", "pi"), "-p", "help me"])
    hold = Hold()
    world.model.on("delegate", Call("bash", {"command": f"{helper} </dev/null"}), [hold])
    pane = herdr.pi()
    pane.submit("delegate")
    hold.wait()
    assert world.model.asked("help me")
    until(lambda: len(world.leftovers()) == 1, world.leftovers)
    states = herdr.reported()
    assert "idle" not in states[states.index("working") :]
    assert herdr.calls("pane.release_agent") == []
    assert pane.status() == "working"


def test_herdrs_guess_stands_while_we_know_nothing(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    puppet.say(BRAILLE_TITLE)
    herdr.own.becomes("working")


def test_what_we_know_outranks_herdrs_guess(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    puppet.say(WORKING)
    herdr.own.becomes("working")
    puppet.say(BRAILLE_TITLE + DONE)
    herdr.own.becomes("idle")


def claim(herdr):
    """Does what Herdr's integration for Claude Code does."""
    session = {"source": "herdr:claude", "agent": "claude", "agent_session_id": "s"}
    herdr.call("pane.report_agent_session", pane_id=herdr.own.id, **session)


def test_a_claim_does_not_freeze_our_last_report(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    puppet.say(WORKING)
    herdr.own.becomes("working")
    claim(herdr)
    puppet.say(DONE)
    herdr.own.becomes("idle")
    puppet.say(WORKING + BRAILLE_TITLE)
    herdr.own.becomes("working")
    until(lambda: herdr.reported()[-1] == "working")
    assert len(herdr.calls("pane.release_agent")) == 1


def test_our_row_hides_no_dialog_from_a_herdr_that_reads_the_screen(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    claim(herdr)
    puppet.say(WORKING)
    herdr.own.shows("WATCH")
    puppet.say("\r\nWhich one?\r\nEsc to cancel" + BLOCKED)
    herdr.own.becomes("blocked")
    puppet.say(WORKING)
    herdr.own.shows("WATCH")


def test_a_panes_chat_gets_the_focus_from_any_tab(world, herdr):
    herdr.pi().submit("/btw pane")
    (focused,) = until(lambda: herdr.calls("pane.focus"))
    assert [focused["pane_id"]] == [pane.id for pane in herdr.others()]


def test_a_report_that_failed_is_sent_again(world, herdr):
    puppet = wrapped_puppet(world, herdr)
    herdr.failing.add("pane.report_agent")
    puppet.say(WORKING)
    until(lambda: "working" in herdr.reported())
    herdr.failing.clear()
    herdr.own.becomes("working")


def test_a_report_that_herdr_cleared_at_ctrl_z_is_sent_again(world, herdr):
    pane = herdr.own
    agent = write(world.root / "agent.sh", f"printf '%s' '{WORKING}'; exec cat")
    pane.run(*INPUTLOCK, "--agent", "claude", "sh", agent)
    until(lambda: pane.info().get("agent") == "claude", pane.text)
    pane.becomes("working")
    pane.send(TOGGLE)
    pane.banner_shows("OVERRIDE")
    pane.press("\x1a")
    pane.shows("Stopped")
    pane.becomes("unknown")
    pane.run("fg")
    pane.becomes("working")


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


@pytest.mark.parametrize(
    ("integration", "stray"),
    [(False, "git st"), (False, "ls\r"), (True, "git st")],
    ids=["half a line", "a whole line", "with the integration"],
)
def test_a_scripts_next_prompt_arrives_without_the_stray_keys_of_the_run_before(
    world, herdr, script, integration, stray
):
    if integration:
        herdr.install_pi_integration()
    first = Hold("word{} ")
    second = Hold()
    world.model.on("first task", [first, "FINISHED"])
    world.model.on("second task", [second])
    worker = herdr.pi(herdr.split())
    script.submit(worker.prompt, "first task")
    waiting = script.submit(worker.prompt, "second task")
    worker.shows("word2")
    worker.spell(stray)
    hands_off(PAUSE_S + 0.5)  # A prompt that followed sooner would count as the rest of that line.
    first.release()
    until(second.reached.is_set, worker.text)
    second.release()
    assert waiting.result() == "idle"
    assert prompts(world) == ["first task", "second task"]
