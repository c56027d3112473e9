"""Under `tests/run --bsd`, the processes that tests start really do behave as on a Mac."""

import resource
import sys

import pytest

from harness import INPUTLOCK, until, wrapper_ids
from harness.processes import drive, pid_of, start
from harness.scripts import wrapped
from harness.terminals import pasted

pytestmark = pytest.mark.bsd

PROBE = """
import fcntl, os, resource, socket, sys, time, tty
master, slave = os.openpty()
tty.setraw(slave)
try:
    {}
except (ImportError, OSError) as error:
    print(type(error).__name__)
"""
# Each has a statement, and what it prints on a Mac.
DIFFERENCES = {
    "platform": ("print(sys.platform)", "darwin"),
    "ctypes": ("import ctypes", "ModuleNotFoundError"),
    "F_NOTIFY": ("print(hasattr(fcntl, 'F_NOTIFY'))", "False"),
    "/proc": ("open('/proc/self/stat')", "FileNotFoundError"),
    "clock": ("print(time.monotonic() < 30)", "True"),
    "tty read": ("os.write(slave, bytes(2000)); print(len(os.read(master, 2000)))", "1022"),
    "tty write": ("os.set_blocking(master, False); print(os.write(master, bytes(2000)))", "1022"),
    "end of file": ("os.close(slave); print(os.read(master, 1))", "b''"),
    "socket buffer": (
        "print(socket.socketpair()[0].getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))",
        "8192",
    ),
    "descriptors": ("print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])", "256"),
}


def descriptor_limit(pid):
    return resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]


@pytest.mark.parametrize(("statement", "on_a_mac"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_child_with_no_environment_has_each_difference(world, statement, on_a_mac):
    probe = PROBE.format(statement)
    assert world.run(sys.executable, "-c", probe, env={}).stdout == f"{on_a_mac}\n"
    # Python does not load the mode under -S, which makes this the control.
    control = world.run(sys.executable, "-S", "-c", probe, env={})
    assert control.returncode == 0
    assert control.stdout != f"{on_a_mac}\n"


def test_the_wrapper_is_in_the_mode_with_a_long_path_to_its_socket(world):
    _, pane = wrapped(world)
    (wrapper,) = until(lambda: wrapper_ids(world.env))
    assert descriptor_limit(pane.pid()) > 256
    assert descriptor_limit(wrapper) == 256
    assert len(world.env["TMPDIR"]) == 49
    assert world.sockets.is_relative_to(world.env["TMPDIR"])


def test_a_keeper_that_tmux_starts_is_in_the_mode_and_adopts_no_orphan(world):
    command = "(sleep 1000 & echo $! >orphan.pid); echo up; exec sleep 1000"
    drive(world, world.pi(), start(command, readyMatch="up"))
    keepers_pane = world.tmux.panes()[1]
    assert descriptor_limit(keepers_pane.pid()) == 256
    assert pid_of(world, "orphan") not in keepers_pane.processes()


def test_ps_gives_a_path_and_refuses_what_only_linux_knows(world):
    assert world.run("sh", "-c", "ps -o comm= -p $$").stdout.startswith("/")
    assert "not known on a Mac" in world.run("ps", "-o", "sid=").stderr
    assert "not known on a Mac" in world.run("ps", "--ppid", "1").stderr


def test_a_paste_and_a_flood_pass_each_other_in_the_small_queues(world):
    paste = pasted("0123456789 pasted\r" * 10_000)
    script = f"stty raw -echo; yes flood & head -c {len(paste)} >got; kill $!"
    terminal = world.pty(*INPUTLOCK, "sh", "-c", script)
    terminal.expect("flood\nflood")
    terminal.send(paste)
    assert terminal.wait() == 0
    assert (world.project / "got").read_bytes() == paste
