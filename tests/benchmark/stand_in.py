"""A tiny agent: it reports one state, answers each key with a mark, and ends at a q."""

import itertools
import os
import select
import sys
import time
import tty

MARK = b"^"
FRAME_END = b"\x1b[?2026l"
STREAM_BYTES_PER_S = 50_000


def answer_a_key():
    if os.read(0, 1 << 16) in (b"", b"q"):
        sys.exit()
    os.write(1, MARK)


def stream(path):
    with open(path, "rb") as file:
        frames = file.read().split(FRAME_END)
    due = time.monotonic()
    for frame in itertools.cycle(frames):
        while select.select([0], [], [], max(0, due - time.monotonic()))[0]:
            answer_a_key()
        os.write(1, frame + FRAME_END)
        due += len(frame) / STREAM_BYTES_PER_S


def perform(report, frames):
    tty.setraw(0)
    os.write(1, f"\x1b[?2004h{report}READY".encode())
    if frames:
        stream(frames)
    while True:
        answer_a_key()


if __name__ == "__main__":
    perform(*sys.argv[1:])
