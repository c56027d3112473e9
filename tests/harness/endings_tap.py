"""Runs between the wrapper and an agent, and logs in order all that passes or is written down.

Its arguments are the log, the patterns of the agent's record files as JSON, and the command.
"""

import codecs
import contextlib
import fcntl
import glob
import json
import os
import pty
import select
import socket
import sys
import termios
import time
import tty

POLL_S = 0.02
BRIDGE_VARIABLE = "INPUTLOCK_BRIDGE"


class Tap:
    def __init__(self, log, patterns):
        self._log = open(log, "a", buffering=1)
        self._patterns = patterns
        self._files = {}
        self._peers = {}  # for each socket: the other one, and what its lines are called
        self._unread = {}
        self._wrappers_socket = ""
        self._listener = socket.socket(socket.AF_UNIX)
        self._stand_between(f"{log}.socket")

    def _stand_between(self, path):
        self._listener.bind(path)
        self._listener.listen()
        orders = os.environ.get(BRIDGE_VARIABLE, "")
        self._wrappers_socket = json.loads(orders)["socket"] if orders.startswith("{") else orders
        if orders:
            os.environ[BRIDGE_VARIABLE] = orders.replace(self._wrappers_socket, path)

    def _note(self, kind, *details):
        self._log.write(json.dumps([time.time(), kind, *details]) + "\n")

    def _look_at_files(self):
        for path in (path for each in self._patterns for path in glob.glob(each, recursive=True)):
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
                self._note_change(path, file.read())

    def _note_change(self, path, data):
        before = self._files.get(path)
        if path.endswith(".jsonl"):
            data = data[: data.rfind(b"\n") + 1]
            kept = len(before) if before and data.startswith(before) else 0
            for number, line in enumerate(data[kept:].splitlines()):
                self._note("append" if kept or number else "create", path, json.loads(line))
        elif data != before:
            self._note("create", path, json.loads(data))
        self._files[path] = data

    def _accept(self):
        agents, wrappers = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
        wrappers.connect(self._wrappers_socket)
        self._peers.update({agents: (wrappers, "bridge"), wrappers: (agents, "request")})

    def _relay(self, source):
        target, kind = self._peers[source]
        try:
            data = source.recv(65536)
            target.sendall(data)
        except OSError:
            data = b""
        *lines, self._unread[source] = (self._unread.get(source, b"") + data).split(b"\n")
        for line in lines:
            self._note(kind, json.loads(line))
        if not data:
            for end in (source, target):
                del self._peers[end]
                end.close()

    def run(self, argv):
        size = fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))
        pid, master = pty.fork()
        if not pid:
            fcntl.ioctl(0, termios.TIOCSWINSZ, size)
            os.execv(argv[0], argv)
        tty.setraw(0)
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        while True:
            ready = select.select([0, master, self._listener, *self._peers], [], [], POLL_S)[0]
            self._look_at_files()
            for source in ready:
                if source is self._listener:
                    self._accept()
                elif source in self._peers:
                    self._relay(source)
                elif source == master:
                    data = os.read(master, 65536)
                    self._note("output", decode(data))
                    sys.stdout.buffer.write(data)
                    sys.stdout.flush()
                elif source == 0:
                    data = os.read(0, 65536)
                    if not data:
                        return
                    self._note("input", data.decode(errors="replace"))
                    os.write(master, data)


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # A pty fails to be read once its other end has closed.
        Tap(sys.argv[1], json.loads(sys.argv[2])).run(sys.argv[3:])
