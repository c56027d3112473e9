"""A resize loses no line that a bare terminal keeps, and leaves no banner behind."""

import sys

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.judges import TmuxJudge, XtermJudge, wait_for, written
from harness.puppet import WORKING, Puppet

pytestmark = pytest.mark.parametrize("judge", [TmuxJudge, XtermJudge], ids=["tmux", "xterm.js"])

LINES = "".join(f"line {number}\r\n" for number in range(40))
SCREENS = {
    "bottom": LINES + "prompt",
    "middle": "one\r\ntwo\r\nprompt",
    "top": "prompt",
    "text below": LINES + "prompt\r\n" + "footer-" * 8 + "\r\nlast\x1b[2A\x1b[7G",
}
DRAG = [(rows, 40 + rows) for rows in [*range(19, 8, -1), *range(9, 30), *range(30, 14, -1)]]
MOVES = {
    "taller": [(30, 70)],
    "shorter": [(12, 70)],
    "wider": [(20, 100)],
    "narrower": [(20, 32)],
    "smaller": [(12, 32)],
    "drag": DRAG,
}
STREAM = """
import os, sys, time
print(end=sys.argv[1])
number = 0
while not os.path.exists("stop"):
    print("line", number, flush=True)
    number += 1
    time.sleep(0.01)
print("end", number, flush=True)
time.sleep(600)
"""


def move(terminal, sizes, spare_rows=0):
    for rows, columns in sizes:
        terminal.resize(rows + spare_rows, columns)
        hands_off(0.01)


def wait_for_size(puppet, sizes):
    """The banner shows before the wrapper hears of a size, so only the agent can tell."""
    until(lambda: puppet.size() == sizes[-1], puppet.size)


def above_the_banner(terminal):
    until(lambda: "WATCH" in terminal.banner(), lambda: written(terminal)[-30:])
    return written(terminal)[:-1]


@pytest.mark.parametrize("sizes", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("screen", SCREENS.values(), ids=SCREENS)
def test_a_resize_of_a_still_screen(world, judge, screen, sizes):
    terminals = []
    for spare_rows, wrapper in enumerate([[], INPUTLOCK]):
        puppet = Puppet(world, f"puppet-{spare_rows}")
        terminal = judge(world, [*wrapper, *puppet.argv], 20 + spare_rows, 70)
        puppet.say(WORKING + screen)
        wait_for(terminal, "prompt")
        if wrapper:
            wait_for(terminal, "WATCH")
        hands_off()
        move(terminal, sizes, spare_rows)
        wait_for_size(puppet, sizes)
        puppet.say("!")
        wait_for(terminal, "!")
        terminals.append(terminal)
    bare, wrapped = written(terminals[0]), above_the_banner(terminals[1])
    assert not [line for line in wrapped if "WATCH" in line or "unlocks" in line]
    if (judge, screen, sizes) == (XtermJudge, SCREENS["text below"], MOVES["narrower"]):
        # Once the banner has wrapped, xterm.js takes the footer for the cursor's row, and cuts it.
        assert wrapped == [*LINES.split("\r\n")[:-1], "prompt!", ("footer-" * 8)[:32], "last"]
        return
    # A terminal that shrinks drops rows below the cursor, and the banner's row goes first.
    assert wrapped[: len(bare) - 1] == bare[:-1]
    if screen == "prompt" and wrapped == ["prompt", "!"] and judge is TmuxJudge:
        return  # The banner's wrap has pushed the first row into history, and the cursor stayed.
    assert wrapped[len(bare) - 1].startswith(bare[-1])
    assert all(line in screen for line in wrapped[len(bare) :])


@pytest.mark.parametrize("screen", ["bottom", "middle"])
def test_a_window_narrower_than_the_banner(world, judge, screen):
    puppet = Puppet(world)
    terminal = judge(world, [*INPUTLOCK, *puppet.argv], 21, 70)
    puppet.say(WORKING + SCREENS[screen])
    wait_for(terminal, "WATCH")
    hands_off()
    terminal.resize(21, 16)
    wait_for_size(puppet, [(20, 16)])
    puppet.say("!")
    wait_for(terminal, "!")
    # tmux makes room for the wrapped banner at the top, which can take the cursor's row with it.
    assert "".join(above_the_banner(terminal)) == SCREENS[screen].replace("\r\n", "") + "!"


@pytest.mark.parametrize("sizes", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("wrapper", [[], INPUTLOCK], ids=["bare", "wrapped"])
def test_a_resize_while_output_streams(world, judge, wrapper, sizes):
    terminal = judge(world, [*wrapper, sys.executable, "-c", STREAM, WORKING], 20, 70)
    wait_for(terminal, "line 40")
    move(terminal, sizes)
    wait_for(terminal, f"line {len(written(terminal)) + 60}")
    (world.project / "stop").touch()
    wait_for(terminal, "end ")
    *lines, end = above_the_banner(terminal) if wrapper else written(terminal)
    expected = [f"line {number}" for number in range(int(end.split()[1]))]
    assert lines == expected
