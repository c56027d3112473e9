"""The side chat: the design's goals for it, and each of its features at two sizes."""

import json
import time
from statistics import median

from benchmark import pi
from benchmark.peers import command, echoing, ready
from benchmark.probes import cpu_seconds, drain, drain_until, judged, listed, seconds_until, timed
from harness import TOOLS
from harness.agents import RECIPES
from harness.model import Call
from harness.world import World, write

OPEN_MS = 50
QUESTION_MS = 50
THE_SAME = 1.3  # Two costs count as the same up to this ratio.
PAST_A_REPEAT_S = 1.2  # Sooner, a second Alt+W waits to see whether the key is held.
PAGE_KEYS = [b"\x1b[5~", b"\x1b[6~"]
CHAT_CLOSED = b"\x1b[<1u"  # The chat's key encoding is taken back.
FLOODER = """pi.registerCommand("flood", { async handler(megabytes, ctx) {
  const block = ("x".repeat(98) + "\\r\\n").repeat(10000);
  for (let n = 0; n < Number(megabytes); n++)
    await new Promise((written) => process.stdout.write(block, written));
  process.stdout.write("FLOODED");
} })"""


def chat_open():
    for megabytes in (0, 100):
        with World() as world:
            world.extension("flooder", FLOODER)
            terminal = pi.started(world)
            seconds_until(terminal, b"FLOODED", b"/flood %d\r" % megabytes)
            ms = {}
            for turn in ("first", "second"):
                ms[f"{turn} open"] = seconds_until(terminal, pi.CHAT_TITLE, pi.ALT_W) * 1e3
                drain(terminal, PAST_A_REPEAT_S)
                ms[f"{turn} close"] = seconds_until(terminal, CHAT_CLOSED, pi.ALT_W) * 1e3
                drain(terminal, PAST_A_REPEAT_S)
        slowest = max(ms["first open"], ms["second open"])
        figures = f"right after {megabytes} MB of output, ms: {listed(ms)}"
        yield judged(figures, f"open in {OPEN_MS}", slowest <= OPEN_MS)


def ms_to_the_wire(world, terminal):
    """From a question's Enter until the model has the whole request."""
    question, last_word = pi.scripted(world)
    terminal.send(question.removesuffix(b"\r"))
    drain(terminal, 0.1)
    entered_at = time.monotonic()
    seconds_until(terminal, last_word, b"\r")
    drain(terminal, 0.1)
    return (world.model.times[-1] - entered_at) * 1e3


def chat_question():
    with World() as world:
        terminal = pi.in_the_chat(world)
        ms = median(ms_to_the_wire(world, terminal) for _ in range(7))
    yield judged(f"a later question is on the wire in {ms:.0f} ms", QUESTION_MS, ms <= QUESTION_MS)


def catch_up():
    with World() as world:
        source = write(world.project / "source.txt", "a line of a source file\n" * 400)
        terminal = pi.in_the_chat(world)
        for count in (10, 100):
            seconds_until(terminal, CHAT_CLOSED, b"/hide\r")
            drain(terminal, 0.5)
            reads = [Call("read", {"path": str(source)})] * count
            pi.exchange(world, terminal, f"after {count} reads", calls=reads)
            seconds_until(terminal, pi.CHAT_TITLE, pi.ALT_W)
            ms = ms_to_the_wire(world, terminal)
            assert f"after {count} reads" in json.dumps(world.model.requests[-1])
            figures = f"reopened after {count} main reads of 10 KB, on the wire in {ms:.0f} ms"
            yield judged(figures, QUESTION_MS, ms <= QUESTION_MS)


def cpu_ms_a_frame(terminal):
    keys = PAGE_KEYS * 30
    before = cpu_seconds(terminal.process.pid)
    for key in keys:
        seconds_until(terminal, pi.FRAME_END, key)
        drain(terminal, 0.02)
    return (cpu_seconds(terminal.process.pid) - before) * 1e3 / len(keys)


def cpu_ms_a_resize(terminal):
    """No width comes twice, so nothing that was wrapped before can be used again."""
    widths = range(80, 96)
    before = cpu_seconds(terminal.process.pid)
    for columns in widths:
        terminal.resize(30, columns)
        seconds_until(terminal, pi.CHAT_TITLE)
        drain(terminal, 0.1)
    return (cpu_seconds(terminal.process.pid) - before) * 1e3 / len(widths)


def chat_length():
    costs = {"a scrolled frame": {}, "a resize": {}}
    for lines in (100, 100_000):
        with World() as world:
            terminal = pi.in_the_chat(world)
            pi.fill_the_chat(world, terminal, lines)
            costs["a scrolled frame"][lines] = cpu_ms_a_frame(terminal)
            costs["a resize"][lines] = cpu_ms_a_resize(terminal)
    for name, ms in costs.items():
        figures = f"CPU ms for {name}: {ms[100]:.2f} at 100 lines, {ms[100_000]:.2f} at 100,000"
        yield judged(figures, "the same", ms[100_000] <= THE_SAME * ms[100])


def answer():
    paragraph = ["some more **words** "] * 9 + ["and a line ends.\n\n  "]
    with World() as world:
        terminal = pi.in_the_chat(world)
        for kilobytes in (100, 1000):
            before = cpu_seconds(terminal.process.pid)
            seconds = pi.exchange(world, terminal, *paragraph * 5 * kilobytes)
            cpu = cpu_seconds(terminal.process.pid) - before
            yield f"{kilobytes} KB in 20-byte deltas: {seconds:.2f} s, with {cpu:.2f} s of our CPU"


def fork():
    for count in (500, 5000):
        with World() as world:
            terminal = pi.started(world, "--session", pi.long_session(world, count))
            seconds = pi.seconds_to_fork(world, terminal)
            assert len(world.model.requests[0]["messages"]) > count
        yield f"{count} messages, from Alt+W to the answer: {seconds:.2f} s"


def claude_after_an_answer(world, kilobytes):
    """Claude has answered with this much, and has written that down."""

    def is_saved():
        transcripts = world.home.glob(".claude/projects/**/*.jsonl")
        return any("turn_duration" in path.read_text() for path in transcripts)

    world.model.on("the task", ("word " * 199 + "\n\n") * kilobytes)
    terminal = world.pty(*command(world), *RECIPES["claude"].command(world), "the task")
    drain_until(terminal, is_saved)
    drain(terminal, 0.5)
    return terminal


def claude_chat():
    if not (TOOLS / "agents").exists():
        yield "not measured: `tests/run --agents --benchmark` installs Claude Code"
        return
    for kilobytes in (20, 200):
        with World() as world:
            terminal = claude_after_an_answer(world, kilobytes)
            seconds = pi.seconds_to_fork(world, terminal)
            assert len(json.dumps(world.model.requests[-1]["messages"])) > kilobytes * 1000
            drain(terminal, 0.3)
            ms = median(ms_to_the_wire(world, terminal) for _ in range(3))
        yield f"a conversation of {kilobytes} KB, from Alt+W to the answer: {seconds:.2f} s"
        figures = f"a later question in it is on the wire in {ms:.0f} ms"
        yield judged(figures, QUESTION_MS, ms <= QUESTION_MS)


def diff_question():
    for count in (100, 1000):
        with World() as world:
            paths = [write(world.project / f"file{n}.txt", "old\n" * 20) for n in range(count)]
            world.git("init")
            world.git("add", ".")
            world.git("commit", "-m", "first")
            for path in paths:
                write(path, "new\n" * 20)
            terminal = pi.in_the_chat(world)
            terminal.send(b"/diff ")
            ms = {"/diff": ms_to_the_wire(world, terminal)}
            ms["git diff"] = timed(world.git, "diff", "--stat", "--patch") * 1e3
        yield f"{count} changed files, until the question is on the wire, ms: {listed(ms)}"


def stored_chat():
    for count in (5, 50):
        with World() as world:
            session = "--session", pi.long_session(world, 2)
            terminal = pi.started(world, *session)
            seconds_until(terminal, pi.CHAT_TITLE, pi.ALT_W)
            for _ in range(count):
                pi.exchange(world, terminal, "a **line** of the answer\n" * 80)
            ms = seconds_until(pi.started(world, *session), b"from earlier", pi.ALT_W) * 1e3
        yield judged(f"{count} answers of 2 KB show in {ms:.0f} ms", OPEN_MS, ms <= OPEN_MS)


def command_chat():
    """The program answers at once, so all the time beyond its own start is ours."""
    for kilobytes in (10, 100):
        with World() as world:
            text = write(world.root / "answer", "a **line** of answer\n" * 50 * kilobytes + "OVER")
            write(world.config, {"sideChatCommand": f"cat {text}"})
            terminal = ready(world, [*command(world), "--watch", *echoing()])
            seconds_until(terminal, pi.CHAT_TITLE, pi.ALT_W)
            ms = seconds_until(terminal, b"OVER", b"why?\r") * 1e3
        yield f"an answer of {kilobytes} KB from `cat`, from Enter to its end: {ms:.0f} ms"


ROWS = [
    command_chat,
    diff_question,
    stored_chat,
    chat_open,
    chat_question,
    chat_length,
    catch_up,
    answer,
    fork,
    claude_chat,
]
