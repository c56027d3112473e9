"""The editor that the chat, the line and the form share."""

import pytest

from inputlock import InputDecoder, LineEditor, row_text, width


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ("ab\x1b[Dx\x1b[Cy", "axby"),
        ("one two\x17three\x01>\x05<", ">one three<"),
        ("one two\x1bb\x0b\x01\x1bf!", "one! "),
        ("one two\x01\x1bd\x1b[3~", "two"),
        ("ab\ncd\x1b[A1\x1b[B2\x15", "ab1\n"),
        ("你e\u0301\x7f好\x1b[13;2u", "你好\n"),
        ("\x1b[200~a\r\n\x1b[2Jb\x1b[201~", "a\n␛[2Jb"),
    ],
)
def test_line_editing(keys, text):
    editor = LineEditor()
    for event in InputDecoder().feed(keys.encode(), 0.0):
        editor.handle_key(event)
    assert editor.text == text


def test_the_input_shows_the_rows_around_its_cursor():
    frame = LineEditor("你" * 100_000 + "\nend").frame(20, 3)
    assert (row_text(frame.rows[-1]), frame.cursor) == ("  end", (2, 5))
    assert max(width(row_text(row)) for row in frame.rows) <= 20
