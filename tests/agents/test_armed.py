"""The lock says which agent it guards, and holds or opens rightly in the agents' odd states."""

import shlex

import pytest

from harness import INPUTLOCK, TOOLS, hands_off, program, until
from harness.agents import (
    ALL_FIVE,
    all_five,
    answer_dialog,
    await_prompt,
    begin_run,
    hears,
    started,
)
from harness.model import Call, Hold
from harness.puppet import Puppet
from harness.scripts import in_background
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import find_agent


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("npx @google/gemini-cli", "gemini"),
        ("npx -y @openai/codex@latest --no-daemon", "codex"),
        ("npx --package @anthropic-ai/claude-code claude", "claude"),
        ("npx --package=opencode-ai@1 opencode", "opencode"),
        ("bunx --bun opencode-ai", "opencode"),
        ("bun x @earendil-works/pi-coding-agent", "pi"),
        ("pnpm dlx @anthropic-ai/claude-code", "claude"),
        ("yarn dlx @google/gemini-cli", "gemini"),
        ("npm exec -- @openai/codex", "codex"),
        ("deno run -A npm:@openai/codex", "codex"),
        ("env A=1 /usr/bin/npx opencode-ai", "opencode"),
        ("npx cowsay claude", ""),
        ("npm install @openai/codex", ""),
        ("vim claude", ""),
        ("ssh codex", ""),
    ],
)
def test_the_agent_is_recognised_behind_a_launcher(command, name):
    assert find_agent(command.split(), "", {}).name == name


@pytest.mark.parametrize(
    ("command", "gets_the_bridge"),
    [("./my-pi", True), ("env A=1 pi", True), ("bash", False), ("env A=1 ./my-pi", False)],
)
def test_a_shell_that_will_start_pi_is_not_given_pis_arguments(command, gets_the_bridge):
    assert find_agent(command.split(), "pi", {}).is_out_of_reach != gets_the_bridge


@pytest.mark.parametrize(
    ("options", "greeting"),
    [([], "is no known agent"), (["--agent", "codex"], "guards codex")],
)
def test_the_row_says_what_is_guarded_and_then_clears(world, options, greeting):
    pane = world.pane(*INPUTLOCK, *options, *Puppet(world).argv)
    pane.banner_shows(greeting)
    until(lambda: pane.banner() == "", pane.text)


@pytest.mark.agents
def test_gemini_behind_npx_is_guarded(world):
    (world.project / "node_modules").symlink_to(TOOLS / "agents/node_modules")
    arguments = ALL_FIVE["gemini"].set_up(world)
    pane = world.pane(*INPUTLOCK, "npx", "--offline", "@google/gemini-cli", *arguments)
    pane.banner_shows("guards gemini")
    await_prompt(pane, "gemini")
    begin_run(world, pane, "long task")
    pane.banner_shows("WATCH")


def remote_shell(world, name, shell, flags):
    """What matters of ssh here is its name, and that it gives a shell."""
    ssh = write(world.root / "ssh", f"#!/bin/sh\nPS1='host$ ' exec {program(shell)} {flags}")
    ssh.chmod(0o755)
    command = shlex.join(ALL_FIVE[name].command(world))
    pane = world.pane(*INPUTLOCK, "--agent", name, ssh, "host")
    pane.shows("host$")
    return pane, command


@pytest.mark.parametrize(("shell", "flags"), [("bash", "--norc"), ("dash", "")])
@all_five
def test_a_dialog_is_no_shell_and_the_shell_after_a_killed_agent_is_not_locked(
    world, name, shell, flags
):
    pane, command = remote_shell(world, name, shell, flags)
    others = set(pane.processes())
    pane.submit(command)
    await_prompt(pane, name)
    hold = Hold()
    world.model.on("long task", ALL_FIVE[name].shell("touch made"), [hold])
    pane.submit("long task")
    pane.shows(ALL_FIVE[name].dialog)
    hands_off(2)  # An agent draws nothing while it asks, and neither does a shell.
    answer_dialog(pane, name)
    hold.wait()
    pane.banner_shows("WATCH")
    world.run("kill", "-KILL", *(set(pane.processes()) - others))
    pane.unlocks()
    pane.press("\ntouch typed\n")  # dash leaves the terminal raw, where Enter ends no line.
    until((world.project / "typed").exists, pane.text)


def goes_on(world, script):
    hands_off(1)
    return script.poll() is None and world.status()["state"] == "watch"


@pytest.mark.agents
@pytest.mark.parametrize(
    ("columns", "command", "tells_colours"),
    [(80, "/btw", True), (120, "/side", True), (120, "/btw", False)],
)
def test_codexs_side_chat_opens_from_the_line_and_is_not_the_end_of_the_run(
    world, columns, command, tells_colours
):
    pane = started(world, "codex", columns=columns, tells_colours=tells_colours)
    hold = begin_run(world, pane, "long task", "FINISHED")
    world.model.on("why so", "BECAUSE")
    script = in_background(world, "wait")
    pane.banner_shows("WATCH")
    pane.spell(f"{command} why so\r")
    pane.shows("BECAUSE")
    assert goes_on(world, script)
    pane.spell("go on\r")
    hears(world, pane, "go on")
    assert goes_on(world, script)
    hold.release()
    until(lambda: script.poll() == 0, pane.text)
    pane.unlocks()


@pytest.mark.agents
def test_opencodes_subagent_view_is_not_the_end_of_the_run(world):
    subagent = Hold()
    task = {"description": "look around", "prompt": "subjob", "subagent_type": "general"}
    world.model.on("subjob", [subagent, "SUBDONE"])
    world.model.on("delegate", Call("task", task), "FINISHED")
    pane = started(world, "opencode")
    pane.submit("delegate")
    subagent.wait()
    pane.banner_shows("WATCH")
    script = in_background(world, "wait")
    pane.send(TOGGLE)
    pane.press("\x18")
    pane.press("\x1b[B")
    pane.shows("(1 of 1)")
    pane.send(TOGGLE)
    assert goes_on(world, script)
    pane.press("\x1b[A")
    pane.lacks("(1 of 1)")
    assert goes_on(world, script)
    pane.press("/btw\r")
    pane.banner_shows("For a side chat here")
    subagent.release()
    pane.shows("FINISHED")
    until(lambda: script.poll() == 0, pane.text)


@pytest.mark.agents
def test_opencodes_dialog_is_seen_in_a_small_pane(world):
    world.model.on("ask me", ALL_FIVE["opencode"].shell("touch made"), "FINISHED")
    pane = started(world, "opencode", rows=12, columns=80)
    pane.press("\x1b")  # It ends the sentence by which the test saw that opencode listens.
    asked = world.ctl("ask", "ask me")
    assert asked.returncode == 7, asked.stderr + pane.text()
    pane.banner_shows("DIALOG")
    pane.press("\r")
    until((world.project / "made").exists, pane.text)


@pytest.mark.agents
def test_tab_focuses_geminis_shell_which_then_gets_its_input(world):
    script = "echo name?; read name; touch got-$name; sleep 100"
    world.model.on("build it", ALL_FIVE["gemini"].shell(script))
    pane = started(world, "gemini")
    pane.submit("build it")
    answer_dialog(pane, "gemini")
    pane.shows("(Tab to focus)")
    pane.press("\t")
    pane.shows("Shift+Tab to unfocus", "DIALOG")
    pane.spell("bob\r")
    until((world.project / "got-bob").exists, pane.text)
    pane.press("\x1b[Z")
    pane.banner_shows("WATCH")


PLAIN_USES = {
    "pi": ["--version", "-p hello"],
    "claude": ["--version", "-p hello", "mcp list"],
    "codex": ["--version", "exec --skip-git-repo-check hello"],
    "opencode": ["--version", "run hello"],
    "gemini": ["--version", "-p hello"],
}


@all_five
def test_what_opens_no_interface_leaves_the_terminal_and_typed_ahead_keys_alone(world, name):
    agent = ALL_FIVE[name].command(world)[0]
    if name == "gemini":
        agent += " -m gemini-2.5-flash"

    def run(*prefix):
        """Gives the line that the shell reads next."""
        script = f'"$@" {agent} {use}; echo "[$?]"; head -1 >line'
        terminal = world.pty("sh", "-c", script, "-", *prefix)
        terminal.send("ahead\n")
        terminal.expect(r"\[0\]")
        terminal.send("later\n")
        assert terminal.wait() == 0
        return (world.project / "line").read_text()

    for use in PLAIN_USES[name]:
        assert run(*INPUTLOCK) == "ahead\n" or run() != "ahead\n", use
