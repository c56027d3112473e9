"""Asks a wrapper for its status again and again, to see from outside how long its loop stalls.

It is a process of its own, so the benchmark's work does not delay it. A reply takes a few turns of
the loop, so the longest wait is an upper bound on the longest turn.
"""

import json
import select
import socket
import sys
import time

from benchmark.probes import cpu_seconds

REQUEST = {"type": "ControlRequest", "action": "status", "id": 1}
EVERY_S = 0.003


def ask(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(json.dumps(REQUEST).encode() + b"\n")
        with connection.makefile("rb") as replies:
            assert "value" in json.loads(replies.readline())


def beat(path, pid):
    """Until stdin ends. Prints the longest wait, and the most CPU that the wrapper used in one."""
    longest_s = 0.0
    most_cpu_s = 0.0
    ask(path)
    print("beating", flush=True)
    while not select.select([sys.stdin], [], [], EVERY_S)[0]:
        cpu_before = cpu_seconds(pid)
        start = time.perf_counter()
        ask(path)
        longest_s = max(longest_s, time.perf_counter() - start)
        most_cpu_s = max(most_cpu_s, cpu_seconds(pid) - cpu_before)
    print(longest_s, most_cpu_s)


if __name__ == "__main__":
    beat(*sys.argv[1:])
