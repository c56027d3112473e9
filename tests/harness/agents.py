"""The agents, each set up to talk to the scripted model, and steps that their tests share."""

import hashlib
import json
from typing import NamedTuple

import pytest

from harness import INPUTLOCK, TOOLS, hands_off, installed, until
from harness.model import Call, Hold
from harness.pi import GATE
from harness.terminals import TOGGLE
from harness.world import write

KEY = "sk-ant-scripted-0123456789abcdefghij"


def pi(world):
    world.extension("gate", GATE)
    return []


def claude(world):
    world.env.update(ANTHROPIC_BASE_URL=world.model.url, ANTHROPIC_API_KEY=KEY)
    world.env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    state = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": [KEY[-20:]]}}
    state["projects"] = {str(world.project): {"hasTrustDialogAccepted": True}}
    write(world.home / ".claude.json", state)
    return ["--permission-mode", "manual"]


def codex(world):
    world.env["MOCK_KEY"] = "x"
    config = f"""
        model = "m"
        model_provider = "mock"
        approval_policy = "on-request"
        sandbox_mode = "read-only"
        check_for_update_on_startup = false
        analytics.enabled = false
        [model_providers.mock]
        name = "mock"
        base_url = "{world.model.url}/v1"
        wire_api = "responses"
        env_key = "MOCK_KEY"
        [projects."{world.project}"]
        trust_level = "trusted"
    """
    write(world.home / ".codex/config.toml", config)
    return ["--no-daemon"]


def opencode(world):
    world.env.update(OPENCODE_DISABLE_MODELS_FETCH="1", npm_config_offline="true")
    options = {"baseURL": f"{world.model.url}/v1", "apiKey": "x"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
    config = {"model": "mock/m", "permission": {"bash": "ask"}, "provider": {"mock": provider}}
    write(world.home / ".config/opencode/opencode.json", {**config, "autoupdate": False})
    return []


def gemini(world):
    world.env.update(GEMINI_API_KEY="x", GOOGLE_GEMINI_BASE_URL=world.model.url)
    security = {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}}
    quiet = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    write(world.home / ".gemini/settings.json", {"security": security, **quiet})
    return ["-m", "gemini-2.5-flash"]


def copilot(world):
    world.env.update(COPILOT_PROVIDER_BASE_URL=f"{world.model.url}/v1", COPILOT_MODEL="m")
    world.env.update(COPILOT_PROVIDER_API_KEY="x", COPILOT_OFFLINE="true")
    world.env["COPILOT_AUTO_UPDATE"] = "false"
    # Copilot would otherwise unpack 235 MB into each new home.
    world.env["COPILOT_CACHE_HOME"] = str(TOOLS / "state/copilot")
    write(world.home / ".copilot/config.json", {"trustedFolders": [str(world.project)]})
    return []


def qwen(world):
    world.env.update(OPENAI_BASE_URL=f"{world.model.url}/v1", OPENAI_API_KEY="x", OPENAI_MODEL="m")
    security = {"auth": {"selectedType": "openai"}}
    quiet = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    tools = {"approvalMode": "default"}
    write(world.home / ".qwen/settings.json", {"security": security, "tools": tools, **quiet})
    return []


def kimi(world):
    world.env.update(KIMI_MODEL_BASE_URL=f"{world.model.url}/v1", KIMI_MODEL_API_KEY="x")
    world.env.update(KIMI_MODEL_NAME="m", KIMI_MODEL_PROVIDER_TYPE="openai")
    world.env.update(KIMI_DISABLE_TELEMETRY="1", KIMI_CODE_NO_AUTO_UPDATE="1")
    digest = hashlib.sha256(bytes(world.project)).hexdigest()[:12]
    trust = {"root": str(world.project), "trustedAt": 1}
    write(world.home / f".kimi-code/workspace-trust/wd_project_{digest}", trust)
    return []


def older_claude(world):
    claude(world)
    return ["--permission-mode", "default"]


def older_codex(world):
    codex(world)
    return []


class Recipe(NamedTuple):
    set_up: object
    ready: str  # on screen once it takes a prompt
    shell_tool: str
    dialog: str
    folder: str = "agents"  # in which it is installed

    def command(self, world):
        program = self.set_up.__name__.removeprefix("older_")
        return [installed(self.folder, program), *self.set_up(world)]

    def shell(self, command, **more):
        if self.shell_tool == "exec_command":
            asks = {"justification": "needed", "sandbox_permissions": "require_escalated"}
            return Call(self.shell_tool, {"cmd": command, **asks, **more})
        return Call(self.shell_tool, {"command": command, "description": "a command", **more})


RECIPES = {
    "claude": Recipe(claude, "❯", "Bash", "Do you want to proceed?"),
    "codex": Recipe(codex, "›", "exec_command", "Would you like to run"),
    "opencode": Recipe(opencode, "Ask anything", "bash", "Permission required"),
    "gemini": Recipe(gemini, "Type your message", "run_shell_command", "Allow execution of"),
}
ALL_FIVE = {"pi": Recipe(pi, "0.0%/", "bash", "Allow it?", "pi"), **RECIPES}
THREE_MORE = {
    "copilot": Recipe(copilot, "commands", "bash", "Do you want to run", "more-agents"),
    "qwen": Recipe(qwen, "Type your", "run_shell_command", "Allow execution of", "more-agents"),
    "kimi": Recipe(kimi, "context: ", "Bash", "Approve once", "more-agents"),
}
EVERY_RECIPE = {**ALL_FIVE, **THREE_MORE}
OLDER = {
    "older-claude": RECIPES["claude"]._replace(set_up=older_claude, folder="older-agents"),
    "older-codex": RECIPES["codex"]._replace(set_up=older_codex, folder="older-agents"),
}
EVERY_VERSION = {**EVERY_RECIPE, **OLDER}
all_five = pytest.mark.parametrize(
    "name", ["pi", *(pytest.param(name, marks=pytest.mark.agents) for name in RECIPES)]
)


def await_prompt(pane, name):
    """Each agent draws its prompt before it listens."""
    pane.shows(EVERY_VERSION[name].ready)

    def takes_keys():
        pane.press("\x15~")
        hands_off()
        return "~" in pane.lines()[pane.cursor()[0]]

    def is_cleared():
        if "DRAFT" in pane.banner():
            pane.press(TOGGLE)
        if "› ~" in pane.text():
            pane.press("\x15")
        return "› ~" not in pane.text()

    until(takes_keys, pane.text)
    pane.send("\x15")
    if "codex" in name:  # It reports work for a moment as it starts, and the lock may hold a key.
        until(is_cleared, pane.text)


def started(world, name, *options, wrapped=True, tells_colours=True, **size):
    """Most terminals tell their colours, and agents then draw differently. Bare tmux does not."""
    if tells_colours:
        world.tmux("set", "-g", "window-style", "fg=#dddddd,bg=#101010")
    wrapper = [*INPUTLOCK, "--log", world.root / "log", *options] if wrapped else []
    pane = world.pane(*wrapper, *EVERY_VERSION[name].command(world), **size)
    await_prompt(pane, name)
    return pane


def get_past_the_first_turn(world, name):
    """If that turn is instant, the older Claude may log its answer before its prompt."""
    if name == "older-claude":
        world.ctl("ask", "hello")


def update_settings(world, file, settings):
    path = world.home / file
    present = json.loads(path.read_text()) if path.exists() else {}
    write(path, {**present, **settings})


def begin_run(world, pane, prompt, *ending, then=()):
    """Submits a prompt whose reply stays open. The ending follows once the hold is released."""
    hold = Hold()
    world.model.on(prompt, ["Begun.\n\n", hold, *ending], *then)
    pane.submit(prompt)
    hold.wait()
    return hold


def press_the_stop_keys(pane):
    """Copilot stops only if the second Esc comes soon after the first."""
    pane.press("\x1b")
    hands_off(0.2)
    pane.send("\x1b")
    pane.press("\x03")
    pane.banner_shows("Ctrl+C ignored")


def answer_dialog(pane, name):
    pane.shows(EVERY_VERSION[name].dialog)
    pane.banner_shows("DIALOG")
    pane.press("\r")


def prompts(world):
    """Each text that the model has had from the user, in any of its APIs."""
    texts = []
    for request in list(world.model.requests):
        messages = request.get("messages") or request.get("input") or request.get("contents")
        for message in messages:
            content = message.get("content") or message.get("parts") or []
            parts = [{"text": content}] if isinstance(content, str) else content
            if message.get("role") == "user":
                texts += [part["text"] for part in parts if "text" in part]
    return texts


def hears(world, pane, prompt):
    """Waits until the model has had exactly this prompt."""
    until(
        lambda: prompt in prompts(world),
        lambda: f"{prompt!r} in {[text[-200:] for text in prompts(world)[-5:]]}\n{pane.text()}",
    )
