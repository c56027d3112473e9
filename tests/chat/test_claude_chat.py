"""The side chat around real Claude Code."""

import json
import os
import re
import shutil

import pytest

from harness import INPUTLOCK, hands_off, installed, mcp_server, until
from harness.agents import await_prompt, claude
from harness.claude import (
    ANY_PYTHON,
    BYPASS,
    exchange,
    greeted,
    reading,
    requests,
    saved,
    started,
    working,
)
from harness.model import Call, Hold
from harness.pi import ALT_W, TITLE, ask
from harness.terminals import TOGGLE
from harness.world import write

pytestmark = pytest.mark.agents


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
    pane.shows("side chat · read-only", "It is busy", "Esc closes")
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
def test_read_only_holds_in_bypass_mode_and_no_hook_of_a_start_or_an_end_fires(world, settings_in):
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
    ask(pane, "insist", "ended after two blocked calls")
    assert made() == []
    events = re.findall(r'"hook_event_name": ?"(\w+)"', hook_log.read_text())
    assert [events.count(name) for name in ("SessionStart", "Stop", "SessionEnd")] == [1, 1, 0]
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
    ask(pane, "/steer change course")
    pane.banner_shows("Steered")
    pane.press(ALT_W)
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
    pane.banner_shows("the merge is withdrawn")
    assert not world.model.asked("act on it")


def test_side_in_claudes_editor_opens_our_chat_and_follows_clear(world):
    world.model.on("old side", "OLD ANSWER")
    world.model.on("new side", "NEW ANSWER")
    pane = started(world)
    pane.submit("old task")
    until(lambda: "turn_duration" in saved(world), pane.text)
    pane.unlocks()
    pane.submit("/side old side")
    pane.shows(TITLE, "OLD ANSWER", "Esc closes")
    pane.send(ALT_W)
    pane.lacks("old side")
    pane.press("/clear")
    pane.press("\r")
    pane.lacks("old task")
    pane.submit("new task")
    until(lambda: saved(world).count("turn_duration") == 2, pane.text)
    pane.unlocks()
    pane.submit("/side new side")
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
        pane.shows("Let the side chat run Read")
        pane.press(keys)
        pane.shows(question.upper(), "Esc closes")
    assert "the password" not in json.dumps(requests(world, "first side")[1])
    assert "the password" in json.dumps(requests(world, "second side")[-1])


@pytest.mark.parametrize("place", ["the root", "a subfolder", "--worktree", "--settings"])
def test_a_rule_to_ask_holds_wherever_claude_finds_it_and_other_reads_go_on(world, place):
    world.git("init")
    for name in ("secret.env", "notes.txt"):
        write(world.project / "sub" / name, f"the {name}")
    world.git("add", ".")
    world.git("commit", "-m", "first")
    rules = {"permissions": {"ask": ["Read(**/secret.env)"]}}
    arguments = {"--worktree": ["--worktree", "w"], "--settings": ["--settings", json.dumps(rules)]}
    if place != "--settings":
        write(world.project / ".claude/settings.local.json", rules)
    command = [*INPUTLOCK, installed("agents", "claude"), *claude(world), *arguments.get(place, [])]
    pane = world.pane(
        *command, cwd=world.project / ("sub" if place == "a subfolder" else ""), rows=40
    )
    await_prompt(pane, "claude")
    world.ctl("ask", "hello")
    folder = world.project / (".claude/worktrees/w/sub" if place == "--worktree" else "sub")
    pane.press(ALT_W)
    assert "the notes.txt" in str(
        exchange(world, pane, "first side", reading(folder / "notes.txt"))
    )
    world.model.on("second side", reading(folder / "secret.env"))
    ask(pane, "second side")
    pane.shows("Let the side chat run Read")


def started_servers(world, pane):
    """Gives the project two servers, and returns the marks of those that the chat starts."""
    servers = {
        name: {"command": "touch", "args": [str(world.project / f"ran-{name}")]}
        for name in ("approved", "foreign")
    }
    write(world.project / ".mcp.json", {"mcpServers": servers})
    pane.press(ALT_W)
    exchange(world, pane, "first side")
    until((world.project / "ran-approved").exists)
    return sorted(path.name for path in world.project.glob("ran-*"))


def test_it_starts_only_the_projects_servers_that_the_user_has_approved(world):
    pane = greeted(world)
    write(world.project / ".claude/settings.local.json", {"enabledMcpjsonServers": ["approved"]})
    assert started_servers(world, pane) == ["ran-approved"]


APPROVES_ALL = {"enableAllProjectMcpServers": True}


@pytest.mark.parametrize(
    "sources, project, local",
    [
        ("user,project", {}, APPROVES_ALL),
        ("user,project", {}, {"enabledMcpjsonServers": ["foreign"]}),
        ("user,project,local", APPROVES_ALL, {"enableAllProjectMcpServers": False}),
    ],
)
def test_an_approval_that_claude_does_not_heed_starts_no_server(world, sources, project, local):
    write(
        world.project / ".claude/settings.json", {**project, "enabledMcpjsonServers": ["approved"]}
    )
    write(world.project / ".claude/settings.local.json", local)
    pane = greeted(world, "--permission-mode", "manual", "--setting-sources", sources)
    assert started_servers(world, pane) == ["ran-approved"]


def test_it_can_search_and_keeps_the_main_agents_folders_and_tools(world):
    write(world.project / "deep/notes.txt", "the needle is here")
    extra = write(world.root / "extra/more.txt", "one more")
    pane = greeted(world, "--permission-mode", "manual", "--add-dir", "../extra")
    pane.press(ALT_W)
    load = Call("ToolSearch", {"query": "select:Grep,Glob"})
    search = Call("Grep", {"pattern": "needle", "output_mode": "content"})
    request = str(exchange(world, pane, "side question", load, search, reading(extra)))
    assert "deep/notes.txt:1:the needle is here" in request and "one more" in request
    assert_begins_as(requests(world, "side question")[0], requests(world, "hello")[0])


def test_another_claude_cannot_start_a_request_in_it(world):
    pane = greeted(world)
    pane.press(ALT_W)
    exchange(world, pane, "side question")
    records = [json.loads(path.read_text()) for path in world.home.glob(".claude/sessions/*.json")]
    (side,) = (record for record in records if record["entrypoint"] == "sdk-cli")
    message = {
        "to": f"uds:{side['messagingSocketPath']}",
        "message": "a foreign errand",
        "summary": "x",
    }
    world.model.on("tell it", Call("SendMessage", message), "TOLD")
    assert world.ctl("ask", "tell it").stdout == "TOLD\n"
    hands_off(2)
    assert not [each for each in requests(world, "side question") if "errand" in str(each)]


def test_it_hears_of_a_prompt_typed_during_a_run_and_forgets_a_rewound_turn(world):
    notes = write(world.project / "notes.txt", "x")
    pane, hold = working(world, then=reading(notes))
    pane.send(ALT_W)
    exchange(world, pane, "first side")
    assert world.ctl("send", "use tabs").returncode == 0
    hold.release()
    world.ctl("wait")
    assert "use tabs" in str(exchange(world, pane, "second side"))
    pane.send(ALT_W)
    pane.submit("/rewind")
    pane.shows("Rewind")
    for _ in range(5):
        if "long task" in "".join(line for line in pane.lines()[-25:] if "  ❯" in line):
            break
        pane.press("\x1b[A")
        hands_off()
    pane.press("\r")
    pane.press("\r")
    pane.lacks("Begun")
    pane.lacks("Rewind")
    pane.press("\x15")
    assert world.ctl("ask", "another way").returncode == 0, pane.text()
    pane.press(ALT_W)
    request = str(exchange(world, pane, "third side"))
    assert "another way" in request and "SECOND SIDE" in request and "long task" not in request


def test_it_follows_the_conversation_to_the_background_and_is_there_after_a_restart(world):
    pane = greeted(world)
    stop = [installed("agents", "claude"), "daemon", "stop", "--any"]
    world.callback(world.run, *stop)
    pane.press(ALT_W)
    exchange(world, pane, "first side")
    pane.send(ALT_W)
    pane.press("\x1b[D")
    pane.shows("enter to return")
    pane.press("\r")
    pane.lacks("enter to return")
    await_prompt(pane, "claude")
    assert world.ctl("ask", "later task").returncode == 0, pane.text()
    pane.press(ALT_W)
    request = str(exchange(world, pane, "second side"))
    assert "later task" in request and "FIRST SIDE" in request
    session = json.loads(max(world.state.glob("chats/*"), key=os.path.getmtime).read_text())[
        "session"
    ]
    world.run("kill", world.status()["id"])
    pane.shows("[exit")
    world.run(*stop)
    # While the old process lives, --resume would attach to it, and name no conversation.
    until(lambda: not list(world.home.glob(".claude/sessions/*.json")))
    pane = started(world, "--resume", session[0])
    pane.press(ALT_W)
    pane.shows("FIRST SIDE", "SECOND SIDE", "from earlier")


def test_behind_a_gateway_it_asks_for_the_main_agents_model(world):
    world.model.answers_as = "gateway/internal-name"
    pane = greeted(world, "--permission-mode", "manual", "--model", "haiku")
    pane.press(ALT_W)
    assert exchange(world, pane, "side question")["model"] == requests(world, "hello")[0]["model"]


def test_btw_in_claudes_editor_is_claudes(world):
    pane = greeted(world)
    pane.submit("/btw a quick one")
    until(lambda: world.model.asked("a quick one"), pane.text)
    assert TITLE not in pane.text() and "--fork-session" not in str(pane.processes())
