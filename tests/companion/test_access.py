"""A Pi that we start never has more access than its parent."""

import pytest

from harness import until
from harness.model import Call
from harness.pi import ALT_W, TITLE, ask
from harness.world import write

TOUCH = Call("bash", {"command": "touch ran"})
# It narrows once, in the first Pi alone, as a plan mode does.
PLAN_MODE = """pi.registerCommand("plan", { handler: async (_, ctx) => {
    pi.setActiveTools(["read"]);
    ctx.ui.notify("PLANNING");
} })"""
PROJECT_EXTENSION = """import { appendFileSync } from "node:fs";
export default () => appendFileSync(process.env.HOME + "/loaded", "x");"""


def tools_of(world, words):
    """The tools in the first request that holds these words."""
    request = until(lambda: world.model.asked(words))[0]
    return {tool["function"]["name"] for tool in request.get("tools", [])}


def discussed(world, *arguments, command="", **options):
    """A Pi in a repository, with something to fork and to make a plan from."""
    world.git("init", "-b", "main")
    world.git("add", ".")
    world.git("commit", "--allow-empty", "-m", "first")
    world.model.on("the discussion", "AGREED", needs_tools=False)
    world.model.on("Assistant: AGREED", "Branch: feature\n\nthe plan", needs_tools=False)
    world.model.on("the plan", TOUCH, "TRIED", needs_tools=False)
    world.model.on("pane question", TOUCH, "TRIED", needs_tools=False)
    parent = world.pi(*arguments, rows=60, **options)
    if command:
        parent.submit(command)
        parent.shows("PLANNING")
    parent.submit("the discussion")
    parent.shows("AGREED")
    return parent


def second_pi(world, parent):
    child = until(lambda: world.tmux.panes()[1:], parent.text)[-1]
    child.shows("TRIED")
    return child


def open_pane_chat(world, parent):
    parent.submit("/btw pane pane question")
    return second_pi(world, parent)


def open_worktree(world, parent):
    parent.submit("/herdr-worktree start")
    parent.shows("Review the plan")
    parent.press("\r")
    parent.shows("Pi has the plan")
    return second_pi(world, parent)


def commands_that_ran(world):
    return sorted(str(path.parent.relative_to(world.root)) for path in world.root.glob("**/ran"))


@pytest.mark.parametrize(
    ("arguments", "command", "tools"),
    [
        (["--no-tools"], "", set()),
        (["--tools", "read,grep"], "", {"read", "grep"}),
        (["-nbt"], "", set()),
        (["--tools", "-bash"], "", {"read", "edit", "write"}),
        ([], "/plan", {"read"}),
    ],
    ids=["--no-tools", "--tools", "-nbt", "-bash", "an extension"],
)
def test_no_second_pi_has_a_tool_that_the_first_lacks(world, arguments, command, tools):
    world.extension("plan", PLAN_MODE)
    parent = discussed(world, *arguments, command=command)
    open_pane_chat(world, parent)
    open_worktree(world, parent)
    assert tools_of(world, "the discussion") == tools
    assert tools_of(world, "pane question") == tools
    assert tools_of(world, "the plan") == tools

    world.model.on("side question", TOUCH, "REFUSED", needs_tools=False)
    parent.press(ALT_W)
    parent.shows(TITLE)
    parent.press("\x14")
    parent.lacks("read-only")
    ask(parent, "side question", "REFUSED")
    readers = {"read", "grep", "find", "ls"} if "read" in tools else set()
    assert tools_of(world, "side question") == tools | readers | {"peek_main"}
    assert commands_that_ran(world) == []


def test_a_second_pi_of_a_first_with_every_tool_runs_the_command(world):
    parent = discussed(world)
    open_pane_chat(world, parent)
    open_worktree(world, parent)
    assert commands_that_ran(world) == ["project", "project-worktrees/feature"]


def test_a_reload_does_not_give_back_our_tool_where_an_extension_took_it(world):
    world.extension("plan", PLAN_MODE)
    parent = discussed(world, command="/plan")
    child = open_pane_chat(world, parent)
    for pane, question in (child, "to the child"), (parent, "to the parent"):
        pane.submit("/reload")
        pane.shows("Reloaded")
        pane.submit(question)
    assert [tools_of(world, f"to the {who}") for who in ("parent", "child")] == [{"read"}] * 2


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_an_extension_that_narrows_tools_at_the_start_has_the_last_word(world, version):
    world.extension("narrow", 'pi.on("session_start", () => pi.setActiveTools(["read"]))')
    world.pi(version=version).submit("a question")
    assert tools_of(world, "a question") == {"read"}


@pytest.mark.parametrize(("flag", "loads"), [("--no-approve", ""), ("--approve", "xxxx")])
def test_a_projects_extension_runs_in_a_second_pi_only_if_the_first_trusts_it(world, flag, loads):
    write(world.project / ".pi/extensions/theirs.js", PROJECT_EXTENSION)
    loaded = write(world.home / "loaded", "")
    parent = discussed(world, flag)
    open_pane_chat(world, parent)
    open_worktree(world, parent)
    world.model.on("side question", "ANSWERED")
    parent.press(ALT_W)
    ask(parent, "side question", "ANSWERED")
    assert loaded.read_text() == loads
