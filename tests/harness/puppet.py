"""A stand-in program for the wrapper to run: it prints what a test says, and keeps its input."""

import os
import select
import sys
import tty

WORKING = "\x1b]7501;state=working\x1b\\"
BLOCKED = "\x1b]7501;state=blocked:kind=permission\x1b\\"
DONE = "\x1b]7501;state=done\x1b\\"


class Puppet:
    def __init__(self, world, name="puppet"):
        self._script, self._heard = world.root / f"{name}.say", world.root / f"{name}.heard"
        os.mkfifo(self._script)
        self._heard.touch()
        self._pipe = world.enter_context(open(os.open(self._script, os.O_RDWR), "wb"))
        self.argv = [sys.executable, "-S", __file__, self._script, self._heard]

    def say(self, data):
        self._pipe.write(data.encode() if isinstance(data, str) else data)
        self._pipe.flush()

    def heard(self):
        return self._heard.read_bytes()

    def size(self):
        """The rows and columns of its terminal."""
        terminal = os.open(self._heard.with_suffix(".tty"), os.O_RDONLY | os.O_NOCTTY)
        columns, rows = os.get_terminal_size(terminal)
        os.close(terminal)
        return rows, columns


def perform(script, heard):
    tty.setraw(0)
    os.symlink(os.ttyname(0), os.path.splitext(heard)[0] + ".tty")
    source = os.open(script, os.O_RDONLY)
    with open(heard, "ab", buffering=0) as record:
        while True:
            for ready in select.select([0, source], [], [])[0]:
                if not (data := os.read(ready, 65536)):
                    return
                (sys.stdout.buffer if ready else record).write(data)
                sys.stdout.flush()


if __name__ == "__main__":
    perform(*sys.argv[1:])
