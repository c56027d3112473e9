"""Where a scroll region would cost scrollback, no row is reserved and the title shows the lock."""

import pytest

from harness import INPUTLOCK, until
from harness.judges import TmuxJudge, XtermJudge, ZellijJudge, wait_for, written
from harness.puppet import DONE, WORKING, Puppet

JUDGES = {"zellij": ZellijJudge, "tmux": TmuxJudge, "xterm.js": XtermJudge}


@pytest.mark.parametrize("wrapper", [[], INPUTLOCK], ids=["bare", "wrapped"])
def test_zellij_keeps_every_line(world, wrapper):
    puppet = Puppet(world)
    terminal = ZellijJudge(world, [*wrapper, *puppet.argv], 24, 80)
    lines = [f"line {number}" for number in range(200)]
    puppet.say(WORKING + "\r\n".join(lines))
    wait_for(terminal, lines[-1])
    assert written(terminal) == lines


def titled(world, judge, argv):
    """The command runs under a shell's title, and believes that it is in zellij."""
    script = r"""printf '\033]2;shell\007'; ZELLIJ=0 "$@"; echo ended; exec cat"""
    return judge(world, ["sh", "-c", script, "sh", *argv], 24, 120)


@pytest.mark.parametrize("judge", JUDGES.values(), ids=JUDGES)
def test_the_lock_shows_beside_the_agents_title(world, judge):
    puppet = Puppet(world)
    terminal = titled(world, judge, [*INPUTLOCK, *puppet.argv])
    puppet.say(WORKING)
    until(lambda: "WATCH" in terminal.title(), terminal.title)
    puppet.say("\x1b]0;agent\x07")
    until(lambda: "WATCH" in terminal.title() and "agent" in terminal.title(), terminal.title)
    puppet.say(DONE)
    until(lambda: terminal.title() == "agent", terminal.title)


@pytest.mark.parametrize("judge", JUDGES.values(), ids=JUDGES)
@pytest.mark.parametrize("wrapper", [[], [*INPUTLOCK, "--watch"]], ids=["bare", "wrapped"])
def test_the_shells_title_is_back_at_the_end(world, judge, wrapper):
    command = ["sh", "-c", "until [ -e stop ]; do sleep 0.05; done"]
    terminal = titled(world, judge, [*wrapper, *command])
    until(lambda: ("WATCH" if wrapper else "shell") in terminal.title(), terminal.title)
    (world.project / "stop").touch()
    wait_for(terminal, "ended")
    # xterm.js keeps no stack of titles unless it is told to. An empty title is its default one.
    expected = "" if wrapper and judge is XtermJudge else "shell"
    until(lambda: terminal.title() == expected, terminal.title)
