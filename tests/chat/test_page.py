"""The side chat's transcript, the part of it that is on screen, and the selection."""

import pytest

import inputlock
from inputlock import SOURCE_LINE_LIMIT, TRANSCRIPT_LINES, Page, Transcript, row_text


def page_of(text):
    transcript = Transcript()
    transcript.stream(text)
    return Page(transcript)


def numbers(count):
    return "".join(f"{number}\n" for number in range(count))


def shown(page):
    return [int(row_text(row)) for row in page.frame(24, 3)]


def drag(page, start, end):
    page.handle_mouse("press", *start, 0.0)
    page.handle_mouse("drag", *end, 0.0)
    page.handle_mouse("release", *end, 0.0)


def test_nothing_of_a_long_line_is_lost():
    transcript = Transcript()
    for _ in range(3000):
        transcript.stream("word ")
    transcript.finish()
    assert "".join(line.text for line in transcript.all) == "word " * 3000
    assert max(len(line.text) for line in transcript.all) <= SOURCE_LINE_LIMIT


def test_the_transcript_is_bounded():
    page = page_of(numbers(TRANSCRIPT_LINES + 5))
    assert len(page.transcript.all) <= TRANSCRIPT_LINES
    assert shown(page)[-1] == TRANSCRIPT_LINES + 4


def test_the_view_follows_at_the_bottom_and_holds_still_above():
    page = page_of(numbers(20))
    assert shown(page) == [17, 18, 19]
    page.turn(-1)
    page.transcript.stream("20\n21\n")
    assert shown(page) == [15, 16, 17]
    assert page.lines_below == 4
    page.scroll(99)
    page.transcript.stream("22\n")
    assert shown(page) == [20, 21, 22]


def test_jumps_to_either_end():
    page = page_of(numbers(20))
    page.jump_to_start()
    assert shown(page) == [0, 1, 2]
    page.jump_to_end()
    assert shown(page) == [17, 18, 19]


@pytest.mark.parametrize("line", ["some words\n", "one endless line ", "|a|b|\n|-|-|\n"])
def test_a_resize_wraps_only_what_is_on_screen(monkeypatch, line):
    page = page_of(line * 20_000)
    page.frame(80, 20)
    wrapped = []
    rows_of = inputlock.rows_of

    def counting(line, columns):
        wrapped.append(line)
        return rows_of(line, columns)

    monkeypatch.setattr(inputlock, "rows_of", counting)
    assert len(page.frame(50, 20)) == 20
    assert 0 < len(wrapped) <= 21


def test_a_selection_is_copied_without_the_wrapping():
    page = page_of("你好 alpha beta gamma delta epsilon\n- second")
    page.frame(24, 5)
    drag(page, (0, 3), (2, 5))
    assert "".join(page.selected_pieces()) == "好 alpha beta gamma delta epsilon\n• sec"
    assert ("selected", "sec") in page.frame(24, 5)[2]


def test_a_double_click_selects_the_line_and_a_click_nothing():
    page = page_of("你好 alpha beta gamma delta epsilon\n- second")
    page.frame(24, 5)
    for now in (5.0, 5.1):
        page.handle_mouse("press", 1, 2, now)
        page.handle_mouse("release", 1, 2, now)
    assert "".join(page.selected_pieces()) == "你好 alpha beta gamma delta epsilon"
    page.handle_mouse("press", 1, 2, 9.0)
    assert "".join(page.selected_pieces()) == ""


def test_a_selection_keeps_tabs():
    makefile = "all:\n\tcc -o a\ta.c"
    page = page_of(f"```\n{makefile}\n```\n")
    assert "\t" not in "".join(map(row_text, page.frame(40, 5)))
    drag(page, (0, 0), (1, 39))
    assert "".join(page.selected_pieces()) == makefile
