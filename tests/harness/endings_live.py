"""How to bring each real agent to each ending. Each function in SCENES plays one of them."""

import contextlib
import json
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from harness import INPUTLOCK, PATIENCE_S, hands_off, until
from harness.agents import EVERY_RECIPE, await_prompt, update_settings
from harness.model import Call, End, Fail, Hold
from harness.scripts import in_background
from harness.world import write

DONE = "✓ done"
PROMPT = "do the task"
ANSWER = "THE ANSWER"
HALF = "HALF AN ANSWER"
SO_FAR = "THE WORK HAS BEGUN"
SUMMARY = "THE SUMMARY"
EARLIER = " ".join(str(number * 7919) for number in range(60))
HALT_REASON = "the hook says stop"
RETRIES = 30  # An agent may ask again after a bad reply, and must then get the same.
TURN_END_S = 10  # An ask that waits for background work must not hold up a recording.
NOTICE_S = 3  # for an agent to notice that a shell has ended, of which it shows no sign
MOVABLE_AFTER_S = 6  # Only a command that has run for a while can be moved to the background.
SIZE = {"rows": 30, "columns": 100}

HARMLESS_CALLS = {
    "pi": Call("bash", {"command": "echo hello"}),
    "claude": Call("Bash", {"command": "echo hello"}),
    "codex": Call("exec_command", {"cmd": "echo hello"}),
    "kimi": Call("Glob", {"pattern": "*"}),
}
GLOB = Call("glob", {"pattern": "*"})
NEARLY_FULL = {
    "pi": 120_000,
    "claude": 990_000,
    "codex": 260_000,
    "opencode": 99_000,
    "gemini": 900_000,
    "copilot": 125_000,
    "qwen": 172_000,
    "kimi": 250_000,
}
# Words of the request by which each agent asks for a summary.
ASKS_FOR_A_SUMMARY = {
    "pi": "checkpoint",
    "claude": "detailed summary",
    "codex": "CHECKPOINT COMPACTION",
    "opencode": "summary",
    "gemini": "state_snapshot",
    "copilot": "summary",
    "qwen": "<analysis> block",
    "kimi": "summary",
}
HOOK_FILES = {
    "claude": ".claude/settings.json",
    "codex": ".codex/hooks.json",
    "gemini": ".gemini/settings.json",
    "qwen": ".qwen/settings.json",
}
# It also ends when its world is removed, since some agents leave it running.
UNTIL_GO = "until [ -e go ] || [ ! -e tests.sh ]; do sleep 0.1; done"
RUNS_SHELLS_UNASKED = {
    "claude": ["--allowedTools=Bash"],
    "codex": ["--sandbox", "danger-full-access"],
    "gemini": ["--yolo"],
    "copilot": ["--allow-all-tools"],
    "qwen": ["--yolo"],
    "kimi": ["--yolo"],
}
IN_THE_BACKGROUND = {
    "claude": {"run_in_background": True},
    "codex": {"yield_time_ms": 250},
    "gemini": {"is_background": True},
    "copilot": {"mode": "async"},
    "qwen": {"is_background": True},
    "kimi": {"run_in_background": True},
}
# With these options, a command in the foreground soon outlasts its call.
OUTLASTS_ITS_CALL = {
    "claude": {"timeout": 1000},
    "copilot": {"initial_wait": 1},  # It waits 30 s all the same.
    "kimi": {"timeout": 1},
}
DETACHED = {"copilot": {"mode": "async", "detach": True}}
# The parameter that takes a shell's id, and where the result of its start gives that.
SHELL_IDS = {
    "claude": ("task_id", r"background with ID: (\w+)"),
    "copilot": ("shellId", r"background with shellId: (\d+)"),
    "qwen": ("task_id", r"\\nid: (bg_\w+)"),
    "kimi": ("task_id", r"task_id: (bash-\w+)"),
}
SUBJOB = {"description": "look", "prompt": "the subjob"}
BACKGROUND_SUBAGENTS = {
    "claude": Call("Agent", {**SUBJOB, "run_in_background": True}),
    "copilot": Call("task", {**SUBJOB, "name": "look", "agent_type": "task", "mode": "background"}),
    "qwen": Call("agent", {**SUBJOB, "run_in_background": True}),
    "kimi": Call("Agent", {**SUBJOB, "run_in_background": True}),
}


class Result(NamedTuple):
    """What one `ask` gave, and the bottom row after it."""

    code: int
    answer: str
    complaint: str
    row: str
    is_early: bool = False  # It returned while the work still went on.
    passing_rows: Sequence[str] = ()  # Only a replay sees each row that shows meanwhile.


class Stage:
    """A real agent in a wrapper, and the results of the asks so far."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.command = EVERY_RECIPE[name].command(world)
        self.harmless_call = HARMLESS_CALLS.get(name, GLOB)
        self.results = []
        self.pane = None
        self._asking = None
        self._is_early = False
        world.env["CLAUDE_CODE_TMPDIR"] = str(world.root)  # Claude keeps a task's output there.
        world.env["KIMI_LOOP_MAX_ATTEMPTS_PER_STEP"] = "2"  # It would try for minutes.
        if name == "pi":
            world.extension("gate", "")

    def start(self, has_hooks=False):
        self.pane = self.world.pane(*INPUTLOCK, *self.command, **SIZE)
        if has_hooks and self.name == "codex":
            self.pane.shows("Trust all and continue", "DIALOG")
            self.pane.press("2")
            self.pane.press("\r")
        await_prompt(self.pane, self.name)

    def script(self, *replies, words=PROMPT):
        """The last reply is given as often as the agent asks."""
        self.world.model.on(words, *replies, *replies[-1:] * RETRIES)

    def ctl(self, *arguments):
        self.world.ctl(*arguments)

    def begin(self, *arguments):
        self._asking = in_background(self.world, "ask", *arguments)

    def let_it_wait(self):
        hands_off(1)
        self._is_early = self._asking.poll() is not None

    def collect(self, patience_s=2 * PATIENCE_S):
        try:
            answer, complaint = self._asking.communicate(timeout=patience_s)
        except subprocess.TimeoutExpired:
            self._asking.terminate()
            answer, complaint = "", "ask never returned"
        code = self._asking.wait()
        if code == 0:  # The row can reach the terminal a moment after the reply.
            with contextlib.suppress(AssertionError):
                self.pane.banner_shows(DONE)
        self.results.append(Result(code, answer, complaint, self.row(), self._is_early))

    def row(self):
        return self.pane.banner()

    def ask(self, *arguments):
        self.begin(*arguments)
        self.collect()


def slowly(text):
    """Claude reports no work for a run that is over at once, and the row then tells of none."""
    return [Hold.persistent(1), text]


def replying(*replies):
    def play(stage):
        stage.script(*replies, words="")  # After a cut, Pi compacts the prompt away and goes on.
        stage.start()
        stage.ask(PROMPT)

    return play


def good(stage):
    replying(["I will look.", stage.harmless_call], slowly(ANSWER))(stage)


def empty_after_a_tool(stage):
    replying(["I will look.", stage.harmless_call], [End()])(stage)


def unknown_reason(stage):
    """opencode asks again for as long as it gets this reason."""
    way_out = [ANSWER] if stage.name == "opencode" else []
    replying([HALF, End("novel_reason")], *way_out)(stage)


def compacting_before(last_reply):
    def play(stage):
        world, name = stage.world, stage.name
        if name == "opencode":
            file = ".config/opencode/opencode.json"
            providers = json.loads((world.home / file).read_text())["provider"]
            providers["mock"]["models"]["m"] = {"limit": {"context": 100_000, "output": 4000}}
            update_settings(world, file, {"provider": providers})
        summary = f"<state_snapshot>{SUMMARY}: carry on now</state_snapshot>"
        world.model.summary = summary
        # Qwen takes this count for what the summary has saved.
        summaries = [[summary, End(tokens=NEARLY_FULL[name] - 20_000)]] * RETRIES
        world.model.on(ASKS_FOR_A_SUMMARY[name], *summaries, needs_tools=False)
        stage.script(last_reply, words="next steps, or" if name == "opencode" else "carry on now")
        stage.script(slowly(EARLIER), words="an earlier task")
        full = ["I will look.", stage.harmless_call, End(tokens=NEARLY_FULL[name])]
        stage.script(full, last_reply)
        stage.start()
        stage.ask("an earlier task")  # Some agents compact only what came before the prompt.
        stage.ask(PROMPT)

    return play


def failed_compact_command(stage):
    stage.script(slowly(ANSWER))
    stage.world.model.on(ASKS_FOR_A_SUMMARY[stage.name], *[Fail(400)] * RETRIES, needs_tools=False)
    stage.start()
    stage.ask(PROMPT)
    stage.ask("/compact")


def declined(stage):
    EVERY_RECIPE[stage.name].command(stage.world)  # This gives Pi its dialog back.
    stage.script(["I will try.", EVERY_RECIPE[stage.name].shell("touch made")], ANSWER)
    stage.start()
    stage.ask(PROMPT)
    stage.pane.shows(EVERY_RECIPE[stage.name].dialog)
    stage.ctl("keys", "escape")
    stage.ask("--resume")
    assert not (stage.world.project / "made").exists()


def halt_at(stage, event):
    add_hook(stage, event, {"continue": False, "stopReason": HALT_REASON})


def add_hook(stage, event, verdict):
    output = json.dumps(verdict)
    hooks = {event: [{"hooks": [{"type": "command", "command": f"echo '{output}'"}]}]}
    update_settings(stage.world, HOOK_FILES[stage.name], {"hooks": hooks})


def halted_at_the_end(stage):
    halt_at(stage, "AfterAgent" if stage.name == "gemini" else "Stop")
    stage.script(HALF)
    stage.start(has_hooks=True)
    stage.ask(PROMPT)


def stop_hook_overruled(stage):
    """The hook never lets the run end, so at last the agent ends it anyway."""
    add_hook(stage, "Stop", {"decision": "block", "reason": "the tests fail"})
    stage.script(HALF, words="")
    stage.start()
    stage.ask(PROMPT)


def halted_at_a_tool(stage):
    if stage.name == "pi":
        verdict = json.dumps({"block": True, "terminate": True, "reason": HALT_REASON})
        stage.world.extension("gate", f'pi.on("tool_call", () => ({verdict}))')
    else:
        halt_at(stage, "AfterTool" if stage.name == "gemini" else "PostToolUse")
    stage.script([HALF, stage.harmless_call], ANSWER)
    stage.start(has_hooks=True)
    stage.ask(PROMPT)


def begin_an_answer(stage):
    hold = Hold()
    stage.script([f"{HALF}\n\n", "and more\n\n", hold])
    stage.start()
    stage.begin(PROMPT)
    hold.wait()
    stage.pane.shows(HALF)
    stage.pane.banner_shows("WATCH")


def interrupted(stage):
    begin_an_answer(stage)
    stage.ctl("interrupt")
    stage.collect()


def killed(stage):
    begin_an_answer(stage)
    spared = (stage.pane.pid(), int(stage.world.status()["id"]))
    for pid in set(stage.pane.processes()) - set(spared):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    stage.collect()


def background_shell(stage, ways=IN_THE_BACKGROUND):
    """The call of a command that lasts until the project has a file named go."""
    stage.command += RUNS_SHELLS_UNASKED[stage.name]
    write(stage.world.project / "tests.sh", f"{UNTIL_GO}; rm -f go")
    options = ways.get(stage.name, {})
    if stage.name == "codex":
        return Call("exec_command", {"cmd": "sh tests.sh", **options})
    return EVERY_RECIPE[stage.name].shell("sh tests.sh", **options)


def shell_within_the_turn(stage):
    hold = Hold()
    stage.script(background_shell(stage), [hold, stage.harmless_call], ANSWER)
    stage.start()
    stage.begin(PROMPT)
    hold.wait()
    go = write(stage.world.project / "go", "")
    until(lambda: not go.exists(), stage.pane.text)
    hands_off(NOTICE_S)
    hold.release()
    stage.collect()


def call_about_a_shell(stage, tool, ways, **arguments):
    """The model calls this tool on its own shell, whose id is known only once that has begun."""
    hold = Hold()
    stage.script(background_shell(stage, ways), [hold, Call(tool, arguments)], ANSWER)
    stage.start()
    stage.begin(PROMPT)
    hold.wait()
    parameter, pattern = SHELL_IDS[stage.name]
    arguments[parameter] = re.findall(pattern, json.dumps(stage.world.model.requests))[-1]
    hold.release()


def shell_stopped(stage, ways=IN_THE_BACKGROUND):
    tools = {"copilot": "stop_bash", "qwen": "task_stop"}
    call_about_a_shell(stage, tools.get(stage.name, "TaskStop"), ways)
    stage.collect()


def shell_awaited(stage, ways=IN_THE_BACKGROUND):
    if stage.name == "copilot":
        call_about_a_shell(stage, "read_bash", ways, delay=60)
    else:
        call_about_a_shell(stage, "TaskOutput", ways, timeout=60)
    stage.let_it_wait()
    write(stage.world.project / "go", "")
    stage.collect()


def start_a_shell(stage, *follow_up, ways=IN_THE_BACKGROUND):
    stage.script(background_shell(stage, ways), SO_FAR, *follow_up)
    stage.start()
    stage.begin(PROMPT)
    if stage.name == "copilot" and ways is OUTLASTS_ITS_CALL:
        hands_off(30)
    stage.pane.shows(SO_FAR)
    stage.collect(TURN_END_S)


def resume_until_the_shell_ends(stage):
    stage.begin("--resume")
    stage.let_it_wait()
    write(stage.world.project / "go", "")
    stage.collect()


def shell_followed_by(reply, ways=IN_THE_BACKGROUND):
    def play(stage):
        start_a_shell(stage, reply, ways=ways)
        resume_until_the_shell_ends(stage)

    return play


def shell_moved_by_the_user(stage):
    stage.script(background_shell(stage, ways={}), SO_FAR, ANSWER)
    stage.start()
    stage.begin(PROMPT)
    stage.pane.shows("tests.sh")
    hands_off(MOVABLE_AFTER_S)
    stage.ctl("keys", "ctrl+b")
    stage.collect(TURN_END_S)
    resume_until_the_shell_ends(stage)


def earlier_server_looked_at(stage):
    start_a_shell(stage)
    look = Call("read_bash", {"shellId": "0", "delay": 1})
    stage.script(look, ANSWER, words="another task")
    stage.ask("another task")


def earlier_server(stage):
    start_a_shell(stage)
    stage.begin("--resume")  # It waits for ever, and must hold back no other prompt.
    stage.script(slowly(ANSWER), words="another task")
    stage.ask("another task")


def subagent(last_step, protocol=1):
    """Codex has two protocols for its subagents."""

    def play(stage):
        world, hold = stage.world, Hold()
        if stage.name == "qwen":  # It would ask before it starts a subagent.
            stage.command.append("--yolo")
        if stage.name in BACKGROUND_SUBAGENTS:
            call = BACKGROUND_SUBAGENTS[stage.name]
        elif protocol == 1:
            call = Call("spawn_agent", {"message": "the subjob"}, "multi_agent_v1")
        else:
            stage.command += ["--enable", "multi_agent_v2"]
            task = {"message": "the subjob", "task_name": "look", "fork_turns": "all"}
            call = Call("spawn_agent", task, "collaboration")
        stage.script([hold, stage.harmless_call], last_step, words="the subjob")
        stage.script(call, SO_FAR, ANSWER)
        stage.start()
        stage.begin(PROMPT)
        hold.wait()
        stage.pane.shows(SO_FAR)
        stage.collect(TURN_END_S)
        stage.begin("--resume")
        stage.let_it_wait()
        requests = len(world.model.requests)
        hold.release()
        until(lambda: len(world.model.requests) > requests, stage.pane.text)
        stage.collect()

    return play


SCENES = {
    "good": good,
    "http_error": replying(Fail(400)),
    "token_limit": replying([HALF, End("length")]),
    "filter": replying([HALF, End("filter")]),
    "empty": replying([End()]),
    "empty_after_a_tool": empty_after_a_tool,
    "unknown_reason": unknown_reason,
    "compaction_then_good": compacting_before(ANSWER),
    "compaction_then_error": compacting_before(Fail(400)),
    "failed_compact_command": failed_compact_command,
    "declined": declined,
    "halted_at_the_end": halted_at_the_end,
    "halted_at_a_tool": halted_at_a_tool,
    "stop_hook_overruled": stop_hook_overruled,
    "interrupted": interrupted,
    "killed": killed,
    "shell_then_good": shell_followed_by(ANSWER),
    "shell_then_error": shell_followed_by(Fail(400)),
    "shell_within_the_turn": shell_within_the_turn,
    "shell_stopped": shell_stopped,
    "shell_awaited": shell_awaited,
    "shell_outlasts_its_call": shell_followed_by(ANSWER, OUTLASTS_ITS_CALL),
    "shell_moved_by_the_user": shell_moved_by_the_user,
    "shell_detached": shell_followed_by(ANSWER, DETACHED),
    "shell_detached_and_stopped": lambda stage: shell_stopped(stage, DETACHED),
    "shell_detached_and_awaited": lambda stage: shell_awaited(stage, DETACHED),
    "earlier_server": earlier_server,
    "earlier_server_looked_at": earlier_server_looked_at,
    "subagent": subagent("THE SUBAGENT'S"),
    "subagent_fails": subagent(Fail(400)),
    "subagent_v2": subagent("THE SUBAGENT'S", protocol=2),
    "subagent_v2_fails": subagent(Fail(400), protocol=2),
}
