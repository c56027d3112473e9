import random

import pytest

from harness.keys import KEYS, MOUSE, PASTE, REPLIES, TEXT
from inputlock import InputDecoder, Kind, as_paste, parse_key


def decode(*reads):
    decoder = InputDecoder()
    events = [event for data in reads for event in decoder.feed(data, 0.0)]
    return events + decoder.feed(b"", 10.0)


def joined(events):
    """Text and pastes come in as many pieces as there were reads."""
    whole = []
    for event in events:
        is_text = event.kind is Kind.KEY and not event.name and not event.raw.startswith(b"\x1b")
        if whole and (event.continues or (is_text and whole[-1][0] == "text")):
            whole[-1][2:] = whole[-1][2] + event.raw, whole[-1][3] + event.text
        else:
            whole.append(["text" if is_text else event.kind, event.name, event.raw, event.text])
    return whole


@pytest.mark.parametrize(("raw", "name"), KEYS.items())
def test_keys_have_one_name_in_every_encoding(raw, name):
    assert [(event.kind, event.name) for event in decode(raw)] == [(Kind.KEY, name)]


@pytest.mark.parametrize(("raw", "text"), TEXT.items())
def test_text(raw, text):
    assert [(event.name, event.text) for event in decode(raw)] == [("", text)]


@pytest.mark.parametrize("raw", REPLIES)
def test_replies_are_told_from_the_typing_around_them(raw):
    assert [event.kind for event in decode(b"a" + raw + b"b")] == [Kind.KEY, Kind.REPLY, Kind.KEY]


@pytest.mark.parametrize(("raw", "name"), MOUSE.items())
def test_mouse(raw, name):
    assert [(e.kind, e.name, e.x, e.y) for e in decode(raw)] == [(Kind.MOUSE, name, 2, 3)]


def test_repeat_and_release():
    press, repeat, release = decode(b"\x1b[105;7:1u\x1b[105;7:2u\x1b[105;7:3u")
    assert (press.repeat, repeat.repeat, release.kind) == (False, True, Kind.RELEASE)


def test_no_key_is_matched_inside_a_paste():
    assert joined(decode(PASTE)) == [[Kind.PASTE, "", PASTE, "a\n\x1b\t\x03\x1b[20 你"]]


@pytest.mark.parametrize(
    "typed", [b"\x1b]", b"\x1bP", b"\x1b_", b"\x1b]11;abc\r", b"\x1b]look\x07"]
)
def test_typing_does_not_pose_as_a_reply(typed):
    events = decode(typed, b"hello\x03", b"\x1b")
    assert {event.kind for event in events} == {Kind.KEY}
    assert b"".join(event.raw for event in events) == typed + b"hello\x03\x1b"


def test_esc_waits_only_briefly_and_an_open_paste_ends_by_itself():
    decoder = InputDecoder()
    assert decoder.feed(b"\x1b", 0.0) == decoder.feed(b"", 0.01) == []
    assert [event.name for event in decoder.feed(b"", 0.03)] == ["escape"]
    decoder.feed(b"\x1b[200~never ends", 1.0)
    decoder.feed(b"", 3.1)
    assert [event.name for event in decoder.feed(b"\x1b\t", 4.0)] == ["alt+tab"]


@pytest.mark.parametrize("seed", range(100))
def test_any_cut_of_a_stream_gives_the_same_events(seed):
    rng = random.Random(seed)
    stream = b"".join(rng.choices([*KEYS, *REPLIES, *MOUSE, *TEXT, PASTE, PASTE], k=30))
    cuts = sorted({0, len(stream), *rng.choices(range(len(stream)), k=rng.choice([3, 40, 2000]))})
    events = decode(*(stream[start:end] for start, end in zip(cuts, cuts[1:])))
    assert joined(events) == joined(decode(stream))
    assert b"".join(event.raw for event in events) == stream


@pytest.mark.parametrize(
    ("written", "name"),
    [("Ctrl+Alt+I", "ctrl+alt+i"), ("alt + control + i", "ctrl+alt+i"), ("F9", "f9")]
    + [("Option+PgUp", "alt+pageup"), ("ctrl+", None), ("hyper+x", None), ("ctrl+banana", None)],
)
def test_keys_as_people_write_them(written, name):
    assert parse_key(written) == name


def test_pasted_text_can_neither_end_the_paste_nor_submit():
    assert as_paste("a\x1b[201~\r\x03", True) == "\x1b[200~a␛[201~\n␃\x1b[201~".encode()
    assert as_paste("a\nb\tc", False) == b"a b c"
