"""`ask` and `send` go by each real agent's own record, and never by what its screen shows."""

import json

import pytest

from harness import INPUTLOCK, PATIENCE_S, hands_off, until
from harness.agents import (
    ALL_FIVE,
    all_five,
    await_prompt,
    begin_run,
    prompts,
    started,
    update_settings,
)
from harness.model import Call, Hold
from harness.scripts import in_background
from harness.world import write

FINDINGS = "\n\n".join(f"Finding {number}: look at line {number * 7919}." for number in range(60))


def asked(world, prompt, *replies):
    world.model.on(json.dumps(prompt)[1:-1], *replies)
    return world.ctl("ask", prompt)


def answers(world, pane, prompt, answer="FINE"):
    done = asked(world, prompt, answer)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{answer}\n", ""), pane.text()


@all_five
def test_right_after_the_launch_ask_gives_the_whole_answer_alone(world, name):
    pane = world.pane(*INPUTLOCK, *ALL_FIVE[name].command(world), rows=12, columns=80)
    until(lambda: "id" in world.status())
    answers(world, pane, "Say LGTM or CHANGES NEEDED", FINDINGS)


@all_five
def test_a_prompt_arrives_whatever_it_ends_in(world, name):
    write(world.project / "notes.md", "some notes")
    pane = started(world, name)
    for prompt in ["look at @notes.md", "the path is C:\\", "tabs\tand\n" * 12 + "an end"]:
        done = world.ctl("ask", prompt)
        assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr + pane.text()


@all_five
def test_two_of_a_kind_in_one_directory_each_give_their_own_answer(world, name):
    panes = [started(world, name) for _ in range(2)]
    world.model.on("the same text", "FIRST ANSWER", "SECOND ANSWER")
    scripts = [in_background(world, "--target", pane.id, "ask", "the same text") for pane in panes]
    printed = [script.communicate() for script in scripts]
    outputs = [answer.strip() for answer, _ in printed]
    assert sorted(outputs) == ["FIRST ANSWER", "SECOND ANSWER"], printed
    for pane, output in zip(panes, outputs):
        pane.shows(output)


RESUMING = {
    "pi": ["-c"],
    "claude": ["-c"],
    "codex": ["resume", "--last"],
    "opencode": ["-c"],
    "gemini": ["--resume", "latest"],
}


@all_five
def test_in_a_new_and_in_a_resumed_conversation(world, name):
    pane = started(world, name)
    answers(world, pane, "the task", "ONE")
    if name == "pi":
        pane.submit("/new")
        pane.lacks("ONE")
    else:
        cleared = world.ctl("--timeout", "15", "ask", "/new" if name == "opencode" else "/clear")
        # Codex writes nothing down for it.
        assert cleared.returncode == (8 if name == "codex" else 0), cleared.stderr + pane.text()
    answers(world, pane, "the task", "TWO")
    world.run("kill", world.status()["id"])
    pane.shows("[exit")
    pane = world.pane(*INPUTLOCK, *ALL_FIVE[name].command(world), *RESUMING[name])
    pane.shows("TWO")
    answers(world, pane, "the task", "THREE")


HOOKS = {
    "claude": (".claude/settings.json", "UserPromptSubmit"),
    "codex": (".codex/hooks.json", "UserPromptSubmit"),
    "gemini": (".gemini/settings.json", "BeforeAgent"),
}


@pytest.mark.agents
@pytest.mark.parametrize("name", HOOKS)
def test_a_hooks_refusal_is_told_with_its_reason_and_spoils_nothing(world, name):
    command = ALL_FIVE[name].command(world)
    file, event = HOOKS[name]
    script = "if grep -q forbidden; then echo no secrets please >&2; exit 2; fi"
    hooks = {event: [{"hooks": [{"type": "command", "command": script}]}]}
    update_settings(world, file, {"hooks": hooks})
    pane = world.pane(*INPUTLOCK, *command)
    if name == "codex":
        pane.shows("Trust all and continue", "DIALOG")
        pane.press("2")
        pane.press("\r")
    await_prompt(pane, name)
    answers(world, pane, "first task", "THE FIRST")
    for action in ("ask", "send"):
        refused = world.ctl(action, "a forbidden thing\nin two lines")
        assert (refused.returncode, refused.stdout) == (1, ""), pane.text()
        assert "a hook refused the prompt: no secrets please" in refused.stderr, pane.text()
    answers(world, pane, "second task", "THE SECOND")
    assert "forbidden" not in str(world.model.requests[-1])


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
@pytest.mark.parametrize("outlasts_the_handler", [False, True])
def test_behind_a_pi_run_and_a_slow_input_handler_ask_gets_its_own_answer(
    world, version, outlasts_the_handler
):
    world.extension(
        "slow",
        """pi.on("input", async ({ text }) => {
            if (text.includes("swallow")) return { action: "handled" };
            if (!text.includes("second")) return;
            require("node:fs").writeFileSync("handling", "");
            await new Promise((resolve) => setTimeout(resolve, 3000));
            return { action: "transform", text: `${text}, please` };
        })""",
    )
    pane = world.pi(version=version)
    hold = begin_run(world, pane, "first task", "THE OTHER'S")
    world.model.on("second task", "ITS OWN")
    asking = in_background(world, "ask", "second task")
    until((world.project / "handling").exists)
    if outlasts_the_handler:
        pane.shows("Follow-up: second task")
    hold.release()
    assert asking.communicate() == ("ITS OWN\n", ""), pane.text()
    swallowed = world.ctl("ask", "swallow this")
    assert swallowed.returncode == 1 and "an extension took" in swallowed.stderr


def test_an_answer_of_more_than_a_million_characters_is_whole(world):
    answer = ("word " * 20 + "\n\n") * 12_000 + "the end"
    pane = world.pi()
    answers(world, pane, "say a lot", answer)
    assert world.ctl("read").stdout == f"{answer}\n"


@pytest.mark.agents
def test_after_claudes_conversation_has_moved_to_the_background(world):
    pane = started(world, "claude")
    world.callback(world.run, ALL_FIVE["claude"].command(world)[0], "daemon", "stop", "--any")
    answers(world, pane, "first task", "THE OLD")
    pane.press("\x1b[D")
    pane.shows("enter to return")
    pane.press("\r")
    pane.lacks("enter to return")
    pane.shows("● THE OLD")
    answers(world, pane, "second task", "THE NEW")


@pytest.mark.agents
def test_claude_with_no_transcript_gives_8(world):
    world.env["CLAUDE_CODE_SKIP_PROMPT_HISTORY"] = "1"
    started(world, "claude")
    done = asked(world, "a task", "THE SCREEN")
    assert done.returncode == 8 and "THE SCREEN" in done.stdout


@pytest.mark.agents
def test_claudes_folder_is_found_behind_env(world):
    command = ALL_FIVE["claude"].command(world)
    folder = world.root / "elsewhere"
    write(folder / ".claude.json", (world.home / ".claude.json").read_text())
    pane = world.pane(*INPUTLOCK, "env", f"CLAUDE_CONFIG_DIR={folder}", *command)
    await_prompt(pane, "claude")
    answers(world, pane, "a task")


@pytest.mark.agents
def test_six_sends_at_once_all_arrive_once(world):
    pane = started(world, "claude")
    scripts = [in_background(world, "send", f"task number {number}.") for number in range(6)]
    assert [script.communicate()[1] for script in scripts] == [""] * 6, pane.text()
    world.ctl("wait")
    (transcript,) = world.home.glob(".claude/projects/*/*.jsonl")
    entries = map(json.loads, transcript.read_text().splitlines())
    said = str(
        [each for each in entries if each["type"] == "user" or "queued_command" in str(each)]
    )
    assert [said.count(f"task number {number}.") for number in range(6)] == [1] * 6
    assert all(f"task number {number}." in str(prompts(world)) for number in range(6))


@pytest.mark.agents
def test_after_geminis_pane_was_made_shorter(world):
    pane = started(world, "gemini")
    pane.resize(14, 100)
    hands_off(1)
    answers(world, pane, "a task")


@pytest.mark.agents
def test_geminis_log_is_found_where_a_macs_sandbox_puts_it(world):
    """Gemini sets this variable for itself inside that sandbox, and goes by it on any system."""
    world.env["SANDBOX"] = "sandbox-exec"
    pane = started(world, "gemini")
    answers(world, pane, "a task")
    assert list(world.home.glob(".cache/.gemini/tmp/*/chats/*.jsonl"))
    assert not list(world.home.glob(".gemini/tmp/*/chats/*.jsonl"))


@pytest.mark.agents
def test_in_codexs_sandbox_ctl_says_that_it_cannot_reach_them(world):
    pane = started(world, "codex")
    command = [ALL_FIVE["codex"].command(world)[0], "sandbox", "--", *INPUTLOCK, "ctl"]
    done = world.run(*command, "--target", pane.id, "status")
    assert done.returncode == 3 and "cannot reach" in done.stderr, done.stderr


@pytest.mark.agents
def test_another_of_opencodes_conversations_does_not_answer_for_ours(world):
    other, ours = Hold(), Hold()
    look = Call("glob", {"pattern": "*"})
    world.model.on("other job", [other, look], "THE OTHER ANSWER")
    world.model.on("our job", look, [ours, "OUR ANSWER"])
    pane = started(world, "opencode")
    pane.submit("other job")
    other.wait()
    world.ctl("keys", "ctrl+x", "n")
    pane.lacks("other job")
    script = in_background(world, "ask", "our job")
    ours.wait()

    world.ctl("keys", "ctrl+x", "l")
    pane.shows("Sessions")
    world.ctl("keys", "down", "enter")
    pane.shows("other job")
    other.release()
    pane.shows("THE OTHER ANSWER")
    answer, complaint = script.communicate(timeout=PATIENCE_S)
    ours.release()
    assert (script.returncode, answer) == (8, ""), complaint
