"""The design's speed table: inputlock beside its peers, on a 100x30 pty."""

import py_compile
import random
import re
import shlex
import shutil
import sys
from statistics import median

import pyte

import inputlock
from benchmark.probes import drain, gauge, judged, seconds_until, timed
from harness import INPUTLOCK, MODULE, installed
from harness.puppet import DONE, WORKING, Puppet
from harness.recordings import FOLDER, recording
from harness.world import World

RUNS = 5
MEGABYTES = 20
END = "¶".encode()  # one character, which a multiplexer cannot draw in pieces
STREAMER = """
import os, select, sys, time, tty
tty.setraw(0)
os.write(1, b"READY")
data, at, due = open(sys.argv[1], "rb").read().split(b"\\x1b[?2026l"), 0, time.monotonic()
while True:
    if select.select([0], [], [], max(0, due - time.monotonic()))[0]:
        os.write(1, os.read(0, 99))
    else:
        frame = data[at % len(data)] + b"\\x1b[?2026l"
        os.write(1, frame)
        at, due = at + 1, due + len(frame) / 50_000
"""


def plain(rng):
    words = "error warning compiling the src/main.rs of a finished in 0.42s target".split()
    return "".join(
        " ".join(rng.choices(words, k=rng.randint(3, 12))) + "\r\n" for _ in range(20000)
    ).encode()


def coloured(rng):
    def cell():
        place = f"\x1b[{rng.randint(1, 28)};{rng.randint(1, 80)}H"
        return f"{place}\x1b[38;5;{rng.randrange(256)}m{'x' * rng.randint(4, 19)}\x1b[0m"

    return "".join(cell() for _ in range(40000)).encode()


def recorded(_):
    """The six recordings, less the start-up of each, whose queries nobody here would answer."""
    names = sorted(path.name.partition(".")[0] for path in FOLDER.iterdir())
    data = b"".join(data for name in names for _, data in recording(name)[1:])
    return re.sub(rb"\x1b\]7501;[^\x07\x1b]*(\x07|\x1b\\)", b"", inputlock.URGENT.sub(b"", data))


WORKLOADS = {"plain": plain, "colour": coloured, "recorded": recorded}


def relays(world):
    world.env["SCREENDIR"] = str(world.runtime)
    private = ["-f", "/dev/null", "-S", world.root / "peer"]
    found = {
        "pty": lambda argv: argv,
        "script": lambda argv: ["script", "-qc", shlex.join(argv), "/dev/null"],
        "screen": lambda argv: ["screen", "-c", "/dev/null", "-U", *argv],
        "tmux": lambda argv: ["tmux", *private, "new", *argv],
        "inputlock": lambda argv: [*INPUTLOCK, *argv],
    }
    return {
        name: wrap
        for name, wrap in found.items()
        if name in ("pty", "inputlock") or shutil.which(name)
    }


def gated(world, wrap, script):
    """The script runs at the first key, and the command ends at the second."""
    key = "dd bs=1 count=1 >/dev/null 2>&1"
    whole = f"stty raw -echo; printf READY; {key}; {script}; printf '\\033[m\\033[H¶'; {key}"
    terminal = world.pty(*wrap(["sh", "-c", whole]))
    seconds_until(terminal, b"READY")
    drain(terminal, 0.3)
    return terminal


def throughput():
    for name, make in WORKLOADS.items():
        with World() as world:
            sample = make(random.Random(1))
            data = sample * (MEGABYTES * 1_000_000 // len(sample))
            (world.project / "data").write_bytes(data)
            peers = relays(world)
            times = {peer: [] for peer in peers}
            for _ in range(RUNS):
                for peer, wrap in peers.items():
                    terminal = gated(world, wrap, "cat data")
                    times[peer].append(seconds_until(terminal, END, b"g"))
                    terminal.send("q")
                    terminal.wait()
        rate = {peer: len(data) / 1e6 / median(seconds) for peer, seconds in times.items()}
        over_tmux, over_script = (rate["inputlock"] / rate[peer] for peer in ("tmux", "script"))
        holds = over_tmux >= 2 and (name != "plain" or over_script >= 0.8)
        figures = ", ".join(f"{peer} {value:.1f}" for peer, value in rate.items())
        yield judged(
            f"{name} output, MB/s: {figures}; {over_tmux:.2f}x tmux, {over_script:.2f}x script",
            holds,
        )


def echo():
    for pace, keys, gap in ("200 keys a second", 2000, 0.001), ("20 keys a second", 400, 0.01):
        with World() as world:
            script = f"stty raw -echo; printf READY; exec dd bs=1 count={keys + 1} 2>/dev/null"
            peers = relays(world).items()
            terminals = {peer: world.pty(*wrap(["sh", "-c", script])) for peer, wrap in peers}
            for terminal in terminals.values():
                seconds_until(terminal, b"READY")
                drain(terminal, 0.5)
            delays = {peer: [] for peer in terminals}
            for _ in range(keys):
                for peer, terminal in terminals.items():
                    delays[peer].append(seconds_until(terminal, b"z", b"z"))
                    drain(terminal, gap, step=0.001)
            for terminal in terminals.values():
                terminal.send("q")
                terminal.wait()
        us = {peer: median(values) * 1e6 for peer, values in delays.items()}
        figures = ", ".join(f"{peer} {value:.0f}" for peer, value in us.items())
        ratio = us["inputlock"] / us["tmux"]
        yield judged(f"key to echo at {pace}, median us: {figures}; {ratio:.2f}x tmux", ratio <= 1)


def echo_while_streaming():
    with World() as world:
        (world.project / "frames").write_bytes(recorded(None).replace(b"^", b"-"))
        p99 = {}
        for peer in ("script", "inputlock"):
            terminal = world.pty(*relays(world)[peer]([sys.executable, "-c", STREAMER, "frames"]))
            seconds_until(terminal, b"READY")
            values = [
                drain(terminal, 0.005, 0.001) or seconds_until(terminal, b"^", b"^")
                for _ in range(1000)
            ]
            p99[peer] = sorted(values)[989] * 1e3
            terminal.hang_up()
        figures = ", ".join(f"{peer} {value:.2f}" for peer, value in p99.items())
        yield judged(
            f"key to echo under 50 kB/s of output, p99 ms: {figures}", p99["inputlock"] < 5
        )


def locking():
    with World() as world:
        puppet = Puppet(world)
        terminal = world.pty(*INPUTLOCK, *puppet.argv)
        for count in range(1, 501):
            puppet.say(DONE + "idle")
            seconds_until(terminal, b"idle")
            puppet.say(WORKING)
            seconds_until(terminal, WORKING.encode())
            terminal.send("x\x1b[I")
            while not puppet.heard().endswith(b"\x1b[I" * count) and b"x" not in puppet.heard():
                terminal.read(0.001)
        leaks = puppet.heard().count(b"x")
    yield judged(f"keys that passed right after the working signal: {leaks} of 500", not leaks)


def model():
    for name, make in WORKLOADS.items():
        sample = make(random.Random(2))
        data = sample * max(1, 1_000_000 // len(sample))

        def ours(data=data):
            mirror = inputlock.Mirror(30, 100)
            cutter = inputlock.Cutter()
            for at in range(0, len(data), 4096):
                mirror.feed(cutter.feed(data[at : at + 4096])[1], (False, (0, 29)), 0.0)
                mirror.current()

        # pyte fails on private SGR sequences.
        theirs = re.sub(rb"\x1b\[[>?][\d;]*m", b"", data)
        pyte_s = median(
            timed(lambda d=theirs: pyte.ByteStream(pyte.Screen(100, 30)).feed(d)) for _ in range(3)
        )
        our_s = median(timed(ours) for _ in range(RUNS))
        rates = f"pyte {len(data) / 1e6 / pyte_s:.2f}, inputlock {len(data) / 1e6 / our_s:.1f}"
        yield judged(
            f"screen model, {name}, MB/s: {rates}; {pyte_s / our_s:.1f}x pyte", pyte_s / our_s >= 10
        )


def launchers(world):
    """The first does what pip's console script does, with the module compiled beforehand."""
    py_compile.compile(shutil.copy(MODULE, world.root), doraise=True)
    entry = f"import sys; sys.path[0] = '{world.root}'; import inputlock; inputlock.main()"
    return {"installed": [sys.executable, "-c", entry], "lone file": INPUTLOCK}


def start():
    with World() as world:
        ways = {"Pi alone": [], **launchers(world)}
        times = {way: [] for way in ways}
        for _ in range(15):
            for way, prefix in ways.items():
                terminal = world.pty(*prefix, installed("pi", "pi"))
                times[way].append(seconds_until(terminal, b"0.0%/"))
                terminal.process.terminate()
                terminal.wait()
    alone = median(times.pop("Pi alone"))
    for way, seconds in times.items():
        added = median(seconds) / alone - 1
        yield judged(f"start, {way}: Pi alone {alone * 1e3:.0f} ms, adds {added:.0%}", added <= 0.2)


def idle():
    with World() as world:
        terminal = world.pty(*INPUTLOCK, installed("pi", "pi"))
        seconds_until(terminal, b"0.0%/")
        drain(terminal, 3)
        before = gauge(terminal.process.pid, "voluntary_ctxt_switches")
        drain(terminal, 5)
        wakings = gauge(terminal.process.pid, "voluntary_ctxt_switches") - before
    yield judged(f"wake-ups in 5 s around an idle Pi: {wakings}", not wakings)


def memory():
    with World() as world:
        (world.project / "data").write_bytes((recorded(None) * 100)[:10_000_000])
        for way, prefix in launchers(world).items():
            terminal = gated(world, prefix.__add__, "for n in $(seq 100); do cat data; done")
            seconds_until(terminal, END, b"g")
            peak = gauge(terminal.process.pid, "VmHWM") / 1024
            yield judged(f"peak memory after 1 GB of output, {way}: {peak:.1f} MB", peak < 40)


ROWS = [throughput, echo, echo_while_streaming, locking, model, start, idle, memory]
