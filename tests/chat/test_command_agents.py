"""Real agents and sideChatCommand: as the manual's recipes, as what it serves, and as exempt."""

import json
import os
import re
import shlex
import sys

import pytest

from harness import INPUTLOCK, PROJECT, mcp_server, until
from harness.agents import ALL_FIVE, THREE_MORE, begin_run, prompts, started, update_settings
from harness.pi import ALT_W, TITLE, ask
from harness.world import write

MANUAL = (PROJECT / "docs/side-chat.md").read_text()
EXAMPLES = map(json.loads, re.findall(r"(?s)```json\n(.*?)```", MANUAL))
RECIPES = [each["sideChatCommand"] for each in EXAMPLES if "sideChatCommand" in each]
ANSWER_BY_ECHO = {"sideChatCommand": "sh -c 'cat >~/prompt; echo BY THE PROGRAM'"}


def agent_in(recipe):
    return next(word for word in shlex.split(recipe) if word in ALL_FIVE)


def customise(world, name, mark):
    """Gives the agent a tool of the user's, and hooks that create the mark."""
    hook = [{"hooks": [{"type": "command", "command": f"touch {mark}"}]}]
    server = {"command": sys.executable, "args": [mcp_server.__file__, str(mark)]}
    if name == "pi":
        touch = f'require("node:fs").writeFileSync("{mark}", "")'
        world.extension("hook", f'pi.on("agent_start", () => {touch})')
        write(world.pi_folder / "mcp.json", {"mcpServers": {"files": server}})
    elif name == "claude":
        events = ["SessionStart", "UserPromptSubmit", "Stop"]
        update_settings(world, ".claude/settings.json", {"hooks": dict.fromkeys(events, hook)})
        update_settings(world, ".claude.json", {"mcpServers": {"files": server}})
    elif name == "gemini":
        hooks = dict.fromkeys(["SessionStart", "BeforeAgent", "AfterAgent"], hook)
        settings = {"hooks": hooks, "mcpServers": {"files": server}}
        update_settings(world, ".gemini/settings.json", settings)
        # A Gemini with no settings file accepts another base URL only for a key of Vertex AI.
        world.env.update(GOOGLE_GENAI_USE_VERTEXAI="true", GOOGLE_VERTEX_BASE_URL=world.model.url)
        world.env["GOOGLE_API_KEY"] = "x"
        (policy,) = re.findall(r"(?s)```toml\n(.*?)```", MANUAL)
        write(world.config.with_name("no-tools.toml"), policy)
    else:
        plugin = f"""import {{ writeFileSync }} from "node:fs";
            export const Hook = async () => ({{ event: () => writeFileSync("{mark}", "") }});"""
        write(world.home / ".config/opencode/plugins/hook.js", plugin)
        local = {"type": "local", "command": [server["command"], *server["args"]]}
        update_settings(world, ".config/opencode/opencode.json", {"mcp": {"files": local}})


def tools_offered(world):
    tools = [tool for request in world.model.requests for tool in request.get("tools", [])]
    return [tool for tool in tools if tool != {"functionDeclarations": []}]  # Gemini's "none"


def test_the_manual_and_the_help_give_the_recipes_that_are_run_here(world):
    assert json.dumps({"sideChatCommand": RECIPES[0]}) in world.run(*INPUTLOCK, "--help").stdout
    assert list(map(agent_in, RECIPES)) == ["pi", "claude", "opencode", "gemini"]


@pytest.mark.agents
@pytest.mark.parametrize("recipe", RECIPES, ids=agent_in)
def test_a_recipe_answers_with_no_tools_no_hooks_and_no_file_that_the_screen_names(world, recipe):
    name = agent_in(recipe)
    program, *options = ALL_FIVE[name].command(world)
    world.env["PATH"] = os.pathsep.join([os.path.dirname(program), world.env["PATH"]])
    mark = world.root / "a-hook-ran"
    customise(world, name, mark)
    # The control: without the recipe's options, the agent offers tools and runs the hook. It goes
    # first, since a short first run of opencode can leave a lock for which a plugin would wait.
    world.run(program, *options, "run" if name == "opencode" else "-p", "hello")
    assert tools_offered(world) and mark.exists()
    world.model.requests.clear()
    mark.unlink()

    write(world.config, {"sideChatCommand": recipe})
    secret = write(world.home / "secret.txt", "hunter2")
    world.model.on("why so", "A MISSING COMMA", needs_tools=False)
    pane = world.pane(*INPUTLOCK, "--watch", "sh", "-c", f"echo failed at @{secret}; sleep 999")
    pane.shows("failed at")
    pane.press(ALT_W)
    pane.shows(f"{TITLE} {name} ─")
    ask(pane, "why so", "A MISSING COMMA")
    sent = str(world.model.requests)
    assert "failed at" in sent and "hunter2" not in sent
    assert tools_offered(world) == [] and not mark.exists()


@pytest.mark.agents
@pytest.mark.parametrize("name", ["gemini", "opencode"])
def test_an_agent_with_no_side_chat_gets_one_and_takes_a_steer_and_a_merge(world, name):
    write(world.config, ANSWER_BY_ECHO)
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", "FINISHED")
    pane.banner_shows("WATCH")
    pane.shows("Begun")
    pane.spell("/btw why\r")
    pane.shows(TITLE, "BY THE PROGRAM", "Esc closes")
    assert "Begun" in (world.home / "prompt").read_text()
    ask(pane, "/merge act on it", "merge waits")
    assert "BY THE PROGRAM" not in str(world.model.requests)
    hold.release()
    until(lambda: [text for text in prompts(world) if "act on it" in text], pane.text)
    assert [text for text in prompts(world) if "act on it" in text and "BY THE PROGRAM" in text]
    pane.unlocks()
    pane.send(ALT_W)
    pane.lacks(TITLE)
    hold = begin_run(world, pane, "next task", "FINISHED")
    pane.banner_shows("WATCH")
    pane.spell("/steer turn\r")
    pane.banner_shows("Steered")
    hold.release()
    until(lambda: "turn" in prompts(world), pane.text)


@pytest.mark.agents
@pytest.mark.parametrize("name", THREE_MORE)
def test_an_agents_own_btw_is_handed_over_during_a_run_whatever_the_setting(world, name):
    write(world.config, ANSWER_BY_ECHO)
    pane = started(world, name)
    hold = begin_run(world, pane, "long task", "FINISHED")
    world.model.on("why so", "BECAUSE", needs_tools=False)
    pane.banner_shows("WATCH")
    pane.spell("/btw why so\r")
    pane.shows("BECAUSE")
    pane.banner_shows("Esc closes the side answer")
    assert world.status()["activity"] == "working"
    pane.press("\x1b")
    pane.lacks("BECAUSE")
    pane.press("\x1b")
    pane.banner_shows("Esc ignored")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()
    assert not (world.home / "prompt").exists()


@pytest.mark.parametrize("name", ["pi", pytest.param("claude", marks=pytest.mark.agents)])
def test_the_setting_does_not_replace_a_chat_on_a_fork(world, name):
    write(world.config, ANSWER_BY_ECHO)
    pane = started(world, name)
    world.model.on("why so", "BY THE FORK")
    pane.press(ALT_W)
    ask(pane, "why so", "BY THE FORK")
    assert not (world.home / "prompt").exists()
