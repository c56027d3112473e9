"""Real Pi and its side chat on a bare pty, brought to where a measurement begins."""

import itertools
import json

from benchmark.peers import command
from benchmark.probes import drain, seconds_until
from harness import installed
from harness.world import write

ALT_W = b"\x1bw"
CTRL_T = b"\x14"
FOOTER = b"%/"
CHAT_TITLE = b"side chat\x1b[m"  # A style ends after it, unlike in the greeting.
FRAME_END = b"\x1b[?2026l"
LINES_AN_ANSWER = 10_000
TIMESTAMP = "2026-01-01T00:00:00.000Z"

numbers = itertools.count()


def started(world, *arguments):
    world.set_up_pi(model={"contextWindow": 100_000_000})  # Nothing is ever compacted.
    terminal = world.pty(*command(world), installed("pi", "pi"), *arguments)
    seconds_until(terminal, FOOTER)
    drain(terminal, 0.7)
    return terminal


def in_the_chat(world):
    """The side Pi has started, and has answered once."""
    terminal = started(world)
    seconds_until(terminal, CHAT_TITLE, ALT_W)
    exchange(world, terminal)
    return terminal


def scripted(world, *steps, calls=()):
    """Gives a new question with its Enter, and the word that ends the answer to it."""
    number = next(numbers)
    question = f"question {number}?"
    last_word = f"END{number}END"
    replies = [list(calls)] if calls else []
    world.model.on(question, *replies, [*steps, f"\n\n{last_word}"])
    return f"{question}\r".encode(), last_word.encode()


def exchange(world, terminal, *steps, calls=()):
    """Asks whoever has the keyboard. Gives the seconds until the end of the answer shows."""
    question, last_word = scripted(world, *steps, calls=calls)
    seconds = seconds_until(terminal, last_word, question)
    drain(terminal, 0.2)
    return seconds


def fill_the_chat(world, terminal, lines):
    """A few lines fewer than asked, since the chat forgets its oldest beyond 100,000."""
    for first in range(0, lines, LINES_AN_ANSWER):
        count = min(lines - first, LINES_AN_ANSWER) - 10
        answer = "".join(f"- line **{first + n:05}** of the answer\n" for n in range(count))
        exchange(world, terminal, answer)


def long_session(world, count):
    """A session file of this many messages, of 100 words each."""
    usage = dict.fromkeys(["input", "output", "cacheRead", "cacheWrite", "totalTokens"], 0)
    message = {
        "content": [{"type": "text", "text": "word " * 100}],
        "timestamp": 0,
        "stopReason": "stop",
        "provider": "p",
        "model": "m",
        "api": "openai-completions",
        "usage": {**usage, "cost": {"total": 0}},
    }
    entries = [{"type": "session", "version": 3, "id": "s", "cwd": str(world.project)}]
    for number in range(count):
        entry = {
            "type": "message",
            "id": f"e{number}",
            "parentId": f"e{number - 1}" if number else None,
            "message": {**message, "role": "assistant" if number % 2 else "user"},
        }
        entries.append(entry)
    lines = (json.dumps({**entry, "timestamp": TIMESTAMP}) + "\n" for entry in entries)
    return write(world.root / "long.jsonl", "".join(lines))


def seconds_to_fork(world, terminal):
    """From Alt+W to the first answer, so the start of the side agent is included."""
    question, last_word = scripted(world)
    return seconds_until(terminal, last_word, ALT_W + question)
