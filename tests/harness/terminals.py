"""Two terminals: tmux, to judge what is on screen, and a bare pty, to see exact bytes."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import select
import shlex
import signal
import struct
import subprocess
import termios
import time

from harness import INPUTLOCK, PATIENCE_S, hands_off, living, program, until, wrapper_ids

TOGGLE = "\x1b\t"
LOCK_WORDS = re.compile("WATCH|GUARD|OVERRIDE|DIALOG")
EXIT_MARK = re.compile(r"\[exit \d+\]")


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~".encode()


class Tmux:
    def __init__(self, socket, env):
        self.socket = socket
        self.env = env
        self._command = [program("tmux"), "-u", "-f", "/dev/null", "-S", str(socket)]
        program("ps")  # close() needs it, and by then it is too late to skip the test.
        self._numbers = itertools.count()
        options = {"exit-empty": "off", "status": "off", "history-limit": "20000"}
        options.update({"default-terminal": "tmux-256color", "extended-keys": "on"})
        settings = [word for pair in options.items() for word in (";", "set", "-g", *pair)]
        self("start-server", *settings)

    def __call__(self, *arguments, check=True, **options):
        command = [*self._command, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, **options)
        assert not (check and done.returncode), done.stderr
        return done.stdout.decode(errors="replace")

    def open(self, argv, cwd, rows=30, columns=100):
        """The pane outlives the command, and then shows its exit status."""
        exports = " ".join(shlex.quote(f"{k}={v}") for k, v in self.env.items() if k != "TERM")
        script = self.socket.with_name(f"pane-{next(self._numbers)}.sh")
        command = f"env {exports} {shlex.join(map(str, argv))}"
        script.write_text(f'trap : INT; {command}; echo "[exit $?]"; exec cat')
        size = ["-x", columns, "-y", rows]
        return Pane(
            self, self("new", "-d", *size, "-c", cwd, "-PF#{pane_id}", "sh", script).strip()
        )

    def panes(self):
        return [
            Pane(self, pane) for pane in self("list-panes", "-aF#{pane_id}", check=False).split()
        ]

    def close(self):
        started = [pid for pane in self.panes() for pid in pane.processes()]
        self("kill-server", check=False)
        try:
            until(lambda: not living(started), timeout=5)
        except AssertionError:
            for pid in living(started):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


class Pane:
    def __init__(self, tmux, pane_id):
        self.tmux = tmux
        self.id = pane_id
        self.env = tmux.env
        self._last_sent = b"", 0.0

    def __getitem__(self, name):
        return self.tmux("display", "-p", "-t", self.id, f"#{{{name}}}", check=False).strip()

    def lines(self, *options):
        capture = self.tmux("capture-pane", "-p", "-t", self.id, *options, check=False)
        return [line.rstrip() for line in capture.split("\n")[:-1]]

    def text(self):
        return "\n".join(self.lines())

    def history(self):
        """Scrollback, then the screen."""
        return self.lines("-S", "-")

    def banner(self):
        return self.lines()[-1].strip()

    def cursor(self):
        return int(self["cursor_y"]), int(self["cursor_x"])

    def shows(self, *texts):
        def has_all():
            screen = self.text()
            return all(text in screen for text in texts)

        until(has_all, lambda: f"{texts}\n{self.text()}")

    def lacks(self, text):
        """Waits for the text to leave the screen of a command that still runs."""

        def is_gone():
            screen = self.text()
            assert screen, f"pane {self.id} has vanished"
            assert not EXIT_MARK.search(screen), f"the command has ended\n{screen}"
            return text not in screen

        until(is_gone, lambda: f"no {text!r}\n{self.text()}")

    def banner_shows(self, text):
        until(lambda: text in self.banner(), lambda: f"banner {text!r}\n{self.text()}")

    def unlocks(self):
        """Waits until both the banner and the wrapper itself say that the lock is idle."""

        def is_idle():
            lines = self.lines()
            assert lines, f"pane {self.id} has vanished"
            return not LOCK_WORDS.search(lines[-1]) and self.lock_state() == "idle"

        until(is_idle, lambda: f"an idle lock, not {self.lock_state()}\n{self.text()}")

    def lock_state(self):
        """What the pane's outermost wrapper says of its lock, or None if none answers."""
        known = wrapper_ids(self.env)
        wrappers = [pid for pid in self.processes() if pid in known]
        if not wrappers:
            return None
        command = [*INPUTLOCK, "ctl", "--target", str(wrappers[0]), "--json", "status"]
        done = subprocess.run(command, env=self.env, capture_output=True)
        return json.loads(done.stdout).get("state")

    def send(self, data):
        """Exactly these bytes, in one write."""
        data = data.encode() if isinstance(data, str) else data
        paste = ["paste-buffer", "-d", "-r", "-b", "keys", "-t", self.id]
        self.tmux("load-buffer", "-b", "keys", "-", ";", *paste, input=data)
        self._last_sent = data, time.monotonic()

    def press(self, data):
        """The same, after a dialog's guard, and too late to be the last key held down."""
        data = data.encode() if isinstance(data, str) else data
        last, sent_at = self._last_sent
        may_repeat = last[-1:] in (b"\r", data[:1]) or last.endswith(data)
        hands_off(max(0.55, sent_at + 1.6 - time.monotonic() if may_repeat else 0))
        self.send(data)

    def spell(self, text):
        """Types at a person's pace."""
        for char in text:
            self.send(char)
            hands_off(0.35 if char == " " else 0.09)

    def submit(self, text):
        """Types a line at an idle agent."""
        hands_off()
        self.send(text)
        end = "".join(text.split())[-20:]
        until(lambda: end in "".join(self.text().split()), self.text)
        hands_off(0.2)
        self.send("\r")

    def resize(self, rows, columns):
        self.tmux("resize-window", "-t", self.id, "-x", columns, "-y", rows)

    def pid(self):
        """None if the pane has gone."""
        pid = self["pane_pid"]
        return int(pid) if pid else None

    def processes(self):
        """The command line of each process in the pane, by pid."""
        command = [program("ps"), "-Aww", "-o", "pid=,ppid=,args="]
        listing = subprocess.check_output(command, text=True)
        table = [line.split(None, 2) for line in listing.splitlines()]
        root = self.pid()
        found = {int(pid): args for pid, _, args in table if int(pid) == root}
        while more := {int(p): a for p, up, a in table if int(up) in found and int(p) not in found}:
            found.update(more)
        return found


class Pty:
    """A terminal that keeps what it is sent, and answers only where the cursor is."""

    def __init__(self, argv, env, cwd, rows=30, columns=100, answers=True):
        self.master, self.slave = os.openpty()
        self.modes_before = termios.tcgetattr(self.slave)
        self.resize(rows, columns)
        os.set_blocking(self.master, False)
        self.output = bytearray()
        self._answers, self._answered = answers, 0

        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.process = subprocess.Popen(
            list(map(str, argv)), env=env, cwd=cwd, start_new_session=True,
            preexec_fn=take_terminal, **streams,
        )  # fmt: skip

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def read(self, timeout=0.0):
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline and select.select([self.master], [], [], timeout)[0]:
            self.output += os.read(self.master, 65536)
            timeout = 0
        while self._answers and (at := self.output.find(b"\x1b[6n", self._answered)) >= 0:
            self._answered = at + 1
            os.write(self.master, b"\x1b[1;1R")
        self._answered = max(self._answered, len(self.output) - 3)
        return self.output

    def send(self, data):
        view = memoryview(data.encode() if isinstance(data, str) else data)
        deadline = time.monotonic() + PATIENCE_S
        while view:
            assert time.monotonic() < deadline, "the wrapper stopped reading"
            if select.select([self.master], [self.master], [], 0.1)[1]:
                with contextlib.suppress(BlockingIOError):
                    view = view[os.write(self.master, view[:65536]) :]
            if view and select.select([self.master], [], [], 0)[0]:
                self.output += os.read(self.master, 65536)

    def expect(self, pattern):
        """Waits for the pattern, and forgets the output up to its end."""
        pattern = pattern.encode() if isinstance(pattern, str) else pattern
        found = until(
            lambda: re.search(pattern, bytes(self.read(0.02))),
            lambda: f"{pattern} in {bytes(self.output[-1500:])}",
        )
        del self.output[: found.end()]
        self._answered = max(0, self._answered - found.end())
        return found

    def wait(self):
        until(
            lambda: (self.read(0.02), self.process.poll())[1] is not None,
            lambda: self.output[-1500:],
        )
        self.read()
        return self.process.returncode

    def is_restored(self):
        """A Mac revokes the slave when the session's leader ends, so the master is asked."""
        return termios.tcgetattr(self.master) == self.modes_before

    def hang_up(self):
        os.close(self.master)
        self.master = None

    def close(self):
        if self.master is not None:
            self.hang_up()
        os.close(self.slave)
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
