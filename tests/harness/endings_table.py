"""What `ctl ask` must give for each ending of each agent. harness.endings_live plays each."""

from typing import NamedTuple, Optional

from harness.agents import EVERY_RECIPE
from harness.endings_live import ANSWER, DONE, EARLIER, HALF, HALT_REASON, SO_FAR, SUMMARY


class Verdict(NamedTuple):
    """What one ask must give."""

    code: int
    answer: Optional[str] = None  # None where it prints a part of an answer, or the screen
    reason: str = ""  # on stderr


GOOD = Verdict(0, ANSWER)
KILLED = Verdict(5, "")
FAILED = Verdict(6)
HTTP_ERROR = Verdict(6, "", "scripted failure")
HALTED = Verdict(6, reason=HALT_REASON)
INTERRUPTED = Verdict(6, reason="interrupted")
AT_A_DIALOG = Verdict(7, "")
UNPROVEN = Verdict(8)
GOES_ON = Verdict(9, SO_FAR)
BEFORE = Verdict(0, EARLIER)


def on(names, *verdicts):
    return dict.fromkeys(names.split(), verdicts)


def on_all(*verdicts):
    return dict.fromkeys(EVERY_RECIPE, verdicts)


# For each ending and each agent that can have it, one verdict for each ask of the scene.
TABLE = {
    "good": on_all(GOOD),
    "http_error": on_all(HTTP_ERROR),
    "token_limit": on_all(FAILED),
    "filter": on_all(FAILED),
    # Some agents record an empty reply as an error of their own.
    "empty": on_all(UNPROVEN) | on("gemini copilot kimi", FAILED),
    "empty_after_a_tool": on_all(UNPROVEN) | on("gemini kimi", FAILED),
    "unknown_reason": (
        on("claude copilot kimi", UNPROVEN)
        | on("pi codex", Verdict(6, reason="novel_reason"))
        | on("opencode", GOOD)  # It asks the model again.
        | on("gemini qwen", Verdict(0, HALF))  # Neither record nor screen shows the reason.
    ),
    "compaction_then_good": on_all(BEFORE, GOOD),
    "compaction_then_error": on_all(BEFORE, HTTP_ERROR),
    "failed_compact_command": on("claude", GOOD, HTTP_ERROR),
    # Pi and Kimi tell the model that the tool was declined, and the run goes on.
    "declined": on_all(AT_A_DIALOG, FAILED) | on("pi kimi", AT_A_DIALOG, GOOD),
    # The hooks of the other agents can refuse a tool or prolong a run, but cannot halt one.
    "halted_at_the_end": on("claude codex gemini", HALTED),
    "halted_at_a_tool": on("claude gemini", HALTED) | on("pi", FAILED),
    "stop_hook_overruled": on("claude", Verdict(6, reason="consecutive times"))
    | on("qwen", Verdict(6, reason="ending the turn.\n")),
    "interrupted": on_all(INTERRUPTED),
    "killed": on_all(KILLED),
    # Pi and opencode have no background work. Codex and Gemini take no turn when a shell ends.
    "shell_then_good": on("claude copilot qwen kimi", GOES_ON, GOOD)
    | on("codex gemini", GOES_ON, UNPROVEN),
    "shell_then_error": on("claude copilot qwen kimi", GOES_ON, HTTP_ERROR),
    # Qwen logs a shell's end only after the turn, so it is a race whether that gives 0 or 9.
    "shell_within_the_turn": on("claude codex gemini copilot kimi", GOOD),
    "shell_stopped": on("claude copilot qwen kimi", GOOD),
    "shell_awaited": on("copilot kimi", GOOD),
    "shell_outlasts_its_call": on("claude copilot kimi", GOES_ON, GOOD),
    "shell_moved_by_the_user": on("claude qwen kimi", GOES_ON, GOOD),
    "shell_detached": on("copilot", GOES_ON, GOOD),
    "shell_detached_and_stopped": on("copilot", GOOD),
    "shell_detached_and_awaited": on("copilot", GOOD),
    "earlier_server": on("claude codex gemini copilot qwen kimi", GOES_ON, GOOD),
    "earlier_server_looked_at": on("copilot", GOES_ON, GOOD),
    # Codex alone takes no further turn when its subagent ends.
    "subagent": on("claude copilot qwen kimi", GOES_ON, GOOD) | on("codex", GOES_ON, UNPROVEN),
    "subagent_fails": on("claude copilot qwen kimi", GOES_ON, GOOD)
    | on("codex", GOES_ON, UNPROVEN),
    "subagent_v2": on("codex", GOES_ON, UNPROVEN),
    "subagent_v2_fails": on("codex", GOES_ON, UNPROVEN),
}
CASES = [(name, ending) for name in EVERY_RECIPE for ending in TABLE if name in TABLE[ending]]
# These need real processes: the wrapper ends with a killed agent, and Gemini's shell is a pid.
UNRECORDED = [
    *((name, "killed") for name in EVERY_RECIPE),
    *(
        ("gemini", ending)
        for ending in ("shell_then_good", "shell_within_the_turn", "earlier_server")
    ),
]
RECORDED = [case for case in CASES if case not in UNRECORDED]


def check(name, ending, results):
    verdicts = TABLE[ending][name]
    assert [result.code for result in results] == [verdict.code for verdict in verdicts], results
    for result, verdict in zip(results, verdicts):
        if verdict.answer is not None:
            assert result.answer.removesuffix("\n") == verdict.answer, result
        assert SUMMARY not in result.answer, result
        assert verdict.reason in result.complaint, result
        assert bool(result.complaint) == bool(result.code), result
        assert (DONE in result.row) == (result.code == 0), result
        assert result.code == 0 or DONE not in "".join(result.passing_rows), result
        assert not result.is_early, result
