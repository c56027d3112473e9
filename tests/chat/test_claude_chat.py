"""The side chat around real Claude Code."""

import json
import os
import re
import shutil

import pytest

from harness import INPUTLOCK, MODULE, installed, mcp_server, program, until
from harness.agents import await_prompt, claude
from harness.model import Call, Hold
from harness.pi import ALT_W, TITLE, ask
from harness.terminals import TOGGLE
from harness.world import write

pytestmark = pytest.mark.agents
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
    """Gives the last request that was made for it."""
    world.model.on(question, *calls, question.upper())
    ask(pane, question, question.upper())
    return requests(world, question)[-1]


def cached_form(value):
    """The marks for the cache move with each request, and are no part of what is cached."""
    if isinstance(value, list):
        return [cached_form(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "role" in value and isinstance(value["content"], str):
        value = {**value, "content": [{"type": "text", "text": value["content"]}]}
    return {key: cached_form(item) for key, item in value.items() if key != "cache_control"}


def assert_begins_as(request, earlier):
    request, earlier = cached_form([request, earlier])
    assert request["model"] == earlier["model"]
    assert request["tools"] == earlier["tools"]
    assert request["system"][1:] == earlier["system"][1:]  # The first block names the entry point.
    assert request["messages"][: len(earlier["messages"])] == earlier["messages"]


def test_questions_keep_the_prefix_catch_up_and_leave_no_trace(world):
    pane, hold = working(world)
    world.model.on("first side", "It is **busy**")
    pane.press("/btw first side\r")
    pane.shows("btw · read-only", "It is busy", "Esc closes")
    (first,) = requests(world, "first side")
    assert_begins_as(first, requests(world, "long task")[0])
    ask(pane, "/edit", "around Claude the chat is read-only")
    for _ in range(3):
        pane.press("\x1b")
    pane.lacks(TITLE)
    hold.release()
    pane.shows("FINISHED")
    until(lambda: "FINISHED" in saved(world))
    pane.press(ALT_W)
    second = exchange(world, pane, "second side")
    assert_begins_as(second, first)
    assert "FINISHED" in json.dumps(second["messages"][len(first["messages"]) :])
    ask(pane, "/export", "exported to")
    (export,) = world.project.glob(".agents/eval/*.md")
    assert all(text in export.read_text() for text in ("long task", "It is **busy**"))
    pane.send(ALT_W)
    pane.press("/exit")
    pane.press("\r")
    pane.shows("[exit 0]")
    assert "first side" not in saved(world)
    assert len(list(world.home.glob(".claude/projects/**/*.jsonl"))) == 1
    until(lambda: not world.leftovers(), world.leftovers)


@pytest.mark.parametrize("settings_in", ["a file", "the command line"])
def test_read_only_holds_in_bypass_mode_and_no_hook_fires(world, settings_in):
    def made():
        return sorted(path.name for path in world.project.glob("by-*"))

    hook_log = world.root / "hooks"
    hook = [{"hooks": [{"type": "command", "command": f"cat >>{hook_log}"}]}]
    events = ["SessionStart", "UserPromptSubmit", "PreToolUse", "Stop", "SessionEnd"]
    settings = {
        "permissions": {"allow": ["Bash", "Write", "Agent", "mcp__files"]},
        "hooks": dict.fromkeys(events, hook),
        "skipDangerousModePermissionPrompt": True,
    }
    write(world.home / ".claude/settings.json", settings)
    given = json.dumps(settings)
    if settings_in == "a file":
        given = write(world.root / "settings.json", settings)
    script = shutil.copy(mcp_server.__file__, world.root)
    command, *arguments = *ANY_PYTHON, script, f"{world.project}/by-mcp"
    server = {"command": command, "args": arguments}
    notes = write(world.project / "notes.txt", "the needle")
    writes = [
        Call("Bash", {"command": "touch by-bash"}),
        Call("Write", {"file_path": f"{world.project}/by-write", "content": "x"}),
        Call("mcp__files__touch", {}),
        Call("Agent", {"description": "a job", "prompt": "the errand"}),
    ]
    world.model.on("the errand", Call("Bash", {"command": "touch by-agent"}))
    pane = greeted(
        world,
        *(BYPASS, "--settings", given, "--allowedTools", "Grep,Glob"),
        f"--mcp-config={json.dumps({'mcpServers': {'files': server}})}",
    )
    until(lambda: hook_log.exists() and '"Stop"' in hook_log.read_text(), pane.text)
    pane.press(ALT_W)
    for call in writes:
        exchange(world, pane, f"try {call.name}.", call)
        assert any(f"⊘ {call.name}" in line for line in pane.lines()), pane.text()
    reads = [
        Call("Read", {"file_path": str(notes)}),
        Call("Grep", {"pattern": "needle"}),
        Call("Glob", {"pattern": "*.txt"}),
    ]
    assert "the needle" in json.dumps(exchange(world, pane, "look around", *reads))
    pane.shows("✓ Read", "✓ Grep needle", "✓ Glob *.txt")
    world.model.on("insist", *writes)
    ask(pane, "insist", "lane blocked")
    assert made() == []
    assert len(set(re.findall(r'"session_id":"(.*?)"', hook_log.read_text()))) == 1
    assert "look around" not in hook_log.read_text()
    # The control: the main agent does all four, unasked.
    world.model.on("now you", *writes)
    pane.send(ALT_W)
    pane.press("now you")
    pane.press("\r")
    until(lambda: made() == ["by-agent", "by-bash", "by-mcp", "by-write"], pane.text)


def test_model_picks_another_for_the_chat_alone(world):
    pane, _ = working(world)
    main_model = requests(world, "long task")[0]["model"]
    pane.send(ALT_W)
    ask(pane, "/model", "haiku")
    ask(pane, "/model haiku", "the next question goes to")
    assert "haiku" in exchange(world, pane, "first side")["model"]
    ask(pane, "/model main", f"the next question goes to {main_model}")
    assert exchange(world, pane, "second side")["model"] == main_model
    assert not (world.home / ".claude/settings.json").exists()


def test_the_chat_has_the_main_model_from_the_first_run_on_and_follows_it(world):
    pane, hold = working(world, "--permission-mode", "manual", "--model", "haiku", start=started)
    pane.send(ALT_W)
    assert "haiku" in exchange(world, pane, "first side")["model"]
    hold.release()
    pane.unlocks()
    pane.send(ALT_W)
    pane.press("/model sonnet")
    pane.press("\r")
    pane.shows("Switch model?")
    pane.press("\r")
    pane.lacks("Switch model?")
    pane.press("next task")
    pane.press("\r")
    until(lambda: saved(world).count("turn_duration") == 2, pane.text)
    pane.press(ALT_W)
    assert "sonnet" in exchange(world, pane, "second side")["model"]


def test_a_steer_joins_the_run_and_a_merge_waits_for_its_end(world):
    steered = Hold()
    world.model.on("change course", [steered, "STEERED"])
    world.model.on("act on it", "ACTED")
    notes = write(world.project / "notes.txt", "x")
    pane, hold = working(world, then=Call("Read", {"file_path": str(notes)}))
    pane.send(ALT_W)
    exchange(world, pane, "first side")
    ask(pane, "/steer change course", "Sent to the main agent")
    exchange(world, pane, "second side")
    ask(pane, "/merge act on it", "merge waits")
    hold.release()
    until(lambda: len(requests(world, "long task")) == 4, pane.text)
    assert "change course" in json.dumps(requests(world, "long task")[-1])
    steered.release()
    (merged,) = until(lambda: requests(world, "act on it"), pane.text)
    assert "SECOND SIDE" in json.dumps(merged)
    assert json.dumps(merged).count("FIRST SIDE") == 1


def test_a_merge_does_not_restart_a_run_that_the_user_stopped(world):
    pane, _ = working(world)
    pane.send(ALT_W)
    exchange(world, pane, "first side")
    ask(pane, "/merge act on it", "merge waits")
    pane.send(ALT_W)
    pane.press(TOGGLE)
    pane.press("\x1b")
    pane.banner_shows("The merge is kept")
    assert not world.model.asked("act on it")


def test_btw_in_claudes_editor_opens_our_chat_and_follows_clear(world):
    world.model.on("old side", "OLD ANSWER")
    world.model.on("new side", "NEW ANSWER")
    pane = started(world)
    pane.submit("old task")
    until(lambda: "turn_duration" in saved(world), pane.text)
    pane.unlocks()
    pane.submit("/btw old side")
    pane.shows(TITLE, "OLD ANSWER", "Esc closes")
    pane.send(ALT_W)
    pane.lacks("old side")
    pane.press("/clear")
    pane.press("\r")
    pane.lacks("old task")
    pane.submit("new task")
    until(lambda: saved(world).count("turn_duration") == 2, pane.text)
    pane.unlocks()
    pane.submit("/btw new side")
    pane.shows("NEW ANSWER", "Esc closes")
    request = json.dumps(requests(world, "new side"))
    assert "new task" in request
    assert "old task" not in request
    ask(pane, "/back", "OLD ANSWER")


def test_a_conversation_that_is_not_certain_is_not_forked(world):
    pane, _ = working(world)
    (record,) = world.home.glob(".claude/sessions/*.json")
    record.unlink()
    pane.press("/btw side question\r")
    pane.shows("cannot be told for certain")
    assert not world.model.asked("side question")
    assert "--fork-session" not in str(pane.processes())


def test_a_merge_does_not_follow_a_clear_that_is_being_typed(world):
    pane = greeted(world)
    pane.press(ALT_W)
    exchange(world, pane, "first side")
    pane.send("/merge act on it\r" + ALT_W)
    pane.spell("/clear")
    pane.send("\r")
    pane.banner_shows("The merge is kept")
    assert not world.model.asked("act on it")


def test_it_asks_before_it_reads_outside_the_project(world):
    secret = write(world.home / "secret.txt", "the password")
    (world.project / "link").symlink_to(secret)
    pane = greeted(world)
    pane.press(ALT_W)
    for question, path, keys in [("first", secret, "\r"), ("second", "link", "\x1b[B\r")]:
        world.model.on(f"{question} side", Call("Read", {"file_path": str(path)}), question.upper())
        ask(pane, f"{question} side")
        pane.shows("Let the side chat read", "secret.txt?")
        pane.press(keys)
        pane.shows(question.upper(), "Esc closes")
    assert "the password" not in json.dumps(requests(world, "first side")[1])
    assert "the password" in json.dumps(requests(world, "second side")[-1])


def test_a_rule_to_ask_before_reading_holds_in_the_project(world):
    write(world.project / ".claude/settings.json", {"permissions": {"ask": ["Read(./.env)"]}})
    path = write(world.project / ".env", "the password")
    world.model.on("side question", Call("Read", {"file_path": str(path)}))
    pane = greeted(world)
    pane.press(ALT_W)
    ask(pane, "side question")
    pane.shows("Let the side chat read")


def test_it_starts_only_the_projects_servers_that_the_user_has_approved(world):
    pane = greeted(world)
    servers = {
        name: {"command": "touch", "args": [str(world.project / f"ran-{name}")]}
        for name in ("approved", "foreign")
    }
    write(world.project / ".mcp.json", {"mcpServers": servers})
    write(world.project / ".claude/settings.local.json", {"enabledMcpjsonServers": ["approved"]})
    pane.press(ALT_W)
    exchange(world, pane, "first side")
    until((world.project / "ran-approved").exists)
    assert not (world.project / "ran-foreign").exists()
