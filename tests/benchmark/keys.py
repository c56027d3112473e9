"""How soon a key's echo comes back, and how soon the lock shuts."""

import random
from statistics import median, quantiles
from typing import NamedTuple

from benchmark.peers import command, echoing, finish, ready, under
from benchmark.probes import cpu_seconds, drain, judged, listed, seconds_until
from benchmark.stand_in import MARK
from benchmark.workloads import as_paste, recorded
from harness.puppet import BLOCKED, DONE, WORKING, Puppet
from harness.terminals import TOGGLE
from harness.world import World

PEERS = ("script", "tmux", "inputlock")
KEYS = {"a letter": b"z", "an arrow": b"\x1b[B", "Enter": b"\r"}
PRESSES = 80
PRESSES_IN_A_STREAM = 600
ANSWERS = 25  # to a dialog, which is slower work
GAP_S = 0.01
PAST_THE_GUARD_S = 0.5  # No key answers a dialog in its first 400 ms.
PAST_AN_ANSWER_S = 0.3  # Keys wait for 250 ms after what may be an answer.
SIGNALS = 300
FOCUS_IN = b"\x1b[I"  # It passes in every state, so it shows that the key before it was judged.


class Situation(NamedTuple):
    """How the wrapper is brought into a state, and what `ctl status` then says."""

    status: str
    report: str
    options: tuple = ()
    keys: str = ""


SITUATIONS = {
    "idle": Situation("IDLE idle", DONE),
    "override": Situation("OVERRIDE working", WORKING, keys=TOGGLE),
    "guard": Situation("WATCH working", WORKING, options=("--lock-mode", "interrupts")),
    "dialog": Situation("WATCH blocked", WORKING + BLOCKED),
}


def in_turns(terminals, key, rng):
    """The seconds to each peer's echo of one press. The order changes, since going first costs."""
    delays = {}
    for peer in rng.sample(list(terminals), len(terminals)):
        drain(terminals[peer], GAP_S)
        delays[peer] = seconds_until(terminals[peer], MARK, key)
    return delays


def presses(terminals, key):
    rng = random.Random(1)
    return [in_turns(terminals, key, rng) for _ in range(PRESSES)]


def answers(terminals):
    """A repeated Enter would count as held, so each follows an arrow, as when one picks."""
    rng = random.Random(1)
    rounds = []
    for _ in range(ANSWERS):
        drain(terminals["inputlock"], PAST_AN_ANSWER_S)
        in_turns(terminals, KEYS["an arrow"], rng)
        rounds.append(in_turns(terminals, KEYS["Enter"], rng))
    return rounds


def started(world, situation):
    agent = echoing(situation.report)
    terminals = {peer: ready(world, under(world, peer, agent, situation.options)) for peer in PEERS}
    ours = terminals["inputlock"]
    drain(ours, PAST_THE_GUARD_S)
    ours.send(situation.keys)
    for peer in ("script", "tmux"):
        world.callback(finish, terminals[peer])
    return terminals


def echo():
    for state, situation in SITUATIONS.items():
        with World() as world:
            terminals = started(world, situation)
            for name, key in KEYS.items():
                is_an_answer = state == "dialog" and name == "Enter"
                rounds = answers(terminals) if is_an_answer else presses(terminals, key)
                us = {peer: median(each[peer] for each in rounds) * 1e6 for peer in PEERS}
                ratio = us["inputlock"] / us["tmux"]
                figures = f"{name} in {state}, median us: {listed(us)}; {ratio:.2f}x tmux"
                yield judged(figures, "1x, and never over 2x", ratio <= 1)
            assert world.ctl("status").stdout.strip() == situation.status


def echo_while_streaming():
    with World() as world:
        (world.project / "frames").write_bytes(recorded().replace(MARK, b"-"))
        agent = echoing(frames="frames")
        terminals = {
            peer: ready(world, under(world, peer, agent)) for peer in ("script", "inputlock")
        }
        delays = {peer: [] for peer in terminals}
        keys = list(KEYS.values())
        for count in range(PRESSES_IN_A_STREAM):
            for peer, terminal in terminals.items():
                drain(terminal, GAP_S / 2)
                delays[peer].append(seconds_until(terminal, MARK, keys[count % len(keys)]))
        finish(terminals["script"])
    p99 = {peer: quantiles(values, n=100)[-1] * 1e3 for peer, values in delays.items()}
    figures = f"all three keys under 50 kB/s of output, p99 ms: {listed(p99, 2)}"
    yield judged(figures, "5", p99["inputlock"] < 5)


def cpu_ms_a_key_in_the_line(length):
    with World() as world:
        terminal = ready(world, [*command(world), *echoing(WORKING)])
        terminal.send(as_paste("a" * length))
        drain(terminal, 1)
        before = cpu_seconds(terminal.process.pid)
        for count in range(PRESSES):
            terminal.send("xy"[count % 2])
            drain(terminal, 0.06)  # Each key gets a frame of its own.
        return (cpu_seconds(terminal.process.pid) - before) * 1e3 / PRESSES


def line():
    short = cpu_ms_a_key_in_the_line(10)
    long = cpu_ms_a_key_in_the_line(1_000_000)
    figures = f"CPU ms for a key in the line: {short:.2f} at 10 characters, {long:.2f} at 1 MB"
    yield judged(figures, "the same", long < 1.3 * short)


def locking():
    with World() as world:
        puppet = Puppet(world)
        terminal = world.pty(*command(world), *puppet.argv)
        for count in range(1, SIGNALS + 1):
            puppet.say(DONE + "idle")
            seconds_until(terminal, b"idle")
            puppet.say(WORKING)
            seconds_until(terminal, WORKING.encode())
            terminal.send(b"x" + FOCUS_IN)
            while puppet.heard().count(FOCUS_IN) < count:
                drain(terminal, 0.001)
        leaks = puppet.heard().count(b"x")
    figures = f"keys that passed right after the working signal: {leaks} of {SIGNALS}"
    yield judged(figures, "none", leaks == 0)


ROWS = [echo, echo_while_streaming, line, locking]
