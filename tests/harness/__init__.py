"""Real parts for the tests to drive, and the two stand-ins: a scripted model and a fake Herdr."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from inputlock import own_command

PROJECT = Path(__file__).resolve().parents[2]
TOOLS = PROJECT / ".tools"
MODULE = PROJECT / "inputlock.py"
LONE_FILE = [sys.executable, str(MODULE)]
INPUTLOCK = own_command()  # It has cached bytecode, which spares each start a compile.
PATIENCE_S = int(os.environ.get("PATIENCE_S", 40))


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


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not installed; tests/run sets it up"
    return path


def installed(folder, name):
    path = TOOLS / folder / "node_modules" / ".bin" / name
    assert path.exists(), f"{path} is missing; tests/run installs it"
    return str(path)


def wrapper_ids(env):
    """The pid of each wrapper that has a socket in this environment's runtime folder."""
    sockets = Path(env["INPUTLOCK_RUNTIME_DIR"]).glob("wrapper-*/socket")
    return [int(path.parent.name.removeprefix("wrapper-")) for path in sockets]


def living(pids):
    """Those that still run. A zombie does not."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,stat="], text=True)
    states = dict(map(str.split, listing.splitlines()))
    return [pid for pid in pids if not states.get(str(int(pid)), "Z").startswith("Z")]


def is_alive(pid):
    return bool(living([pid]))
