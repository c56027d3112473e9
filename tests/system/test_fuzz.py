"""Seeded rubbish for every parser. FUZZ_ROUNDS=5000 makes a long run."""

import json
import os
import random
import re
import resource
import signal
import sys

import pytest

import inputlock
from harness import PROJECT
from harness.rig import Rig

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))
ATOMS = [
    *(bytes([byte]) for byte in b"\x1b\x1b\x1b[[];;:?<>=\\\x07\r\n\t\b\x0e\x18 !$0123456789~/PMR_"),
    *(bytes([byte]) for byte in b"@ABCDEGHJKLSTXZbcdefghlmnqrstu\xff\xc3\xe4\x80"),
    *[b"\x1b["] * 12,
    *(
        b"\x1b[200~",
        b"\x1b[201~",
        b"\x1b[?1049",
        b"\x1b[?6",
        b"\x1b[?2026",
        b"\x1b[<0;",
        b"\x1b[27;",
    ),
    *(b"\x1b]7501;state=", b"working", b"blocked", b"\x1b]8;;", b"\x1b[8;", b"9" * 5000, b"55296"),
    *(
        "你".encode(),
        "\u0301".encode(),
        "🔒".encode(),
        "²".encode(),
        b"\x1b\t",
        b"/lock\r",
        b"\x1b[4h",
    ),
]
VIEW_KEYS = b"\x1bw \r \x1b[A \x1b[B \x1b[5~ \x1b[<0;2;2M \x1b[<32;5;3M \x7f \x0f \x1bz".split(b" ")
WORDS = (
    "type name event tool hello ControlRequest action send state text editor focused message"
    " content role assistant message_update assistantMessageEvent text_delta delta message_end"
    " toolCallId re id tool_execution_start tool_execution_end toolName args input command bash"
    " path bus active extension_ui_request method select options title response prompt agent_start"
    " goodbye abort call params session MergeRequest PaneArrival turnEnd lock btw herdr-config"
    " main tui mode commands lines"
).split()


def rubbish(rng):
    return b"".join(rng.choices(ATOMS, k=rng.randint(1, 60)))


def value(rng, depth=0):
    kind = rng.randint(0, 9 if depth < 3 else 6)
    if kind >= 8 or not depth:
        keys = ["type", "name", *rng.choices(WORDS, k=12)]
        return {key: value(rng, depth + 1) for key in keys}
    if kind == 7:
        return [value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([None, True, -1, 1e99, "", "\ud800\x1b\0"] if kind == 0 else WORDS)


def fuzz_terminal(rng, folder):
    rig = Rig(
        folder,
        rng.choice(["", "claude", "opencode"]),
        rows=rng.randint(1, 6),
        columns=rng.randint(1, 9),
    )
    for _ in range(60):
        rng.choice([rig.say, rig.say, rig.type])(rubbish(rng))
        rig.wait(rng.choice([0, 0.01, 3]))
        if rng.random() < 0.1:
            rig.wrapper.resize(inputlock.Size(rng.randint(0, 6), rng.randint(0, 9)))
        screen = rig.display.mirror.current()
        assert 0 <= screen.y < screen.rows and 0 <= screen.x <= screen.columns
        assert {len(row) for row in screen._chars + screen._pens} == {screen.columns}
        assert screen.redraw() and screen.cursor()
    rig.say("\x18\x1bc")
    rig.wait(5)
    assert rig.state == "IDLE"


def fuzz_sockets_and_views(rng, folder):
    rig = Rig(folder, "pi", rows=rng.randint(1, 12), columns=rng.randint(1, 30), with_bridge=True)
    hello = {"type": "hello", "role": "main", "mode": "tui", "cwd": str(folder)}
    pipes = [rig.connect(hello), *(rig.connect(value(rng)) for _ in range(5))]
    chat = rig.wrapper._views[0].chat
    for _ in range(60):
        line = rng.choice([rubbish(rng), json.dumps(value(rng)).encode()])
        rng.choice(pipes).note_received(line + b"\n")
        rig.type(rng.choice([rubbish(rng), *VIEW_KEYS]))
        if conversation := chat.conversation:
            conversation._feature.start(conversation.backend._handle_line(value(rng)))
            conversation.transcript.stream(rubbish(rng).decode(errors="replace"))
        if rng.random() < 0.02:
            command = {"type": "command", "name": "herdr-config", "text": rng.choice(["", "reset"])}
            pipes[0].note_received(json.dumps(command).encode() + b"\n")
        rig.wait(rng.choice([0, 0.05, 0.6]))
    ours = rb"\x1b\](52;c|2);[^\0-\x1f]*\x07"
    assert not re.search(rb"[\x00-\x0d]|\x1b[\]P_c]", re.sub(ours, b"", rig.written()))
    assert not os.path.exists(rig.error_log), open(rig.error_log).read()
    rig.loop.jobs.abandon()


@pytest.mark.linux  # It relies on Linux's meaning of RLIMIT_DATA to stop a runaway.
@pytest.mark.parametrize("target", [fuzz_terminal, fuzz_sockets_and_views])
def test_no_input_breaks_a_parser(world, target):
    script = f"import test_fuzz; test_fuzz.capped(test_fuzz.{target.__name__})"
    path = f"{PROJECT}:{PROJECT}/tests:{os.path.dirname(__file__)}"
    env = {**world.env, "PYTHONPATH": path, "FUZZ_ROUNDS": str(ROUNDS)}
    done = world.run(sys.executable, "-c", script, env=env, timeout=None)
    assert (done.returncode, done.stdout.split()[-1]) == (0, str(ROUNDS - 1)), done.stderr


def capped(target):
    """In a process of its own, so that a runaway is stopped."""
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
    for seed in range(ROUNDS):
        print(seed, flush=True)
        signal.alarm(30)
        target(random.Random(seed), os.getcwd())
