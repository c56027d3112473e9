"""Recordings of how each real agent's runs end, which tests/scripting/test_endings.py replays.

In tests/, `PYTHONPATH=.. python -m harness.endings [AGENTS [ENDINGS]]` renews them, and
checks each live result against the table. Commas join several names.
A recording has one event on each line, as JSON: its time, its kind, and its details.

    output TEXT         the agent draws or reports
    input TEXT          the agent gets a paste or a key
    create PATH VALUE   a file under the home is written anew
    append PATH VALUE   it gains a line
    bridge MESSAGE      our code inside the agent writes to the wrapper's socket
    request PATH ID     the wrapper asks that code for something
    ask ARGUMENTS       a `ctl ask` starts
    ctl ARGUMENTS       another ctl command runs
    wait                the latest ask must not have returned yet
    collect             its result is taken, with the bottom row
"""

import gzip
import json
import re
import shlex
import sys
import time
from pathlib import Path

from harness import PROJECT, TOOLS, hands_off
from harness.endings_live import SCENES, Stage
from harness.endings_table import RECORDED, check
from harness.world import World, write

FOLDER = PROJECT / "tests/recordings/endings"
TAP = Path(__file__).with_name("endings_tap.py")
QUIET_S = 2.5
RECORD_FILES = {
    "claude": [".claude/projects/**/*.jsonl", ".claude/sessions/*.json"],
    "codex": [".codex/sessions/**/*.jsonl"],
    "gemini": [".gemini/tmp/*/chats/**/*.jsonl"],
    "copilot": [
        ".copilot/session-state/*/events.jsonl",
        ".copilot/session-state/*/inuse.*.lock",
        ".copilot/open-sessions-state.json",
    ],
    "qwen": [".qwen/projects/*/chats/*"],
    "kimi": [".kimi-code/sessions/*/*/agents/*/wire.jsonl"],
}
WORLDS_NAME = "ilxxxxxxxx"  # It is as long as a real one, so that the screen keeps its layout.
KEYS = r"\r|\x03|\x1b|\x1b\[200~.*"
# These fields hold an agent's instructions and tools, or tell of the machine.
LEFT_OUT = set(
    "addedLines base_instructions contextSummary description digests hostname osVersion params"
    " pidDomain rendered replacement_history responseHeaders shape systemPrompt"
    " thread_settings".split()
)
# So do the objects that have one of these as their type or role.
INSTRUCTIONS = set(
    "agent_listing_delta api-request-blob developer skill_listing system.message"
    " world_state".split()
)
LONGEST_TEXT = 1000


class TappedStage(Stage):
    """It logs its own steps beside what the tap logs."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.log = world.root / "tap"
        patterns = json.dumps([str(world.home / each) for each in RECORD_FILES.get(name, [])])
        tap = shlex.join([sys.executable, str(TAP), str(self.log), patterns, self.command[0]])
        # The wrapper knows an agent by the name of its program.
        program = write(world.root / "bin" / name, f'#!/bin/sh\nexec {tap} "$@"\n')
        program.chmod(0o700)
        self.command[0] = program

    def _note(self, *event):
        with self.log.open("a") as log:
            log.write(json.dumps([time.time(), *event]) + "\n")

    def ctl(self, *arguments):
        self._note("ctl", *arguments)
        super().ctl(*arguments)

    def begin(self, *arguments):
        hands_off(1)
        self._note("ask", *arguments)
        super().begin(*arguments)

    def let_it_wait(self):
        super().let_it_wait()
        self._note("wait")

    def row(self):
        """An agent writes on after `ask` has returned, and that belongs in the recording."""
        hands_off(QUIET_S)
        self._note("collect")
        return super().row()


def scrubbed(value, key=""):
    if isinstance(value, dict) and {str(value.get("type")), str(value.get("role"))} & INSTRUCTIONS:
        return {key: value[key] for key in ("type", "role") if key in value}
    if isinstance(value, dict):
        return {key: scrubbed(each, key) for key, each in value.items() if key not in LEFT_OUT}
    if isinstance(value, list):
        defines_tools = key == "tools" and any(isinstance(each, dict) for each in value)
        return [] if defines_tools else [scrubbed(each) for each in value]
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        return value[:LONGEST_TEXT] if key == "output" else "(left out)"  # It can name a task.
    return 0 if key == "pid" else value  # In a replay, the agent's pid is 0.


def file_event(kind, path, value, home):
    path = str(Path(path).relative_to(home))
    if path.endswith(".lock"):
        return [kind, re.sub(r"\d+\.lock$", "0.lock", path), 0]
    return [kind, re.sub(r"/\d+\.json$", "/0.json", path), scrubbed(value)]


def kept_events(log, home):
    has_asked = False
    for at, kind, *details in sorted(map(json.loads, log), key=lambda event: event[0]):
        has_asked = has_asked or kind == "ask"
        if kind in ("create", "append"):
            yield [at, *file_event(kind, *details, home)]
        elif kind == "bridge":
            yield [at, kind, scrubbed(details[0])]
        elif kind == "request":
            if "id" in details[0]:
                yield [at, kind, details[0].get("path"), details[0]["id"]]
        elif kind != "input" or (has_asked and re.fullmatch(KEYS, details[0], re.DOTALL)):
            yield [at, kind, *details]


def path_of(name, ending):
    return FOLDER / f"{name}-{ending}.jsonl.gz"


def recording(name, ending, world):
    """Its events, as if they had happened in this world."""
    text = gzip.decompress(path_of(name, ending).read_bytes()).decode()
    return [json.loads(line) for line in text.replace(WORLDS_NAME, world.root.name).splitlines()]


def record(name, ending):
    with World() as world:
        stage = TappedStage(world, name)
        SCENES[ending](stage)
        log = stage.log.read_text().split("\n")[:-1]  # The tap may be in the middle of a line.
        text = "".join(json.dumps(event) + "\n" for event in kept_events(log, world.home))
    for folder in (TOOLS.resolve(), TOOLS):
        text = text.replace(str(folder), "/tools")
    text = text.replace(world.root.name, WORLDS_NAME)
    FOLDER.mkdir(exist_ok=True)
    path_of(name, ending).write_bytes(gzip.compress(text.encode(), mtime=0))
    print(name, ending, "gave", *stage.results, flush=True)
    check(name, ending, stage.results)  # The recording is kept either way, to show what went wrong.


def main(names="", endings=""):
    for name, ending in RECORDED:
        is_named = name in (names or name).split(",") and ending in (endings or ending).split(",")
        if is_named:
            record(name, ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
