"""inputlock and its peers, each as a way to start a command on a 100x30 pty."""

import shlex
import sys

from benchmark import stand_in
from benchmark.probes import drain, seconds_until
from harness import LONE_FILE

END = "¶".encode()  # one character, which a multiplexer cannot draw in pieces


def command(world):
    """The command that --install writes in this world's home, with its bytecode cached."""
    path = world.home / ".local/bin/inputlock"
    if not path.exists():
        world.run(*LONE_FILE, "--install", check=True)
        world.run(path, "--version", check=True)
    return [path]


def launchers(world):
    return {"installed": command(world), "lone file": LONE_FILE}


def under(world, peer, argv, options=()):
    """The command line that runs argv under a peer. The options are for inputlock."""
    if peer == "pty":
        return argv
    if peer == "script":
        return ["script", "-qc", shlex.join(argv), "/dev/null"]
    if peer == "tmux":
        return ["tmux", "-f", "/dev/null", "-S", world.root / "peer", "new", *argv]
    return [*command(world), *options, *argv]


def gated(script):
    """A command that runs the script at the first key, prints END, and ends at the second."""
    key = "dd bs=1 count=1 >/dev/null 2>&1"
    end = f"printf '\\033[m\\033[H{END.decode()}'"
    return ["sh", "-c", f"stty raw -echo; printf READY; {key}; {script}; {end}; {key}"]


def echoing(report="", frames=""):
    """The stand-in agent. It makes this report first, and streams the file of frames."""
    return [sys.executable, "-S", stand_in.__file__, report, frames]


def finish(terminal):
    """Ends either of those two commands. A hang-up would leave it running in tmux's server."""
    terminal.send("q")
    terminal.wait()


def ready(world, argv):
    terminal = world.pty(*argv)
    seconds_until(terminal, b"READY")
    drain(terminal, 0.2)
    return terminal
