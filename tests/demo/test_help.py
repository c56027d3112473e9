"""What the lone file tells someone who has nothing else: help, advice at mistakes, the doctor."""

import re
import sys

import pytest

import inputlock
from harness import INPUTLOCK, LONE_FILE, MODULE, TOOLS
from harness.world import write


def with_only(world, **versions):
    """Leaves on the PATH only programs of these names, which print these versions."""
    folder = world.root / "bin"
    for name, version in versions.items():
        write(folder / name, f"#!/bin/sh\necho '{version}'\n").chmod(0o755)
    world.env["PATH"] = str(folder)


def test_help_begins_with_examples_and_names_every_option_and_the_typed_commands(world):
    text = world.run(*INPUTLOCK, "--help").stdout
    assert [line.split()[1] for line in text.split("\n")[:3]] == ["--demo", "claude", "--watch"]
    unnamed = {option for option in inputlock.OPTIONS if option not in text}
    assert unnamed == {"--pane", "--practice-answer"}
    assert re.findall(r"(?m)^  (/\w+)", text) == ["/stop", "/lock", "/restore", "/side", "/help"]
    assert "sideChatCommand" in text
    assert max(map(len, text.splitlines())) < 80


def test_ctl_has_a_page_of_its_own(world):
    text = world.run(*INPUTLOCK, "ctl", "--help").stdout
    names = [*inputlock.CTL_ACTIONS, *set(inputlock.CTL_OPTIONS) - {"--help", "-h"}]
    assert [name for name in names if name not in text] == []
    assert list(map(int, re.findall(r"(?m)^  (\d)  ", text))) == [0, *inputlock.Exit]
    assert max(map(len, text.splitlines())) < 80


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--wacth make", "unknown option --wacth; did you mean --watch?"),
        ("--lockmode=all pi", "did you mean --lock-mode?"),
        ("-demo", "did you mean --demo?"),
        ("--zzz", "unknown option --zzz; --help lists them"),
        ("--watch=1 make", "--watch takes no value"),
        ("--agent cladue ssh", "did you mean claude?"),
        ("--all", "--all goes with --doctor"),
        ("ctl stauts", "ctl has no action stauts; did you mean status?"),
        ("ctl list --jsno", "did you mean --json?"),
        ("", f"python3 {MODULE} --demo"),
    ],
)
def test_a_mistake_gets_advice(world, arguments, advice):
    refused = world.run(*(INPUTLOCK if arguments else LONE_FILE), *arguments.split())
    assert refused.returncode == 2 and advice in refused.stderr


def test_a_missing_agent_points_to_the_demo_and_another_missing_command_does_not(world):
    with_only(world)
    terminal = world.pty(*INPUTLOCK, "pi")
    terminal.expect("pi: command not found\r\nTo try it with no agent: inputlock --demo")
    assert terminal.wait() == 127
    assert "--demo" in world.run(*INPUTLOCK, "claude", "-p", "hi").stderr
    assert world.run(*INPUTLOCK, "mkae").stderr == "inputlock: mkae: command not found\n"


def test_around_a_shell_the_row_says_that_nothing_will_lock(world):
    terminal = world.pty(*INPUTLOCK, "sh", columns=80)
    terminal.expect("sh is no known agent: nothing will lock for it · --watch locks any command")


@pytest.mark.parametrize(
    ("versions", "verdict"),
    [
        ({}, "no problem, but no known agent is on your PATH"),
        ({"claude": "2.1.200 (Claude Code)", "codex": "codex-cli 0.177.4"}, "no problem found."),
        ({"claude": "2.1.99", "pi": "1.11.0"}, "untested for: claude."),
        ({"pi": "1.100.0", "kimi": "who knows"}, "untested for: pi, kimi."),
    ],
)
def test_the_doctor_sets_each_version_beside_the_tested_ones(world, versions, verdict):
    with_only(world, **versions)
    report = world.run(*INPUTLOCK, "--doctor")
    assert report.returncode == 0 and verdict in report.stdout.splitlines()[-1]
    for name in versions:
        tested = re.escape(inputlock.AGENTS[name].tested)
        assert re.search(
            rf"(?m)^{name} +([\d.]+|version unknown) \(tested: {tested}", report.stdout
        )


def test_the_doctor_lists_the_changed_settings_unless_asked_for_all(world):
    def listed(*options):
        report = world.run(*INPUTLOCK, "--doctor", *options)
        assert report.returncode == 1 and report.stdout.endswith("Verdict: 1 problem.\n")
        return re.findall(r"(?m)^([\w.]+) = ", report.stdout)

    with_only(world)
    write(world.config, {"bell": True, "enabled": True, "toggleKey": "ctrl+alt+i", "bel": 1})
    assert listed() == ["toggleKey", "bell"]
    assert listed("--all") == list(inputlock.SCHEMA)


@pytest.mark.pythons
@pytest.mark.parametrize("version", ["2.7", "3.7", "3.8"])
def test_an_old_python_says_which_is_needed(world, version):
    refused = world.run((TOOLS / "pythons" / version).resolve(), MODULE, "--help")
    assert refused.returncode == 1 and "inputlock needs Python 3.9 or newer" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_install_prints_aliases_only_for_agents_that_are_there(world):
    with_only(world, codex="1.0.0")
    said = world.run(*LONE_FILE, "--install").stdout
    assert re.findall("alias .*", said) == ["alias codex='inputlock codex'"]


def test_a_command_whose_file_has_moved_names_it_and_the_remedy(world):
    copy = write(world.home / "it's here/inputlock.py", MODULE.read_text())
    world.run(sys.executable, copy, "--install", check=True)
    copy.rename(world.home / "inputlock.py")
    failed = world.run(world.home / ".local/bin/inputlock", "pi")
    assert failed.returncode == 127 and failed.stderr.count("\n") == 1
    assert f"{copy} has gone" in failed.stderr and "--install" in failed.stderr
    report = world.run(*INPUTLOCK, "--doctor")
    assert report.returncode == 1 and f"{copy} has gone" in report.stdout


def test_uninstall_removes_only_what_install_wrote(world):
    command = world.home / ".local/bin/inputlock"
    write(world.config, {})
    world.run(*INPUTLOCK, "--install", check=True)
    assert "is removed" in world.run(command, "--uninstall").stdout
    assert not command.exists() and world.config.exists()
    assert "does not exist" in world.run(*INPUTLOCK, "--uninstall").stderr
    write(command, "mine")
    assert world.run(*INPUTLOCK, "--uninstall").returncode == 1
    assert command.read_text() == "mine"
