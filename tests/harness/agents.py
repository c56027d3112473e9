"""Claude Code, Codex, opencode and Gemini CLI, each set up to talk to the scripted model."""

from typing import NamedTuple

from harness import installed
from harness.model import Call
from harness.world import write

KEY = "sk-ant-scripted-0123456789abcdefghij"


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


class Recipe(NamedTuple):
    set_up: object
    ready: str  # on screen once it takes a prompt
    shell_tool: str
    dialog: str

    def command(self, world):
        return [installed("agents", self.set_up.__name__), *self.set_up(world)]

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
