"""Stopwatches and gauges, and the way that their figures are printed."""

import os
import re
import select
import time
from pathlib import Path

from harness import PATIENCE_S

OVERLAP_BYTES = 64  # enough to find a marker that two reads cut in half


def seconds_until(terminal, marker, send=b""):
    """Sends, and then reads as fast as a terminal could. It keeps nothing."""
    master = terminal.master
    unsent = memoryview(send)
    tail = b""
    start = time.perf_counter()
    if unsent:
        unsent = unsent[os.write(master, unsent) :]
    while True:
        assert time.perf_counter() < start + 3 * PATIENCE_S, f"no {marker} after {tail}"
        readable, writable, _ = select.select([master], [master] if unsent else [], [], 1)
        if writable:
            unsent = unsent[os.write(master, unsent) :]
        if not readable:
            continue
        data = os.read(master, 1 << 20)
        if marker in data or marker in tail + data[:OVERLAP_BYTES]:
            return time.perf_counter() - start
        if b"\x1b[6n" in data:
            os.write(master, b"\x1b[1;1R")
        tail = (tail + data[-OVERLAP_BYTES:])[-OVERLAP_BYTES:]


def drain(terminal, seconds):
    """Lets time pass, with a terminal that reads."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        if select.select([terminal.master], [], [], left)[0]:
            if b"\x1b[6n" in os.read(terminal.master, 1 << 20):
                os.write(terminal.master, b"\x1b[1;1R")


def drain_until(terminal, condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        drain(terminal, 0.01)


def timed(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def gauge(pid, name):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"(?m)^{name}:\s*(\d+)", status)[1])


def cpu_seconds(pid):
    nanoseconds = Path(f"/proc/{pid}/schedstat").read_text().split()[0]
    return int(nanoseconds) / 1e9


def listed(figures, digits=0):
    return ", ".join(f"{name} {value:.{digits}f}" for name, value in figures.items())


def judged(figures, goal, holds):
    return f"{figures} (goal: {goal}): {'met' if holds else 'MISSED'}"
