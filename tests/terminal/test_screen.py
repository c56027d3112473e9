"""The screen model, with tmux as its judge."""

import random

import pytest

from harness import until
from harness.puppet import Puppet
from harness.recordings import recording
from harness.streams import COLUMNS, ROWS, random_stream
from inputlock import BACKLOG_LIMIT, Mirror, Screen


class Judge:
    def __init__(self, world, rows=ROWS, columns=COLUMNS):
        self._puppet = Puppet(world)
        self.pane = world.pane(*self._puppet.argv, rows=rows, columns=columns)

    def show(self, data):
        answers = self._puppet.heard().count(b"\x1b[0n")
        self._puppet.say(b"\x1b[?1049l\x1bc\x1b7" + data + b"\x1b[5n")
        until(lambda: self._puppet.heard().count(b"\x1b[0n") > answers)

    def cells(self):
        """Each row with its styles, in the model's own spelling."""
        screen = Screen(len(self.pane.lines()), int(self.pane["pane_width"]))
        capture = self.pane.tmux("capture-pane", "-peN", "-t", self.pane.id)
        screen.feed(capture[:-1].replace("\n", "\r\n").encode())
        return [screen.styled(y) for y in range(screen.rows)]


def text(screen):
    return [screen.line(y).rstrip() for y in range(screen.rows)]


@pytest.mark.parametrize("wide", [False, True])
def test_random_streams(world, wide):
    judge = Judge(world)
    for seed in range(40):
        stream, screen = random_stream(random.Random(seed), wide), Screen(ROWS, COLUMNS)
        screen.feed(stream)
        judge.show(stream)
        assert (text(screen), (screen.y, screen.x)) == (judge.pane.lines(), judge.pane.cursor()), (
            seed
        )


@pytest.mark.parametrize(
    "name", ["pi-fullscreen", "pi-regular", "claude", "codex", "opencode", "gemini"]
)
def test_recorded_agents_and_their_redraw(world, name):
    judge, frames = Judge(world, 29, 100), recording(name)
    for count in range(1, len(frames) + 1):
        stream, screen = b"".join(data for _, data in frames[:count]), Screen(29, 100)
        screen.feed(stream)
        judge.show(stream)
        assert (text(screen), (screen.y, screen.x)) == (judge.pane.lines(), judge.pane.cursor())
    cells = judge.cells()
    judge.show((screen.redraw() + screen.cursor()).encode())
    assert (judge.cells(), judge.pane.cursor()) == (cells, (screen.y, screen.x))


@pytest.mark.parametrize(
    ("stream", "lines"),
    [
        ("你好\x1b[2Gx", [" x好"]),
        ("你好\x1b[3Gx", ["你x"]),
        ("abcde你", ["abcde", "你"]),
        ("\x1b[?7labcdefgh", ["abcdeh"]),
        ("\x1b(0lqk\x1b(Bq", ["┌─┐q"]),
        ("\x1b)0\x0eq\x0fq", ["─q"]),
        ("a\tb\x1b[Zc", ["c    b"]),
        ("main\x1b[?1049hother\x1b[?1049l!", ["main!"]),
        ("a\x1bP1;2qignored\x1b\\b\x1b]0;title\x07c", ["abc"]),
        ("a\xe9\x1b[99999999999999999999Cb", ["aé   b"]),
    ],
)
def test_cases(stream, lines):
    screen = Screen(3, 6)
    screen.feed(stream.encode())
    assert text(screen) == [*lines, "", ""][:3]


def test_a_link_is_redrawn_and_closed():
    screen = Screen(2, 10)
    screen.feed(b"\x1b]8;;file:///x\x07\x1b[1mab\x1b]8;;\x07c")
    assert screen.styled(0) == "\x1b[0;1m\x1b]8;;file:///x\x07ab\x1b]8;;\x1b\\\x1b[0;1mc\x1b[0m"


def test_a_flood_loses_its_oldest_part_and_the_model_knows():
    mirror = Mirror(5, 20)
    mirror.feed(b"\x1b[2J", (False, (0, 4)), 0.0)
    assert not mirror.current().stale
    for number in range(2000):
        mirror.feed(b"%d\r\n" % number * 100, (False, (0, 4)), 0.0)
        assert mirror.behind <= BACKLOG_LIMIT
    assert mirror.current().stale
    assert text(mirror.current()) == ["1999"] * 4 + [""]
