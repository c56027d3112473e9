"""Real parts for the tests to drive, and the two stand-ins: a scripted model and a fake Herdr."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from inputlock import own_command

PROJECT = Path(__file__).resolve().parents[2]
TOOLS = PROJECT / ".tools"
MODULE = PROJECT / "inputlock.py"
LONE_FILE = [sys.executable, str(MODULE)]
INPUTLOCK = own_command()  # It has cached bytecode, which spares each start a compile.
PATIENCE_S = int(os.environ.get("PATIENCE_S", 40))
# `tests/run --latest` installs the newest agents in a folder of their own, and names it here.
LATEST_AGENTS = os.environ.get("LATEST_AGENTS")
UNPINNED_BY_LATEST = ("pi", "agents", "more-agents")
BASE_PROGRAMS = ("sh", "bash", "env")  # tests/run itself cannot start without these.
LEFT_OUT = "--quick leaves out what needs "


class Policy:
    """What becomes of a test that needs a program. conftest.py sets it from pytest's options."""

    is_quick = False
    skips_if_missing = False


def until(condition, what=lambda: "", timeout=PATIENCE_S):
    """Gives the condition's value once it is true."""
    deadline = time.monotonic() + timeout
    step_s = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting: {what()}"
        time.sleep(step_s)
        step_s = min(step_s * 1.5, 0.12)  # A look starts tmux, which takes time from the agent.
    return value


def hands_off(seconds=0.3):
    """A person's pause between bursts of typing. The lock's rules are about such time."""
    time.sleep(seconds)


def require(name, is_present):
    """Ends the test if it cannot have this program. Every search for a program comes here.

    A test thus needs no mark to say what it uses. `--quick` leaves it out even where the program
    is installed, so that the same tests run on every machine.
    """
    __tracebackhide__ = True
    if Policy.is_quick and name not in BASE_PROGRAMS:
        pytest.skip(LEFT_OUT + name, allow_module_level=True)
    reason = f"{name} is not installed; see tests/run --help"
    if not is_present and Policy.skips_if_missing:
        pytest.skip(reason, allow_module_level=True)
    assert is_present, reason


def program(name):
    """The path of a program on PATH."""
    path = shutil.which(name)
    require(name, path is not None)
    return path


def tool(folder, path, name):
    """The path of something that tests/run installs in a folder of .tools."""
    root = TOOLS
    if LATEST_AGENTS and folder in UNPINNED_BY_LATEST:
        root = Path(LATEST_AGENTS)
    found = root / folder / path
    require(name, found.exists())
    return found


def installed(folder, name):
    """The path of an agent's command."""
    path = tool(folder, f"node_modules/.bin/{name}", name)
    program("node")
    return str(path)


def wrapper_ids(env):
    """The pid of each wrapper that has a socket in this environment's runtime folder."""
    sockets = Path(env["INPUTLOCK_RUNTIME_DIR"]).glob("wrapper-*/socket")
    return [int(path.parent.name.removeprefix("wrapper-")) for path in sockets]


def state_in_proc(pid):
    """The letter of a process's state. One that has gone counts as a zombie."""
    try:
        stat = Path(f"/proc/{int(pid)}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b"Z"
    return stat.rpartition(b")")[2].split()[0]


def living(pids):
    """Those that still run. A zombie does not."""
    has_proc = state_in_proc(os.getpid()) != b"Z"
    if has_proc:  # A small Linux has no ps.
        return [pid for pid in pids if state_in_proc(pid) != b"Z"]
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,stat="], text=True)
    states = dict(map(str.split, listing.splitlines()))
    return [pid for pid in pids if not states.get(str(int(pid)), "Z").startswith("Z")]


def is_alive(pid):
    return bool(living([pid]))
