"""A command leaves the same text with the wrapper as without, even on a slow terminal."""

import functools

import pytest

from harness import INPUTLOCK, until
from harness.judges import TmuxJudge, XtermJudge, wait_for, written
from harness.puppet import WORKING, Puppet
from harness.terminals import TOGGLE

JUDGES = {
    "tmux": TmuxJudge,
    "xterm.js": XtermJudge,
    "slow": functools.partial(XtermJudge, delay=1.0),
}
pytestmark = pytest.mark.parametrize("judge", JUDGES.values(), ids=JUDGES)

FLOOD = "a line of the flood\r\n" * 15_000
# The banner is drawn again after each step.
STEPS = {
    "at once": ["ab\x1b7cd", "\x1b8X"],
    "twice": ["ab\x1b[scd", "\x1b[uX\r\nmore", "\x1b[uYZ"],
    "from afar": ["ab\x1b7\x1b[2;30Hfar", "\x1b8X\x1b[3;30Hfar", "\x1b8YZ", "!"],
    "over a scroll": ["ab\x1b7\r\n1\r\n2\r\n3\r\n4\r\n5\r\n6\x1b[2A", "X", "\x1b8Y"],
    "over an erasure": ["ab\x1b7cd\r\nef", "\x1b8\x1b[JX", "\x1b8YZ"],
    "over a flood": [FLOOD + "\x1b[3;5H\x1b7\x1b[12H" + FLOOD, "\x1b8X", "Y"],
}


def after_some_lines(argv):
    return ["sh", "-c", 'seq 7; exec "$@"', "sh", *argv]


def say(puppet, text):
    before = puppet.heard().count(b"\x1b[0n")
    puppet.say(text + "\x1b[5n")
    until(lambda: puppet.heard().count(b"\x1b[0n") > before)


def redraw_banner(terminal):
    until(lambda: "WATCH" in terminal.banner(), terminal.banner)
    terminal.send(TOGGLE)
    until(lambda: "OVERRIDE" in terminal.banner(), terminal.banner)
    terminal.send(TOGGLE)
    until(lambda: "WATCH" in terminal.banner(), terminal.banner)


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_a_saved_cursor_comes_back(world, judge, steps):
    puppets = Puppet(world, "bare"), Puppet(world, "wrapped")
    bare = judge(world, after_some_lines(puppets[0].argv), 12, 60)
    wrapped = judge(world, after_some_lines([*INPUTLOCK, *puppets[1].argv]), 13, 60)
    for step in steps:
        for puppet in puppets:
            say(puppet, WORKING + step)
        redraw_banner(wrapped)
    assert wrapped.history()[-41:-1] == bare.history()[-40:]
    assert puppets[1].heard() == puppets[0].heard()


@pytest.mark.parametrize("wrapper", [[], INPUTLOCK], ids=["bare", "wrapped"])
def test_no_answer_is_left_for_the_shell(world, judge, wrapper):
    # Answers come in order, so any that is still due comes before this one.
    listen = r"stty raw -echo; printf '\033[5n'; dd bs=1 count=4 2>/dev/null | tr '\033' E"
    script = f'"$@"; {listen}; echo " heard"; exec cat'
    terminal = judge(world, ["sh", "-c", script, "sh", *wrapper, "echo", "done"], 12, 60)
    wait_for(terminal, "heard")
    assert written(terminal) == ["done", "E[0n heard"]


@pytest.mark.parametrize("text", ["x" * 60, "x" * 58 + "\x1b[31myz\x1b[m"], ids=["plain", "red"])
@pytest.mark.parametrize("wrapper", [[], [*INPUTLOCK, "--watch"]], ids=["bare", "wrapped"])
def test_the_last_column_is_kept_at_the_end(world, judge, wrapper, text):
    script = 'seq 20; "$@"; printf prompt; exec cat'
    terminal = judge(world, ["sh", "-c", script, "sh", *wrapper, "printf", text], 12, 60)
    wait_for(terminal, "rompt")
    assert written(terminal)[-1].index("prompt") == 60


@pytest.mark.parametrize("command", ["tput init", "tput reset", "tput clear"])
def test_a_reset_copies_no_banner(world, judge, command):
    script = f"stty -echo; seq 20; read go; TERM=xterm-256color {command}; seq 30; echo end; cat"
    argv = ["sh", "-c", f'printf %s "$0"; {script}', WORKING]
    bare = judge(world, argv, 12, 60)
    wrapped = judge(world, [*INPUTLOCK, *argv], 13, 60)
    wait_for(bare, "20")
    wait_for(wrapped, "WATCH")
    wrapped.send(TOGGLE)
    wait_for(wrapped, "OVERRIDE")
    for terminal in (bare, wrapped):
        until(lambda t=terminal: t.send("\r") or "end" in written(t))
    assert [line for line in wrapped.history()[:-1] if line] == written(bare)
