"""What the wrapper costs by being there: time at the start, wake-ups and memory."""

import sys
from statistics import median

from benchmark import pi
from benchmark.peers import END, gated, launchers, ready
from benchmark.probes import drain, gauge, judged, seconds_until
from benchmark.workloads import recorded, repeated
from harness import LONE_FILE, MODULE, installed
from harness.world import World

STARTS = 21
START_SHARE = 0.12
MEMORY_MB = 22
GIGABYTE = 1_000_000_000
TIME_A_COMPILE = """
import sys, time
source = open(sys.argv[1], "rb").read()
start = time.perf_counter()
compile(source, "inputlock.py", "exec")
print(time.perf_counter() - start)
"""


def seconds_to_start(world, wrapper):
    terminal = world.pty(*wrapper, installed("pi", "pi"))
    seconds = seconds_until(terminal, pi.FOOTER)
    terminal.process.terminate()
    terminal.wait()
    return seconds


def seconds_to_compile(world):
    """In a fresh interpreter, as at a start."""
    return float(world.run(sys.executable, "-c", TIME_A_COMPILE, MODULE).stdout)


def start():
    with World() as world:
        ways = {"alone": [], **launchers(world)}
        times = {way: [] for way in ways}
        compiles = []
        for _ in range(STARTS):
            for way, wrapper in ways.items():
                times[way].append(seconds_to_start(world, wrapper))
            compiles.append(seconds_to_compile(world))
    alone_ms = median(times["alone"]) * 1e3
    compile_ms = median(compiles) * 1e3
    share_ms = START_SHARE * alone_ms
    goals = {
        "installed": (f"{START_SHARE:.0%}", share_ms),
        "lone file": (f"that and a compile of {compile_ms:.0f} ms", share_ms + compile_ms),
    }
    for way, (goal, allowed_ms) in goals.items():
        added_ms = median(times[way]) * 1e3 - alone_ms
        figures = f"{way}: adds {added_ms:.0f} ms to Pi's {alone_ms:.0f}, {added_ms / alone_ms:.0%}"
        yield judged(figures, goal, added_ms <= allowed_ms)


def idle():
    with World() as world:
        terminal = pi.started(world)
        drain(terminal, 6)  # The banner's greeting goes in this time.
        before = gauge(terminal.process.pid, "voluntary_ctxt_switches")
        drain(terminal, 4)
        wakings = gauge(terminal.process.pid, "voluntary_ctxt_switches") - before
    yield judged(f"wake-ups in 4 s around an idle Pi: {wakings}", "none", wakings == 0)


def memory():
    with World() as world:
        data = repeated(recorded(), 10_000_000)
        (world.project / "data").write_bytes(data)
        flood = gated(f"for n in $(seq {GIGABYTE // len(data) + 1}); do cat data; done")
        for way, wrapper in launchers(world).items():
            terminal = ready(world, [*wrapper, *flood])
            seconds_until(terminal, END, b"g")
            now_mb = gauge(terminal.process.pid, "VmRSS") / 1024
            peak_mb = gauge(terminal.process.pid, "VmHWM") / 1024
            figures = f"{way}, after 1 GB of output: {now_mb:.1f} MB, and {peak_mb:.1f} at the peak"
            if way == "installed":
                yield judged(figures, f"under {MEMORY_MB}", peak_mb < MEMORY_MB)
            else:
                yield figures


def demo():
    with World() as world:
        seconds = seconds_until(world.pty(*LONE_FILE, "--demo"), b"practice agent")
    yield f"lone file, until the practice agent's first words: {seconds:.2f} s"


ROWS = [start, demo, idle, memory]
