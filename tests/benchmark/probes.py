"""Stopwatches and gauges."""

import os
import re
import select
import time
from pathlib import Path


def seconds_until(terminal, marker, send=b"", timeout=30):
    """Reads as fast as a terminal could, and keeps nothing."""
    start, tail = time.perf_counter(), b""
    if send:
        os.write(terminal.master, send)
    while True:
        assert select.select([terminal.master], [], [], timeout)[0], f"no {marker} after {tail}"
        data = os.read(terminal.master, 1 << 20)
        if marker in data or marker in tail + data[:64]:
            return time.perf_counter() - start
        if b"\x1b[6n" in data:
            os.write(terminal.master, b"\x1b[1;1R")
        tail = (tail + data[-64:])[-64:]


def drain(terminal, seconds, step=0.01):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        terminal.read(step)
        terminal.output.clear()


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def gauge(pid, name):
    return int(re.search(rf"(?m)^{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def judged(figures, holds):
    return f"{figures}: {'met' if holds else 'MISSED'}"
