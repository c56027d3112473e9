"""How fast output passes through, and how fast the screen model follows it."""

import re
from statistics import median

import pyte

import inputlock
from benchmark.peers import END, finish, gated, ready, under
from benchmark.probes import judged, listed, seconds_until, timed
from benchmark.workloads import OUTPUTS, repeated
from harness.world import World

PEERS = ("pty", "script", "tmux", "inputlock")
RUNS = 5
OUTPUT_BYTES = 20_000_000
MODEL_BYTES = 500_000
READ_BYTES = 4096
WHOLE_SCREEN = (False, (0, 29))  # the main screen, with no scrolling region


def seconds_to_relay(world, peer):
    terminal = ready(world, under(world, peer, gated("cat data")))
    seconds = seconds_until(terminal, END, b"g")
    finish(terminal)
    return seconds


def throughput():
    for name, make in OUTPUTS.items():
        data = repeated(make(), OUTPUT_BYTES)
        times = {peer: [] for peer in PEERS}
        with World() as world:
            (world.project / "data").write_bytes(data)
            for _ in range(RUNS):
                for peer in PEERS:
                    times[peer].append(seconds_to_relay(world, peer))
        rates = {peer: len(data) / 1e6 / median(times[peer]) for peer in PEERS}
        over_script = rates["inputlock"] / rates["script"]
        over_tmux = rates["inputlock"] / rates["tmux"]
        yield judged(
            f"{name}, MB/s: {listed(rates)}; {over_script:.2f}x script, {over_tmux:.1f}x tmux",
            "0.9x and 2x",
            over_script >= 0.9 and over_tmux >= 2,
        )


def interpret(data):
    """The screen is asked for after each read, so the model skips nothing."""
    mirror = inputlock.Mirror(30, 100)
    splitter = inputlock.SequenceSplitter()
    for at in range(0, len(data), READ_BYTES):
        _, whole, _ = splitter.feed(data[at : at + READ_BYTES])
        mirror.feed(whole, WHOLE_SCREEN, 0.0)
        mirror.current()


def interpret_with_pyte(data):
    pyte.ByteStream(pyte.Screen(100, 30)).feed(data)


def model():
    for name, make in OUTPUTS.items():
        # pyte fails on private SGR sequences.
        data = re.sub(rb"\x1b\[[>?][\d;]*m", b"", repeated(make(), MODEL_BYTES))[:MODEL_BYTES]
        times = {"pyte": [], "inputlock": []}
        for _ in range(3):
            times["pyte"].append(timed(interpret_with_pyte, data))
            times["inputlock"].append(timed(interpret, data))
        rates = {peer: len(data) / 1e6 / median(seconds) for peer, seconds in times.items()}
        ratio = rates["inputlock"] / rates["pyte"]
        yield judged(f"{name}, MB/s: {listed(rates, 2)}; {ratio:.1f}x pyte", "10x", ratio >= 10)


ROWS = [throughput, model]
