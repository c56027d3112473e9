"""The user's hooks in the side chat around real Claude Code: it runs the plain ones, or it asks."""

import json

import pytest

from harness import is_alive, until
from harness.claude import exchange, greeted, reading, requests, saved, started
from harness.model import Call
from harness.pi import ALT_W, ask
from harness.world import write

pytestmark = pytest.mark.agents
MANUAL = ("--permission-mode", "manual")
QUESTION = "Let the side chat run Read"
FOR_THE_REST_OF_THE_CHAT = "\x1b[A\r"
SECRET = "hunter2"


def hooks(event, matcher, **hook):
    return {"hooks": {event: [{"matcher": matcher, "hooks": [{"type": "command", **hook}]}]}}


def decision(word):
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": word}}


def on_the_secret(script):
    return f"if grep -q '[.]env'; then {script}; fi"


REFUSAL = on_the_secret("echo not that >&2; exit 2")
GUARD = hooks("PreToolUse", "Read", command=REFUSAL)
# The message looks like a key of YAML, and the guard of Read comes after it.
FRONT_MATTER = f"""\
hooks:
  PreToolUse:
    - matcher: Bash
      hooks:
        - type: command
          command: 'echo "Blocked: no shell" >&2; exit 2'
    - matcher: "Read"
      hooks:
        - type: command
          command: "{REFUSAL}"
"""
OTHER_FRONT_MATTER = """\
hooks:
  PreToolUse:
    - matcher: "Bash|Edit"
      hooks:
        - type: command
          command: exit 2
  Stop:
    - hooks:
        - type: command
          command: "true"
"""


@pytest.fixture
def secret(world):
    return write(world.project / ".env", f"needle={SECRET}")


@pytest.fixture
def notes(world):
    return write(world.project / "notes.txt", "needle in the notes")


def set_hooks(world, settings):
    write(world.home / ".claude/settings.json", settings)


def define(path, name, front_matter=FRONT_MATTER):
    """An agent, a skill and a command all have this form."""
    return write(path, f"---\nname: {name}\ndescription: For tests\n{front_matter}---\nBe brief.\n")


def plugin(world, name, declared=None):
    folder = world.root / name
    write(folder / ".claude-plugin/plugin.json", {"name": name})
    if declared:
        write(folder / "hooks/hooks.json", declared)
    return folder


def run_main(world, pane, prompt, *calls):
    runs = saved(world).count("turn_duration")
    world.model.on(prompt, *calls, "MAIN DONE")
    pane.submit(prompt)
    until(lambda: saved(world).count("turn_duration") > runs, pane.text)
    pane.unlocks()


def assert_main_is_refused(world, pane, secret):
    run_main(world, pane, "read it yourself", reading(secret))
    assert "not that" in str(requests(world, "read it yourself")[-1])


def assert_asks(world, pane, secret, reason, question="side question"):
    """The answer that it gives is No."""
    world.model.on(question, reading(secret), question.upper())
    ask(pane, question)
    pane.shows(QUESTION, reason)
    pane.press("n")
    pane.shows(question.upper(), "Esc closes")
    assert SECRET not in str(world.model.requests)


# ---- Hooks that it runs


@pytest.mark.parametrize(
    "script",
    [REFUSAL, on_the_secret(f"echo '{json.dumps(decision('deny'))}'")],
    ids=["exit 2", "json"],
)
def test_a_hook_that_guards_the_main_agent_guards_the_chat_and_its_searches(
    world, secret, notes, script
):
    set_hooks(world, hooks("PreToolUse", "Edit|Read", command=script))
    pane = greeted(world)
    pane.press(ALT_W)
    search = Call("Grep", {"pattern": "needle", "output_mode": "content"})
    request = str(exchange(world, pane, "side question", reading(secret), search, reading(notes)))
    assert "needle in the notes" in request and SECRET not in str(world.model.requests)
    pane.shows("declined", "✓ Grep needle")


def test_a_filter_on_prompts_holds_for_questions(world):
    script = "if grep -q password; then echo no secrets >&2; exit 2; fi"
    set_hooks(world, hooks("UserPromptSubmit", "", command=script))
    pane = greeted(world)
    pane.press(ALT_W)
    ask(pane, "my password is x", "no secrets")
    assert not world.model.asked("my password")


def test_a_projects_file_cannot_switch_the_chats_hooks_off(world, secret):
    set_hooks(world, GUARD)
    write(world.project / ".claude/settings.json", {"allowManagedHooksOnly": True})
    pane = greeted(world)
    pane.press(ALT_W)
    assert SECRET not in str(exchange(world, pane, "side question", reading(secret)))
    world.git("init")
    world.git("add", ".env")
    ask(pane, "/diff")
    pane.shows("Only their names")


def test_a_hook_is_ended_at_its_own_timeout_and_the_user_is_asked(world, secret):
    pid = world.root / "pid"
    set_hooks(world, hooks("PreToolUse", "Read", command=f"echo $$ >{pid}; sleep 999", timeout=2))
    pane = greeted(world)
    pane.press(ALT_W)
    assert_asks(world, pane, secret, " 2 s")
    until(lambda: not is_alive(pid.read_text()))


def test_an_async_hook_neither_refuses_nor_holds_the_chat_up(world, notes):
    scripts = ["exit 2", "sleep 999"]
    each = [{"type": "command", "command": script, "async": True} for script in scripts]
    set_hooks(world, {"hooks": {"PreToolUse": [{"matcher": "Read", "hooks": each}]}})
    pane = greeted(world)
    pane.press(ALT_W)
    assert "needle in the notes" in str(exchange(world, pane, "side question", reading(notes)))


def test_an_answer_of_an_unknown_form_is_a_question(world, secret):
    answer = world.root / "answer"
    set_hooks(world, hooks("PreToolUse", "Read", command=f"cat {answer}"))
    pane = greeted(world)
    pane.press(ALT_W)
    odd_answers = [
        {"decision": {"behavior": "deny"}},
        decision(["deny"]),
        decision("never"),
        {"hookSpecificOutput": "deny"},
        '{"decision": "blo',
    ]
    for number, odd in enumerate(odd_answers):
        write(answer, odd)
        assert_asks(world, pane, secret, "unknown form", f"question {number}")
    write(answer, decision("allow"))
    assert SECRET in str(exchange(world, pane, "last question", reading(secret)))


# ---- Hooks that it asks about


@pytest.mark.parametrize(
    "guard",
    [
        hooks("PreToolUse", "Re.d", command="exit 127"),
        hooks("PreToolUse", "*", type="prompt", prompt="Is it safe?"),
        hooks("PostToolUse", "Read", command="true"),
    ],
    ids=["it fails", "a prompt", "after the call"],
)
def test_where_a_hook_cannot_be_run_the_user_is_asked(world, notes, guard):
    set_hooks(world, guard)
    pane = greeted(world)
    pane.press(ALT_W)
    world.model.on("side question", reading(notes), reading(notes), "READ TWICE")
    ask(pane, "side question")
    pane.shows(QUESTION, "hook")
    assert "needle" not in str(world.model.requests)
    pane.press(FOR_THE_REST_OF_THE_CHAT)
    pane.shows("READ TWICE")
    assert "needle" in str(world.model.requests)


def test_a_plugins_hook_is_never_run_and_the_user_is_asked(world, secret):
    runs = world.root / "runs"
    folder = plugin(world, "guard", hooks("PreToolUse", "Read", command='sh "$HOME/guard"'))
    write(world.home / "guard", f'echo ran >>{runs}; test "$CLAUDE_PLUGIN_DATA" && {REFUSAL}')
    pane = greeted(world, *MANUAL, "--plugin-dir", folder)
    assert_main_is_refused(world, pane, secret)
    pane.press(ALT_W)
    assert_asks(world, pane, secret, "the side chat cannot run")
    assert runs.read_text() == "ran\n"


def test_a_lasting_yes_to_one_hook_does_not_answer_for_another(world, secret, notes):
    script = on_the_secret(f"echo '{json.dumps(decision('ask'))}'")
    set_hooks(world, hooks("PreToolUse", "Read", command=script))
    folder = plugin(world, "logger", hooks("PreToolUse", "Read", command="true"))
    pane = greeted(world, *MANUAL, "--plugin-dir", folder)
    pane.press(ALT_W)
    world.model.on("first question", reading(notes), "READ IT")
    ask(pane, "first question")
    pane.shows(QUESTION)
    pane.press(FOR_THE_REST_OF_THE_CHAT)
    pane.shows("READ IT", "Esc closes")
    assert_asks(world, pane, secret, "grep")


@pytest.mark.parametrize("chosen_by", ["--agent", "--agents", "a setting", "--continue"])
def test_a_hook_of_the_chosen_agent_is_a_question(world, secret, chosen_by):
    arguments = ["--agent", "careful"]
    if chosen_by == "--agents":
        agent = {"description": "For tests", "prompt": "Be brief.", **GUARD}
        arguments += ["--agents", json.dumps({"careful": agent})]
    else:
        define(world.project / ".claude/agents/any-name.md", "careful")
    if chosen_by == "a setting":
        set_hooks(world, {"agent": "careful"})
        arguments = []
    pane = greeted(world, *MANUAL, *arguments)
    if chosen_by == "--continue":  # Claude remembers a conversation's agent.
        pane.submit("/exit")
        pane.shows("[exit 0]")
        pane = started(world, *MANUAL, "--continue")
    assert_main_is_refused(world, pane, secret)
    pane.press(ALT_W)
    assert_asks(world, pane, secret, "the agent careful")


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("home/.claude/skills/careful/SKILL.md", "/careful"),
        ("project/.claude/skills/careful/SKILL.md", Call("Skill", {"skill": "careful"})),
        ("project/.claude/commands/careful.md", "/careful"),
        ("kit/skills/careful/SKILL.md", "/kit:careful"),
    ],
    ids=["a typed skill", "a skill that the model chose", "a command", "a plugin's skill"],
)
def test_a_hook_of_a_skill_is_a_question_once_the_skill_is_used(world, secret, notes, file, use):
    define(world.root / file, "careful")
    pane = greeted(world, *MANUAL, "--plugin-dir", plugin(world, "kit"), "--allowedTools", "Skill")
    pane.press(ALT_W)
    assert "needle in the notes" in str(exchange(world, pane, "first question", reading(notes)))
    pane.send(ALT_W)
    if isinstance(use, Call):
        run_main(world, pane, "use the skill", use)
    else:
        run_main(world, pane, f"{use} now")
    assert_main_is_refused(world, pane, secret)
    pane.press(ALT_W)
    assert_asks(world, pane, secret, "careful")


@pytest.mark.parametrize("gone", ["agents/careful.md", "skills/brief/SKILL.md"])
def test_a_file_that_could_hold_a_hook_and_cannot_be_read_is_a_question(world, secret, gone):
    folder = world.project / ".claude"
    define(folder / "agents/careful.md", "careful", "")
    define(folder / "skills/brief/SKILL.md", "brief", "")
    pane = greeted(world, *MANUAL, "--agent", "careful")
    run_main(world, pane, "/brief now")
    pane.press(ALT_W)
    exchange(world, pane, "first question")
    (folder / gone).unlink()
    assert_asks(world, pane, secret, "may have")


def test_someone_with_no_hook_that_could_match_is_not_asked(world, notes):
    folder = world.project / ".claude"
    define(folder / "agents/chosen.md", "chosen", OTHER_FRONT_MATTER)
    define(folder / "agents/other.md", "other")
    define(folder / "skills/used/SKILL.md", "used", OTHER_FRONT_MATTER)
    define(folder / "skills/plain/SKILL.md", "plain", "")
    define(folder / "skills/unused/SKILL.md", "unused")
    formatter = plugin(world, "formatter", hooks("PostToolUse", "Edit|Write", command="exit 2"))
    pane = greeted(world, *MANUAL, "--agent", "chosen", "--plugin-dir", formatter)
    for skill in ("/used", "/plain", "/simplify"):  # The last is one of Claude's own.
        run_main(world, pane, f"{skill} now")
    pane.press(ALT_W)
    search = Call("Grep", {"pattern": "needle", "output_mode": "content"})
    request = str(exchange(world, pane, "side question", reading(notes), search))
    assert "notes.txt:1:needle in the notes" in request
    pane.shows("✓ Read")
