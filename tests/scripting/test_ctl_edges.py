"""What a script must survive: secrets on a command line, broken streams, signals, a killed Pi."""

import os
import signal

import pytest

from harness import INPUTLOCK, until
from harness.scripts import in_background, wrapped

WAIT = "echo READY; cat"


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["env", "OPENAI_API_KEY=hush", "sh", "-c", WAIT], "env OPENAI_API_KEY=... sh"),
        (["env", "token=hush and hush", "sh", "-c", WAIT], "env token=... sh"),
        (["sh", "-c", f"{WAIT}; A='hush hush' B=\"hush hush\" C=a\\ hush true"], "C=... true"),
        (["sh", "-c", WAIT, "-eKEY=hush", "--env=KEY=hush"], "-eKEY=... --env=KEY=..."),
        (["sh", "-c", WAIT, "--model=m", "--api-key=hush"], "--model=m --api-key=..."),
    ],
    ids=["env", "with spaces", "in a script", "as docker takes them", "an option"],
)
def test_the_command_shows_no_variables_value(world, words, shown):
    world.pty(*INPUTLOCK, *words).expect("READY")
    assert shown in world.status()["command"]
    assert "hush" not in world.ctl("--json", "list").stdout + world.ctl("list").stdout


def redirected(world, redirection, *arguments):
    return world.run("sh", "-c", f'"$@" {redirection}', "-", *world.ctl_command(*arguments))


@pytest.mark.linux  # A Mac has no /dev/full.
@pytest.mark.parametrize("line", ["status", "list", "events", "--json status", "--json send x"])
def test_a_full_stdout_gives_one_line_and_status_1(world, line):
    wrapped(world)
    done = redirected(world, ">/dev/full", *line.split())
    assert done.returncode == 1
    assert done.stderr == "inputlock: cannot write the output: No space left on device\n"


def test_a_closed_stdin_is_refused_only_where_it_holds_the_prompt(world):
    puppet, _ = wrapped(world)
    refused = redirected(world, "<&-", "send", "--force", "-")
    assert refused.returncode == 1
    assert refused.stderr == "inputlock: cannot read the prompt from stdin: it is closed\n"
    assert puppet.heard() == b""
    assert redirected(world, "<&-", "status").stdout == "IDLE idle\n"


@pytest.mark.parametrize("name", ["USR1", "USR2"])
def test_a_user_signal_reaches_the_command_and_the_terminal_is_restored(world, name):
    number = getattr(signal, f"SIG{name}")
    script = f"trap 'trap - {name}; echo CAUGHT' {name}; echo READY; while :; do sleep 0.05; done"
    terminal = world.pty(*INPUTLOCK, "sh", "-c", script)
    terminal.expect("READY")
    wrapper = int(world.status()["id"])
    os.kill(wrapper, number)
    terminal.expect("CAUGHT")
    assert world.status()["state"] == "idle"

    os.kill(wrapper, number)  # The command no longer catches it.
    assert terminal.wait() in (128 + number, -number)
    assert terminal.is_restored()


@pytest.mark.parametrize("action", ["ask", "send"])
def test_a_pi_that_is_killed_before_it_has_taken_the_prompt_gives_5(world, action):
    world.extension(
        "stuck",
        """pi.on("input", () => {
            require("node:fs").writeFileSync("pid", String(process.pid));
            return new Promise(() => {});
        })""",
    )
    world.pi()
    script = in_background(world, action, "a task")
    pid_file = world.project / "pid"
    os.kill(int(until(lambda: pid_file.exists() and pid_file.read_text())), signal.SIGKILL)
    assert script.communicate() == ("", "inputlock: the wrapper has ended\n")
    assert script.returncode == 5
