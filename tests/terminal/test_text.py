import random

import pytest

from inputlock import SequenceSplitter, breaks, clip, one_line, parameters, printable, width


@pytest.mark.parametrize(
    ("text", "cells"),
    [("abc", 3), ("你好", 4), ("e\u0301", 1), ("🔒", 2), ("한", 2), ("\u200d", 0), ("\xad", 1)]
    + [("\U0001fae8", 2)],  # newer than Python 3.11's tables
)
def test_width(text, cells):
    assert width(text) == cells


def test_clip_never_cuts_a_wide_character():
    assert [clip("a你b", room) for room in range(5)] == ["", "a", "a", "a你", "a你b"]


def test_printable_leaves_nothing_for_a_terminal_to_obey():
    controls = "".join(map(chr, [*range(0x20), *range(0x7F, 0xA0), 0x202E]))
    assert printable(controls).replace("\n", "").replace("\t", "").isprintable()
    assert printable("a\x1b[2Jb\r\nc") == "a␛[2Jb\nc"
    assert one_line("a\n  b" + "c" * 20, 8) == "a bcccc…"


@pytest.mark.parametrize("seed", range(20))
def test_wrapping_keeps_every_character_within_the_width(seed):
    rng = random.Random(seed)
    text, room = "".join(rng.choices("ab  你e\u0301🔒", k=300)), rng.randint(2, 40)
    rows = [text[start:end] for start, end in breaks(text, room)]
    assert "".join(rows) == text
    assert max(map(width, rows)) <= room


def test_huge_and_malformed_parameters_are_bounded():
    assert parameters("9" * 5000 + ";;x;007", 5) == [65535, 0, 0, 7, 0]


PIECES = [
    "text",
    "你",
    "🔒",
    "\x1b[1;31m",
    "\x1b]0;t\x07",
    "\x1b]8;;u\x1b\\",
    "\x1bPq#\x1b\\",
    "\x1b(B",
]


@pytest.mark.parametrize("seed", range(30))
def test_output_is_cut_only_between_sequences_and_characters(seed):
    rng = random.Random(seed)
    pieces = [piece.encode() for piece in rng.choices(PIECES[1:], k=40)]
    stream, boundaries = b"".join(pieces), {len(b"".join(pieces[:n])) for n in range(41)}
    splitter, out, at = SequenceSplitter(), b"", 0
    while at < len(stream):
        step = rng.randint(1, 9)
        out += b"".join(splitter.feed(stream[at : at + step]))
        at += step
        assert len(out) in boundaries
    assert out == stream


def test_an_image_too_long_to_hold_passes_unread():
    image = b"\x1b_G" + b"A" * 200_000 + b"\x1b\\"
    splitter, stream = SequenceSplitter(), b"before" + image + b"after"
    parts = [splitter.feed(stream[at : at + 4099]) for at in range(0, len(stream), 4099)]
    assert b"".join(b"".join(part) for part in parts) == stream
    assert b"".join(part[1] for part in parts) == b"beforeafter"
    assert not splitter.in_long_string
