"""Terminals that judge scrollback. Each has history(), banner(), title(), send() and resize()."""

import json
import os
import select
import shlex
import subprocess
import threading
from pathlib import Path

from harness import program, tool, until


class TmuxJudge:
    def __init__(self, world, argv, rows, columns):
        pane = self._pane = world.pane(*argv, rows=rows, columns=columns)
        self.banner, self.send, self.resize = pane.banner, pane.send, pane.resize

    def history(self):
        """Scrollback, then the screen, with wrapped lines joined."""
        return self._pane.lines("-S", "-", "-J")

    def title(self):
        return self._pane["pane_title"]


class XtermJudge:
    """VS Code's emulator. Its answers to queries take `delay` seconds to arrive."""

    def __init__(self, world, argv, rows, columns, delay=0.0):
        script = Path(__file__).with_name("xterm.js")
        package = tool("xterm", "node_modules/@xterm/headless", "xterm.js")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._node = subprocess.Popen([program("node"), script, package], env=world.env, **pipes)
        world.enter_context(self._node)
        self._lock = threading.RLock()
        self._delay, self._rows = delay, rows
        self._timers = []
        self._ask(rows=rows, columns=columns)
        self._pty = world.pty("env", "TERM_PROGRAM=vscode", *argv, rows=rows, columns=columns)
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        world.callback(self._close)

    def _ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._node.stdin, flush=True)
            return json.loads(self._node.stdout.readline())

    def _read(self):
        while not self._closing.is_set():
            if select.select([self._pty.master], [], [], 0.05)[0]:
                with self._lock:
                    replies = self._ask(output=os.read(self._pty.master, 65536).hex())["replies"]
                if replies:
                    self._timers.append(threading.Timer(self._delay, self.send, [replies]))
                    self._timers[-1].start()

    def _close(self):
        self._closing.set()
        self._reader.join()
        for timer in self._timers:
            timer.cancel()
            timer.join()

    def send(self, text):
        os.write(self._pty.master, text.encode())

    def resize(self, rows, columns):
        with self._lock:
            self._pty.resize(rows, columns)
            self._ask(rows=rows, columns=columns)

    def history(self):
        lines = []
        for text, continues in self._ask(look=True)["lines"]:
            if continues and lines:
                lines[-1] += text
            else:
                lines.append(text)
        return [line.rstrip() for line in lines]

    def banner(self):
        return self._ask(look=True)["lines"][-1][0].strip()

    def title(self):
        return self._ask()["title"]


class ZellijJudge:
    """One pane of a private zellij. tmux shows it, and so sees the title in its frame."""

    def __init__(self, world, argv, rows, columns):
        zellij = tool("zellij", "bin/zellij", "zellij")
        self._world = world
        folder = world.root / f"zellij-{len(list(world.root.glob('zellij-*')))}"
        folder.mkdir()
        self._dump = folder / "dump"
        shell = folder / "shell"
        shell.write_text(f"#!/bin/sh\n{shlex.join(map(str, argv))}\nexec cat\n")
        shell.chmod(0o700)
        (folder / "layout.kdl").write_text("layout { pane; }\n")
        (folder / "config.kdl").write_text(
            f'default_shell "{shell}"\ndefault_layout "{folder}/layout.kdl"\n'
            'default_mode "locked"\nshow_startup_tips false\nshow_release_notes false\n'
            "session_serialization false\n"
        )
        places = [f"{name}={folder}" for name in ("ZELLIJ_SOCKET_DIR", "ZELLIJ_CONFIG_DIR")]
        self._command = ["env", *places, f"TMPDIR={folder}", zellij]
        self._pane = world.pane(*self._command, "-s", "judge", rows=rows + 2, columns=columns + 2)
        world.callback(world.run, *self._command, "kill-session", "judge")
        until(lambda: "┌" in self._pane.text(), self._pane.text)
        self.send = self._pane.send

    def history(self):
        self._world.run(*self._command, "-s", "judge", "action", "dump-screen", "-f", self._dump)
        text = self._dump.read_text() if self._dump.exists() else ""
        return [line.rstrip() for line in text.splitlines()]

    def title(self):
        return self._pane.lines()[0].strip("┌┐ ").partition(" ─")[0]


def written(judge):
    """The lines that are not blank."""
    return [line for line in judge.history() if line]


def wait_for(judge, text):
    until(lambda: text in "\n".join(judge.history()), lambda: f"{text} in {written(judge)[-30:]}")
