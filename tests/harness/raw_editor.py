"""A stand-in for vim, as $EDITOR. It keeps every key in a file, until Ctrl+Q saves and quits."""

import os
import sys
import termios
import tty

GREETING = "RAW EDITOR"
QUIT = b"\x11"
SAVED_TEXT = "written outside"


def edit(record, file):
    modes = termios.tcgetattr(0)
    tty.setraw(0)
    with open(record, "ab", buffering=0) as keys:
        os.write(1, f"\x1b[?1049h\x1b[H\x1b[2J{GREETING}".encode())
        while (data := os.read(0, 1024)) and QUIT not in data:
            keys.write(data)
    with open(file, "w") as text:
        text.write(SAVED_TEXT)
    os.write(1, b"\x1b[H\x1b[2J\x1b[?1049l")
    termios.tcsetattr(0, termios.TCSANOW, modes)


if __name__ == "__main__":
    edit(record=sys.argv[1], file=sys.argv[-1])
