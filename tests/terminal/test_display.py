"""The reserved row and overlays. tmux is the judge, and a bare pane the control."""

import functools
import random

import pytest

from harness import INPUTLOCK, until
from harness.puppet import DONE, WORKING, Puppet
from harness.recordings import recording
from harness.rig import Rig
from harness.streams import random_stream
from harness.terminals import TOGGLE
from inputlock import REPLAY_LIMIT, Display, Frame, Outbox, Painter, Size, watched_sequences

LINES = "".join(f"line {number}\r\n" for number in range(40))


class Twins:
    """The same output in a bare pane, and in a locked one that is a row taller."""

    def __init__(self, world, rows=12, columns=60):
        self.puppets = Puppet(world, "bare"), Puppet(world, "wrapped")
        self.bare = world.pane(*self.puppets[0].argv, rows=rows, columns=columns)
        self.wrapped = world.pane(*INPUTLOCK, *self.puppets[1].argv, rows=rows + 1, columns=columns)
        self.say(WORKING)

    def say(self, data):
        for puppet in self.puppets:
            before = puppet.heard().count(b"\x1b[0n")
            puppet.say(data)
            puppet.say("\x1b[5n")
            until(lambda: puppet.heard().count(b"\x1b[0n") > before)  # noqa: B023

    def redraw_banner(self):
        for state in ("OVERRIDE", "WATCH"):
            self.wrapped.send(TOGGLE)
            self.wrapped.banner_shows(state)

    def agree(self):
        self.wrapped.banner_shows("WATCH")
        styled = [pane.lines("-S", "-", "-e") for pane in (self.bare, self.wrapped)]
        assert self.wrapped.history()[:-1] == self.bare.history()
        assert styled[1][:-2] == styled[0][:-1]
        assert self.wrapped.cursor() == self.bare.cursor()


DISTURBANCES = {
    "scrolling": LINES,
    "clear": "text\x1b[2J\x1b[H",
    "erase below": "\x1b[3;3H\x1b[J",
    "erase below, from home": "\x1b[H\x1b[J",
    "alternate screen": "\x1b[?1049h" + LINES,
    "back from it": "\x1b[?1049h" + LINES + "\x1b[?1049l",
    "region reset": "\x1b[r" + LINES,
    "region too big": "\x1b[2;99r\x1b[99B" + LINES + "\x1b[;r",
    "soft reset": "\x1b[!p",
    "full reset": "\x1bc" + WORKING,
    "past the last row": "\x1b[999;5Hx\x1b[13dy\x1b[13;1fz",
}


@pytest.mark.parametrize("disturbance", DISTURBANCES.values(), ids=DISTURBANCES)
def test_the_banner_survives_and_stays_out_of_scrollback(world, disturbance):
    twins = Twins(world)
    twins.say(LINES)
    twins.wrapped.banner_shows("WATCH")
    for step in (disturbance, LINES):
        twins.say(step)
        twins.agree()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\x1b[1;31;44mred", "still red\x1b[m"),
        ("\x1b[4;9H\x1b[32m\x1b7\x1b[m\x1b[H", "\x1b8saved\x1b[H\x1b8 twice\x1b[m"),
        ("\x1b[3;9H\x1b[s\x1b[H", "\x1b[usaved"),
        ("x" * 60, "wraps"),
        ("x" * 58 + "你", "wraps"),
        ("\x1b(0q", "qq\x1b(B"),
        ("\x1b[3;8r\x1b[?6h\x1b[2;2Ha", "b\x1b[Hc"),
    ],
)
def test_drawing_the_banner_disturbs_nothing(world, before, after):
    twins = Twins(world)
    twins.say(before)
    twins.redraw_banner()
    twins.say(after)
    twins.agree()


def test_the_banner_follows_resizes(world):
    puppet = Puppet(world)
    pane = world.pane(*INPUTLOCK, *puppet.argv, rows=12, columns=60)
    puppet.say(WORKING + LINES + "prompt")
    pane.shows("prompt", "WATCH")
    for count, (rows, columns) in enumerate([(20, 80), (6, 40), (15, 30), (2, 30), (12, 60)], 1):
        pane.resize(rows, columns)
        # The old banner would satisfy the wait below, before the wrapper has heard of the size.
        until(lambda: puppet.size() == (rows - 1 if rows > 2 else rows, columns))  # noqa: B023
        until(lambda: ("WATCH" in pane.banner()) == (rows > 2), pane.text)  # noqa: B023
        puppet.say("\x1b[18t")
        until(lambda: puppet.heard().count(b"t") == count)  # noqa: B023
    puppet.say("\r\n" + LINES + "end")
    pane.shows("end")
    lines = [line for line in pane.history()[:-1] if line]
    assert lines == [*LINES.split("\r\n")[:-1], "prompt", *LINES.split("\r\n")[:-1], "end"]


@pytest.mark.parametrize("down", ["\r\n", "\x1b[9B"])
def test_a_move_down_from_below_the_agents_own_region_is_repaired(world, down):
    twins = Twins(world)
    twins.say(f"\x1b[1;5r\x1b[12Hlast{down}text")
    until(lambda: twins.wrapped.lines()[:-1] == twins.bare.lines(), twins.wrapped.text)
    twins.agree()


def test_an_image_that_arrives_slowly_is_not_cut_by_the_banner(tmp_path):
    rig = Rig(tmp_path)
    rig.say(WORKING + "\x1b_G" + "A" * 70_000)
    for _ in range(9):
        rig.wait(0.3)
        rig.say("A" * 100)
    rig.say("\x1b\\\x1b[?25\x1b[")
    assert b"\x1b_G" + b"A" * 70_900 + b"\x1b\\" in rig.written()


def test_a_resize_to_the_same_size_keeps_the_agents_region(tmp_path):
    rig = Rig(tmp_path)
    rig.say("\x1b[3;9r")
    rig.wrapper.resize(Size(30, 100))
    rig.written()
    assert (rig.terminal.top, rig.terminal.bottom) == (2, 8)


def test_the_banner_is_drawn_during_a_flood(world):
    pane = world.pane(*INPUTLOCK, "--watch", "yes", "a line of the flood")
    pane.banner_shows("WATCH")
    pane.send(TOGGLE)
    pane.banner_shows("OVERRIDE")
    pane.send("\x03")
    pane.shows("[exit 130]")
    assert not [line for line in pane.history() if "WATCH" in line or "OVERRIDE" in line]


@pytest.mark.parametrize("limit", [2, 8, 9, 18, 29, 30, 99, 100, 199])
def test_exactly_the_moves_past_the_end_are_watched(limit):
    matches = [n for n in range(1200) if watched_sequences(limit).fullmatch(b"\x1b[%d;1H" % n)]
    assert matches == list(range(limit + 1, 1200))


@pytest.mark.parametrize(
    ("reply", "corrected"),
    [
        ("\x1b[8;30;100t", "\x1b[8;29;100t"),
        ("\x1b[8;100;30t", "\x1b[8;29;100t"),
        ("\x1b[4;600;800t", "\x1b[4;580;800t"),
        ("\x1b[48;30;100;600;800t", "\x1b[48;29;100;580;800t"),
        ("\x1b[6;20;8t", "\x1b[6;20;8t"),
        ("\x1b[<0;5;30M", ""),
        ("\x1b[<0;5;30m", "\x1b[<0;5;29m"),
        ("\x1b[M#%>", "\x1b[M#%="),
        ("\x1b]7501;?\x1b\\", ""),
    ],
)
def test_the_child_never_hears_of_the_reserved_row(tmp_path, reply, corrected):
    assert Rig(tmp_path).type(reply) == corrected.encode()


def test_the_status_query_is_answered_and_a_position_reply_passes_only_when_due(tmp_path):
    rig = Rig(tmp_path)
    rig.say("\x1b]7501;?\x07\x1b[6n" + WORKING)
    assert rig.passed() == b"\x1b]7501;?\x07"
    assert rig.type("\x1b[1;2R\x1b[1;2R") == b"\x1b[1;2R"


def test_the_banner_waits_for_the_end_of_a_frame_but_not_for_ever(tmp_path):
    rig = Rig(tmp_path)
    rig.wait(10)  # The greeting has gone by then.
    rig.screen()
    rig.say("\x1b[?2026h" + WORKING + "\x1b[3")
    assert rig.banner() == ""
    rig.wait(0.5)
    assert "WATCH" in rig.banner()
    rig.say("1mred" + DONE)
    assert rig.written().startswith(b"\x1b[31mred")


def test_the_banner_is_drawn_at_most_20_times_a_second(tmp_path):
    rig = Rig(tmp_path, watch=True)
    for _ in range(1000):
        rig.say("\x1b[2J")
        rig.wait(0.001)
    assert 15 <= rig.written().count(b"WATCH") <= 21


# ---- Overlays


def overlaid(before, during, rows, columns, environment):
    """What a terminal is sent when an overlay is open for the second part of the output."""
    display = Display(
        Size(rows + 1, columns), Painter({"TERM": "xterm", **environment}), True, Outbox(len)
    )
    overlay = Frame([[("bold", f"OVERLAY {number}")] for number in range(rows - 3)], (1, 1))
    display.enter()
    display.feed(b"\x1b[2J" + before, 1.0)
    now = 2.0
    for start in range(0, len(during), 500):
        display.draw([("", "WATCH")], lambda: overlay, now := now + 1)
        display.feed(during[start : start + 500], now)
    display.draw([("", "WATCH")], None, now + 1)
    return bytes(display.to_terminal)


@pytest.mark.parametrize("environment", [{}, {"STY": "1.screen"}], ids=["borrowing", "repainting"])
def test_after_an_overlay_all_is_as_if_it_had_never_opened(world, environment):
    cases = [
        (random_stream(random.Random(n), n % 2), random_stream(random.Random(-n), n % 2), 12, 24)
        for n in range(1, 9)
    ]
    for name in ("pi-regular", "pi-fullscreen"):
        phases = [data for _, data in recording(name)]
        cases.append((b"".join(phases[:2]), b"".join(phases[2:]), 29, 100))
    for number, (before, during, rows, columns) in enumerate(cases):
        panes = []
        for extra, data in enumerate(
            [b"\x1b[2J" + before + during, overlaid(before, during, rows, columns, environment)]
        ):
            puppet = Puppet(world, f"{number}-{extra}")
            panes.append(world.pane(*puppet.argv, rows=rows + extra, columns=columns))
            puppet.say(data + b"\x1b[5n")
            until(lambda: b"\x1b[0n" in puppet.heard())  # noqa: B023
        bare, wrapped = panes
        # When tmux clears the screen, it counts a blank row that was repainted as one in use.
        kept = functools.partial(filter, lambda line: line or not environment)
        assert [*kept(wrapped.history())] == [*kept(bare.history()), "WATCH"], number
        assert wrapped.cursor() == bare.cursor(), number


def test_queries_under_an_overlay_are_sent_once_and_at_once():
    display = Display(Size(11, 40), Painter({}), True, Outbox(len))
    display.draw([], lambda: Frame([[]], None), 1.0)
    queries = [
        b"\x1b[c",
        b"\x1b[?u",
        b"\x1b]11;?\x07",
        b"\x1b]4;1;?\x1b\\",
        b"\x1b[?2026$p",
        b"\x1b[16t",
    ]
    display.feed(b"\x1b[4;2Hab".join(queries) + b"\x1b[6n", 1.0)
    assert display.to_agent.waiting == b"\x1b[4;4R"
    assert display.to_terminal.endswith(b"".join(queries))
    display.draw([], None, 2.0)
    assert [display.to_terminal.count(query) for query in [*queries, b"\x1b[6n"]] == [1] * 6 + [0]


def test_held_output_is_bounded_and_none_is_lost():
    display = Display(Size(11, 40), Painter({}), True, Outbox(len))
    for number in range(100):
        display.draw([], lambda: Frame([[]] * 10, None), float(number))
        display.feed(b"z" * 65536, float(number))
        assert (number + 1) * 65536 - display.to_terminal.count(b"z") <= REPLAY_LIMIT
    display.draw([], None, 200.0)
    assert display.to_terminal.count(b"z") >= 100 * 65536
