"""Steps that tests of real Claude Code and its side chat share."""

import os
import shutil

from harness import INPUTLOCK, MODULE, hands_off, installed, program, until
from harness.agents import await_prompt, claude
from harness.model import Call, Hold
from harness.pi import ask

BYPASS = "--dangerously-skip-permissions"
NOBODY = 65534
ANY_PYTHON = ["env", "python3"]  # Ours may be in a home that another user cannot enter.


def command_without_root(world):
    """Claude gives root no bypass mode, so root hands this world to an ordinary user."""
    if os.getuid():
        return [*INPUTLOCK, installed("agents", "claude")]
    # That user may not be able to enter the project's folder.
    copies = [shutil.copy(path, world.root) for path in (MODULE, installed("agents", "claude"))]
    for path in [world.root, *world.root.rglob("*")]:
        os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return [program("setpriv"), *user, *ANY_PYTHON, *copies]


def started(world, *arguments):
    usual = claude(world)
    command = [*INPUTLOCK, installed("agents", "claude")]
    if BYPASS in arguments:
        command = command_without_root(world)
    pane = world.pane(*command, *(arguments or usual), rows=40)
    if "--add-dir" in arguments:
        pane.shows("Yes, add it")
        until(lambda: pane.press("\x1b[B") or hands_off() or "❯ Yes" in pane.text(), pane.text)
        pane.press("\r")
    await_prompt(pane, "claude")
    return pane


def greeted(world, *arguments):
    """Claude writes down its tools and its model for a fork only with its first answer."""
    pane = started(world, *arguments)
    pane.submit("hello")
    until(lambda: "turn_duration" in saved(world), pane.text)
    pane.lacks("WATCH")
    return pane


def working(world, *arguments, then="FINISHED", start=greeted):
    hold = Hold("word{}\n\n", every=0.2)
    world.model.on("long task", [hold, then])
    pane = start(world, *arguments)
    pane.submit("long task")
    pane.banner_shows("WATCH")
    hold.wait()
    until(lambda: "long task" in saved(world))
    return pane, hold


def saved(world):
    return "".join(path.read_text() for path in world.home.glob(".claude/projects/**/*.jsonl"))


def requests(world, words):
    """Without those by which Claude finds a title, which have no tools."""
    return [request for request in world.model.asked(words) if request.get("tools")]


def exchange(world, pane, question, *calls):
    """Returns the last request that was made for it."""
    world.model.on(question, *calls, question.upper())
    ask(pane, question, question.upper())
    return requests(world, question)[-1]


def reading(path):
    return Call("Read", {"file_path": str(path)})
