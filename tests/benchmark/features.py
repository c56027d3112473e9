"""Each feature through the interface that people use, at one size and at ten times that."""

import json
import sys
from statistics import median

from benchmark.probes import cpu_seconds, drain, judged, seconds_until, timed
from benchmark.relays import launchers
from harness import INPUTLOCK, installed, until
from harness.model import Call
from harness.world import World, write

ALT_W = b"\x1bw"
FLOODER = """pi.registerCommand("flood", { async handler(megabytes, ctx) {
  const block = ("x".repeat(98) + "\\r\\n").repeat(10000);
  for (let n = 0; n < Number(megabytes); n++)
    await new Promise((written) => process.stdout.write(block, written));
  process.stdout.write("FLOODED");
} })"""


def pi(world, *arguments):
    terminal = world.pty(*INPUTLOCK, installed("pi", "pi"), *arguments)
    seconds_until(terminal, b"%/")
    drain(terminal, 1.5)
    return terminal


def answered(world, terminal, steps):
    """Gives the seconds from the question to the end of this answer."""
    world.model.on("question", [*steps, "\nTHE-END"])
    seconds_until(terminal, b"btw", ALT_W)
    drain(terminal, 2)
    return seconds_until(terminal, b"THE-END", b"question\r")


def overlay():
    for megabytes in (0, 10, 100):
        with World() as world:
            world.extension("flooder", FLOODER)
            terminal, opening, closing = pi(world), [], []
            seconds_until(terminal, b"FLOODED", b"/flood %d\r" % megabytes)
            for _ in range(5):
                opening.append(seconds_until(terminal, b"btw", ALT_W) * 1e3)
                drain(terminal, 1.5)
                closing.append(seconds_until(terminal, b"\x1b[<u", ALT_W) * 1e3)
                drain(terminal, 0.6)
        figures = (
            f"first open {opening[0]:.0f}, open {median(opening):.0f}, close {median(closing):.0f}"
        )
        yield judged(f"side chat after {megabytes} MB of output, ms: {figures}", max(opening) <= 50)


def scrolling():
    costs = {}
    for lines in (100, 10_000):
        with World() as world:
            terminal = pi(world)
            answered(
                world, terminal, ["".join(f"- line **{n}** of the answer\n" for n in range(lines))]
            )
            drain(terminal, 0.5)
            before = cpu_seconds(terminal.process.pid)
            for key in [b"\x1b[5~", b"\x1b[6~"] * 50:
                seconds_until(terminal, b"\x1b[?2026l", key)
                drain(terminal, 0.03)
            costs[lines] = (cpu_seconds(terminal.process.pid) - before) * 10
    figures = ", ".join(f"{cost:.2f} at {lines} lines" for lines, cost in costs.items())
    yield judged(f"side chat, CPU ms a scrolled frame: {figures}", costs[10_000] < 1.3 * costs[100])


def answer():
    for kilobytes in (100, 1000):
        with World() as world:
            terminal = pi(world)
            before = cpu_seconds(terminal.process.pid)
            seconds = answered(
                world,
                terminal,
                (["some more **words** "] * 9 + ["and a line ends.\n\n  "]) * 5 * kilobytes,
            )
            cpu = cpu_seconds(terminal.process.pid) - before
        yield f"{kilobytes} KB in 20-byte deltas: {seconds:.2f} s, with {cpu:.2f} s of our CPU"


def fork():
    for count in (500, 5000):
        with World() as world:
            world.set_up_pi(model={"contextWindow": 10_000_000})
            stamp = {"timestamp": "2026-01-01T00:00:00.000Z"}
            entries = [
                {"type": "session", "version": 3, "id": "s", "cwd": str(world.project), **stamp}
            ]
            usage = dict.fromkeys(["input", "output", "cacheRead", "cacheWrite", "totalTokens"], 0)
            for n in range(count):
                message = {
                    "role": ("user", "assistant")[n % 2],
                    "timestamp": 0,
                    "stopReason": "stop",
                }
                message.update(
                    content=[{"type": "text", "text": "word " * 100}], provider="p", model="m"
                )
                message.update(api="openai-completions", usage={**usage, "cost": {"total": 0}})
                links = {"id": f"e{n}", "parentId": f"e{n - 1}" if n else None}
                entries.append({"type": "message", **links, **stamp, "message": message})
            session = write(
                world.root / "long.jsonl", "".join(json.dumps(e) + "\n" for e in entries)
            )
            terminal = pi(world, "--session", session)
            world.model.on("question", "THE-END")
            seconds = seconds_until(terminal, b"THE-END", ALT_W + b"question\r")
            assert len(world.model.requests[0]["messages"]) > count
        yield f"a fork of {count} messages, from Alt+W to the answer: {seconds:.2f} s"


def paste():
    for size in (500_000, 5_000_000):
        with World() as world:
            data = (
                b"\x1b[200~"
                + b"a pasted line of text, and its end: 0123456789...\r" * (size // 50)
                + b"\x1b[201~"
            )
            script = [
                "sh",
                "-c",
                f"stty raw -echo; printf READY; head -c {len(data)} >/dev/null; printf THE-END",
            ]
            seconds = {}
            for name, prefix in {"bare": [], "inputlock": INPUTLOCK}.items():
                terminal = world.pty(*prefix, *script)
                seconds_until(terminal, b"READY")
                seconds[name] = timed(
                    lambda t=terminal, d=data: (
                        t.send(d),
                        t.output.count(b"THE-END") or seconds_until(t, b"THE-END"),
                    )
                )
        yield f"a paste of {size / 1e6:g} MB, ms: " + ", ".join(
            f"{k} {v * 1e3:.0f}" for k, v in seconds.items()
        )


def logs():
    for megabytes in (100, 1000):
        with World() as world:
            line = "a line of a log " * 6
            stream = f"yes '{line}' | head -c {megabytes}000000; echo; echo OVER; sleep 999"
            start = {
                "action": "start",
                "command": stream,
                "readyMatch": "OVER",
                "readyTimeoutMs": 600000,
            }
            calls = [Call("herdr_process", a) for a in (start, {"action": "logs", "lines": 2000})]
            world.model.on("serve", *calls)
            world.pi().submit("serve")
            until(lambda: len(world.model.times) == 3, timeout=600)
            assert world.model.tool_results()[1].endswith("OVER")
            begun, streamed, read = world.model.times
        stream_s, logs_ms = streamed - begun, (read - streamed) * 1e3
        yield f"logs after a stream of {megabytes} MB ({stream_s:.0f} s): {logs_ms:.0f} ms"


def control():
    for count in (2, 20):
        with World() as world:
            terminals = [
                world.pty(*INPUTLOCK, "sh", "-c", "printf READY; cat") for _ in range(count)
            ]
            for terminal in terminals:
                seconds_until(terminal, b"READY")
            target = str(terminals[0].process.pid)
            commands = {"python alone": [sys.executable, "-c", ""]}
            for way, prefix in launchers(world).items():
                commands[f"status, {way}"] = [*prefix, "ctl", "--target", target, "status"]
                commands[f"list, {way}"] = [*prefix, "ctl", "list"]
            ms = {
                k: median(
                    timed(lambda c=c: world.run(*c, timeout=None, check=True)) for _ in range(9)
                )
                * 1e3
                for k, c in commands.items()
            }
        yield f"ctl with {count} wrappers, ms: " + ", ".join(f"{k} {v:.0f}" for k, v in ms.items())


ROWS = [overlay, scrolling, answer, fork, paste, logs, control]
