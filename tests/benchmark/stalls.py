"""The longest stall of the loop, under the largest inputs that the stated limits allow."""

import subprocess
import sys

from benchmark import pi
from benchmark.peers import END, command, echoing, gated, ready
from benchmark.probes import drain, judged, seconds_until
from benchmark.stand_in import MARK
from benchmark.workloads import OUTPUTS, as_paste, odd_markdown, repeated
from harness.model import Call
from harness.puppet import WORKING
from harness.terminals import TOGGLE
from harness.world import World, write

STALL_MS = 50
PASTES = {
    "lines": "a pasted line of text, and its end: 0123456789...\r",
    "one word": "x",
    "wide and combining characters": "你好e\u0301🔒 ",
}
# Letters, Backspace, Left, Up, Home, a letter, End, Alt+B and Delete.
EDITS = ["a", "b", "\x7f", "\x1b[D", "\x1b[A", "\x1b[H", "c", "\x1b[F", "\x1bb", "\x1b[3~"]
CATASTROPHIC = r"^(\w+\s?)+ready"
SENTENCE = "Starting the development server in watch mode with all of its plugins, please wait"
SCRIPT_BYTES = 64_000
FILES_A_CALL = 200  # The wrapper notes this many of one call's files, and 10,000 in all.


class Stall:
    """Owns a heartbeat, which runs for the length of a `with` block."""

    def __init__(self, world, terminal):
        self._terminal = terminal
        self._pid = terminal.process.pid
        self._socket = world.sockets / f"wrapper-{self._pid}/socket"
        self._figures = ""

    def __enter__(self):
        argv = [sys.executable, "-m", "benchmark.heartbeat", self._socket, str(self._pid)]
        pipe = subprocess.PIPE
        self._heartbeat = subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True)
        assert self._heartbeat.stdout.readline() == "beating\n"
        return self

    def __exit__(self, *_):
        drain(self._terminal, 0.2)  # Some of the work may have been put off.
        self._figures, _ = self._heartbeat.communicate()

    def verdict(self, case):
        wait_ms, cpu_ms = (float(seconds) * 1e3 for seconds in self._figures.split())
        figures = f"{case}: {wait_ms:.0f} ms, and at most {cpu_ms:.0f} ms of our CPU"
        return judged(figures, STALL_MS, wait_ms <= STALL_MS)


def stall_flood():
    for name, make in OUTPUTS.items():
        with World() as world:
            (world.project / "data").write_bytes(repeated(make(), 50_000_000))
            # This agent's state is read from the screen, so the screen model has to keep up.
            terminal = ready(world, [*command(world), "--agent", "opencode", *gated("cat data")])
            with Stall(world, terminal) as stall:
                seconds_until(terminal, END, b"g")
        yield stall.verdict(f"50 MB of {name} output")


def stall_paste():
    for name, sample in PASTES.items():
        text = sample * (1_000_000 // len(sample.encode()))
        with World() as world:
            terminal = ready(world, [*command(world), *echoing(WORKING)])
            with Stall(world, terminal) as stall:
                seconds_until(terminal, END, as_paste(text) + END)
                for key in EDITS:
                    terminal.send(key)
                    drain(terminal, 0.05)
                seconds_until(terminal, MARK, TOGGLE.encode())
        yield stall.verdict(f"1 MB of {name} pasted into the line, edited and carried over")


def stall_markdown():
    with World() as world:
        terminal = pi.in_the_chat(world)
        with Stall(world, terminal) as in_pieces:
            for piece in odd_markdown():
                pi.exchange(world, terminal, piece)
                terminal.send("\x1b[5~")
        yield in_pieces.verdict("1 MB of odd Markdown, with each of its ten kinds on screen")
        with Stall(world, terminal) as at_once:
            pi.exchange(world, terminal, "".join(odd_markdown()))
        yield at_once.verdict("the same as one answer, in one delta")


def stall_resize():
    with World() as world:
        terminal = pi.in_the_chat(world)
        pi.fill_the_chat(world, terminal, 100_000)
        with Stall(world, terminal) as stall:
            for jump in ("\x1b[1;5H", "\x1b[1;5F"):  # Ctrl+Home and Ctrl+End
                terminal.send(jump)
                for size in [(50, 200), (20, 40), (30, 100)]:
                    drain(terminal, 0.2)
                    terminal.resize(*size)
    yield stall.verdict("resizes at both ends of a chat of 100,000 lines")


def long_script(prefix):
    """A shell command as long as any that is searched, which writes a file in each line."""
    lines = "".join(f"echo x >{prefix}-{number:05}\n" for number in range(SCRIPT_BYTES))
    return lines[: lines.rindex("\n", 0, SCRIPT_BYTES) + 1]


def stall_overlap():
    def touching(call):
        names = (f"file-{call}-{number}" for number in range(FILES_A_CALL))
        return Call("bash", {"command": f"touch {' '.join(names)}"})

    main_calls = [*map(touching, range(49)), Call("bash", {"command": long_script("main")})]
    side_call = Call("bash", {"command": f"touch main-00000\n{long_script('side')}"})
    with World() as world:
        terminal = pi.started(world)
        with Stall(world, terminal) as noting:
            pi.exchange(world, terminal, calls=main_calls)
        yield noting.verdict("the main agent writes 10,000 files, with a 64 KB command last")
        seconds_until(terminal, pi.CHAT_TITLE, pi.ALT_W + pi.CTRL_T)
        pi.exchange(world, terminal)
        question, _ = pi.scripted(world, calls=[side_call])
        with Stall(world, terminal) as checking:
            seconds_until(terminal, b"main agent wrote", question)
        yield checking.verdict("a 64 KB command of the chat's is checked against those")


def stall_pattern():
    with World() as world:
        write(world.config, {"agents": {"mine": {"workingScreen": CATASTROPHIC}}})
        agent = gated(f"printf '\\r\\n{SENTENCE}'")
        terminal = ready(world, [*command(world), "--agent", "mine", *agent])
        with Stall(world, terminal) as stall:
            seconds_until(terminal, b"is off", b"g")
    yield stall.verdict("a catastrophic pattern in an agent's row")


def stall_fork():
    with World() as world:
        terminal = pi.started(world, "--session", pi.long_session(world, 5000))
        with Stall(world, terminal) as stall:
            pi.seconds_to_fork(world, terminal)
    yield stall.verdict("a fork of 5000 messages")


ROWS = [
    stall_flood,
    stall_paste,
    stall_markdown,
    stall_resize,
    stall_overlap,
    stall_pattern,
    stall_fork,
]
