"""No pattern from a model or a user stalls a loop."""

import os
import signal

import pytest

from harness import INPUTLOCK, is_alive, until
from harness.processes import action, drive, keeper_for, pid_of, start
from harness.puppet import WORKING, Puppet
from harness.world import write

EXPONENTIAL = r"^(\w+\s?)+ready"
SENTENCE = "Starting the development server in watch mode with all of its plugins, please wait"
BUILD = "".join(f"compiled module number {number} of the build\n" for number in range(1500))


@pytest.mark.parametrize("pattern", [r"[\s\S]*ready", ".*ready", "(?s).*?ready", r"^.*\bready.*$"])
def test_a_pattern_that_opens_with_anything_finds_the_end_of_a_long_build(pattern):
    log = keeper_for(pattern)
    log.feed(BUILD.encode())
    assert not log.state.is_ready
    log.feed(b"now ready\n")
    assert (log.state.is_ready, log.state.complaint) == (True, "")


@pytest.mark.parametrize("pattern", [EXPONENTIAL, r"([\s\S]*)ready", r"(.|\n)*ready"])
def test_a_match_that_runs_too_long_is_given_up_and_the_log_goes_on(pattern):
    log = keeper_for(pattern)
    log.feed(f"{SENTENCE}\n{BUILD}".encode())
    log.feed(b"later\n")
    assert "readyRegex was given up" in log.state.complaint
    assert log.tail(1) == "later"


def test_the_model_hears_why_and_can_still_stop_the_process(world):
    command = f"echo $$ >dev.pid; echo {SENTENCE}; exec sleep 1000"
    calls = start(command, readyRegex=EXPONENTIAL), action("list"), action("stop")
    started, listed, stopped = drive(world, world.pi(), *calls)
    assert "readyRegex was given up" in started
    assert SENTENCE in started
    assert "\trunning\t" in listed
    assert stopped.startswith("Stopped")
    assert not is_alive(pid_of(world, "dev"))


@pytest.mark.parametrize(
    ("field", "output"),
    [("workingScreen", SENTENCE), ("workingTitle", f"\x1b]0;{SENTENCE}\x07")],
    ids=["screen", "title"],
)
def test_in_an_agents_row_it_is_named_and_the_lock_and_sigterm_still_work(world, field, output):
    write(world.config, {"agents": {"mine": {field: EXPONENTIAL}}})
    puppet = Puppet(world)
    terminal = world.pty(*INPUTLOCK, "--agent", "mine", *puppet.argv)
    puppet.say(output)
    terminal.expect(f"agents.mine.{field} is off")
    puppet.say(WORKING)
    until(lambda: terminal.read() is not None and world.status()["state"] == "watch")
    os.kill(terminal.process.pid, signal.SIGTERM)
    assert terminal.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert terminal.is_restored()
