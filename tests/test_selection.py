"""Which tests run: on each system, under plain pytest, and under each option of tests/run."""

import os
import shutil
import subprocess
import sys
from fnmatch import filter as matching

import pytest

from harness import PROJECT, living
from harness.platforms import BSD_RUN, LINUX_ONLY, NOT_QUICK, UNDECLARED_PROGRAMS
from harness.world import write

THIS_PYTHON = f'exec "{sys.executable}" "$@"'
SAMPLE = """
from harness import program

def test_python_alone():
    pass

def test_present():
    program("cat")

def test_missing():
    program("no-such-program")
"""


def collected(*options):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *options]
    listing = subprocess.check_output(command, cwd=PROJECT, text=True)
    return {line for line in listing.splitlines() if line.startswith("tests/")}


def test_each_platform_gets_its_tests_and_each_listed_pattern_names_one():
    on_linux = collected("--platform=linux")
    on_a_mac = collected("--platform=darwin")
    everything = collected("--noconftest")
    assert everything - on_linux == set(matching(everything, "tests/mac/test_bsd_mode.py::*"))
    assert on_a_mac < on_linux
    assert matching(on_linux - on_a_mac, "*::test_a_log_on_a_full_disk*")
    assert [pattern for pattern in LINUX_ONLY if matching(on_a_mac, pattern)] == []
    patterns = [*LINUX_ONLY, *BSD_RUN, *NOT_QUICK, *UNDECLARED_PROGRAMS]
    assert [pattern for pattern in patterns if not matching(everything, pattern)] == []


def test_the_harness_tells_a_living_process_from_one_that_has_ended():
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    assert living([os.getpid(), ended.pid]) == [os.getpid()]


class Checkout:
    """tests/run with three tests and its own .tools. Shell scripts stand in for the installers."""

    def __init__(self, world):
        self.world = world
        self.tools = world.project / ".tools"
        write(world.project / "tests/test_sample.py", SAMPLE)
        for name in ("setup.cfg", "tests/run", "tests/requirements.txt", "tests/conftest.py"):
            shutil.copy(PROJECT / name, world.project / name)
        world.env["PYTHONPATH"] = f"{PROJECT}:{PROJECT}/tests"
        self.command("python", THIS_PYTHON)
        self.command("pip", "")
        # npm and micromamba fail without a word, as a quiet installer can with no network.
        self.command("npm", "exit 1")
        self.command("micromamba", "exit 1")
        for name in ("tmux", "git", "ps", "rg", "fd"):
            self.command(name, "")
        self.command("node", '[ "$1" != -p ] || echo 99.0.0')
        self.command("zellij", "", folder="zellij")

    def command(self, name, script, folder="venv"):
        write(self.tools / folder / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)

    def run(self, *arguments):
        return self.world.run(self.world.project / "tests/run", *arguments)


@pytest.fixture
def checkout(world):
    return Checkout(world)


def test_help_is_printed_before_anything_is_installed(checkout):
    shutil.rmtree(checkout.tools)
    done = checkout.run("--help")
    assert done.returncode == 0
    assert "--quick" in done.stdout and "--latest" in done.stdout
    assert not checkout.tools.exists()


@pytest.mark.parametrize(
    ("broken", "what", "installer"),
    [
        ("pip", "the Python packages in tests/requirements.txt", "pip"),
        ("node", "nodejs>=22.19 from conda-forge", "micromamba"),
        ("npm", "@earendil-works/pi-coding-agent@", "npm"),
    ],
)
def test_a_silent_installer_is_named_with_what_it_was_to_fetch(checkout, broken, what, installer):
    checkout.command(broken, "exit 1")
    for _ in range(2):  # The first failure must not pass for an installation.
        done = checkout.run("--setup")
        assert done.returncode == 1
        assert f"fetching {what}" in done.stderr
        assert f"could not fetch {what}" in done.stderr
        assert f"{installer} exited with 1" in done.stderr


def test_plain_pytest_skips_a_test_whose_program_is_missing(checkout):
    done = checkout.world.run(sys.executable, "-m", "pytest")
    assert done.returncode == 0
    assert "2 passed, 1 skipped" in done.stdout
    assert "no-such-program is not installed" in done.stdout


def test_the_script_fails_that_test(checkout):
    checkout.command("npm", 'mkdir -p "$3"')
    done = checkout.run("-n0")
    assert done.returncode == 1
    assert "1 failed, 2 passed" in done.stdout
    assert "no-such-program is not installed" in done.stdout


def test_quick_fetches_no_program_and_counts_what_it_leaves_out(checkout):
    checkout.command("node", "exit 1")
    done = checkout.run("-n0", "--quick")
    assert done.returncode == 0
    assert "1 passed, 2 left out" in done.stdout
    assert "left out 2 tests, which need: cat (1), no-such-program (1)" in done.stdout


def test_quick_fetches_nothing_if_python_has_the_packages(checkout):
    shutil.rmtree(checkout.tools)
    checkout.command("python3", THIS_PYTHON, folder="conda")
    done = checkout.run("--quick", "--setup")
    assert (done.returncode, done.stderr) == (0, "")
    assert not (checkout.tools / "venv").exists()


@pytest.mark.parametrize("option", ["--agents", "--benchmark"])
def test_quick_refuses_an_option_that_needs_more(checkout, option):
    done = checkout.run("--quick", option)
    assert done.returncode == 2
    assert "--quick goes only with" in done.stderr


def test_latest_tests_the_newest_agents_and_leaves_the_pinned_ones(checkout):
    checkout.command("npm", 'mkdir -p "$3"; echo "$@" >>"$3/asked"')

    def asked(folder):
        return {path.parent.name: path.read_text() for path in folder.glob("*/asked")}

    checkout.run("--agents", "--setup")
    pinned = asked(checkout.tools)
    where = "from harness import tool; print(tool('agents', 'asked', 'an agent'))"
    checkout.command("python", f'exec "{sys.executable}" -c "{where}"')
    done = checkout.run("--agents", "--latest")
    assert done.stdout == f"{checkout.tools}/latest/agents/asked\n"
    assert "testing @openai/codex 99.0.0; the pin is " in done.stderr
    newest = asked(checkout.tools / "latest")
    assert sorted(newest) == ["agents", "more-agents", "pi"]
    assert "".join(newest.values()).count("@latest") == 8
    assert asked(checkout.tools) == pinned
