"""How an answer reads in the side chat."""

import random
import re

import pytest

from inputlock import Page, Transcript, row_text, width

ANSWER = """# Title

Some **bold**, *slanted* and `code` in snake_case_name.
- item one two three four
```
# x *y*
```
> said"""
TABLE = """| Name | 数量 | Note |
|:--|--:|:-:|
| 苹果 | 3 | ripe and very sweet |
| `a|b` | 1200 | no |
"""
ODD_MARKS = [
    *("*", "**", "***", "_", "__", "~~", "`", "``", "[", "]", "](", ")", "(", "![", "<", ">"),
    *("\\", "|", " | ", "#", '"', "'", "//", "/*", "\t", " ", " ", " ", " ", "\n", "\n", "\r\n"),
    *("\n# ", "\n> ", "\n> > ", "\n- ", "\n      - ", "\n1. ", "\n- [x] ", "\n---\n", "\n\n"),
    *("\n```", "\n```\n", "\n~~~", "\n```diff\n", "\n| ", " |\n", "\n|-|-|\n", "\n|:-:|\n"),
    *("<https://", "https://", "<!--", "\n[", "]: ", "\n> ```\n", "\n> |-|-|\n"),
]


def rows(text, columns=60):
    transcript = Transcript()
    transcript.stream(text)
    transcript.finish()
    return Page(transcript).frame(columns, 10_000)


def lines(text, columns=60):
    return [row_text(row).rstrip()[1:] for row in rows(text, columns)]


def styles(text):
    """The style of each piece of text on the page."""
    return {piece.strip(): style.strip() for row in rows(text) for style, piece in row}


def test_prose_wraps_between_words_and_hangs_from_its_mark():
    assert lines(ANSWER, 24) == [
        *("Title", "", "Some bold, slanted", "and code in", "snake_case_name."),
        *("• item one two three", "  four", "  # x *y*", "│ said"),
    ]


@pytest.mark.parametrize(
    ("text", "shown", "piece", "style"),
    [
        ("a **b** c", "a b c", "b", "bold"),
        ("a *b* c", "a b c", "b", "italic"),
        ("a `*b*` c", "a *b* c", "*b*", "cyan"),
        ("a ~~b~~ c", "a b c", "b", "struck"),
        ("**a `b`**", "a b", "b", "bold cyan"),
        (
            "[docs](http://x.invalid/a_(b))",
            "docs (http://x.invalid/a_(b))",
            "docs",
            "blue underline",
        ),
        ("<http://x.invalid>", "<http://x.invalid>", "http://x.invalid", "blue underline"),
        ("**a *b***, c", "a b, c", "b", "bold italic"),
        ("***a*** and *b **c** d*", "a and b c d", "c", "italic bold"),
        ("see __init__.py", "see __init__.py", "see __init__.py", ""),
        ("2*3*4 and \\*a\\*", "2*3*4 and *a*", "2*3*4 and", ""),
    ],
)
def test_marks_inside_a_line_become_styles(text, shown, piece, style):
    assert lines(text) == [shown]
    assert styles(text)[piece] == style


def test_lists_and_rules_lose_their_marks():
    text = "1. one\n  - two\n    * three\n- [ ] open\n- [x] closed\n\n---"
    assert lines(text, 14) == [
        "1. one",
        "  ◦ two",
        "    ▪ three",
        "• [ ] open",
        "• [x] closed",
        "",
        "─" * 12,
    ]


def test_a_table_aligns_its_columns_with_wide_characters():
    assert lines(TABLE) == [
        "Name │ 数量 │        Note",
        "─────┼──────┼────────────────────",
        "苹果 │    3 │ ripe and very sweet",
        "a|b  │ 1200 │         no",
    ]


def test_a_narrow_table_wraps_inside_its_cells():
    assert lines(TABLE, 27) == [
        "Name │ 数量 │    Note",
        "─────┼──────┼────────────",
        "苹果 │    3 │  ripe and",
        "     │      │ very sweet",
        "a|b  │ 1200 │     no",
    ]


def test_code_has_no_fences_and_tells_comments_from_strings():
    text = '```python\nurl = "http://a # b"  # it\'s here\n```'
    assert lines(text) == ["python", '  url = "http://a # b"  # it\'s here']
    assert styles(text)['"http://a # b"'] == "green"
    assert styles(text)["# it's here"] == "dim italic"


def test_a_longer_fence_holds_a_shorter_one():
    assert lines("````\n```\ncode\n```\n````\n**after**") == ["  ```", "  code", "  ```", "after"]


def test_two_blocks_of_code_do_not_run_together():
    assert lines("```\none\n```\n```\ntwo\n```") == ["  one", "", "  two"]


def test_a_diff_is_red_and_green():
    found = styles("```diff\n-old\n+new\n same\n```")
    assert [found[line] for line in ("-old", "+new", "same")] == ["red", "green", ""]


def test_a_quote_holds_lists_and_quotes_and_its_bar_goes_down_each_row():
    text = "> - one two three\n> > *b*\n\nafter"
    assert lines(text, 16) == ["│ • one two", "│   three", "│ │ b", "", "after"]


def test_code_keeps_a_prompt_sign_of_its_own():
    assert lines("```\n> c\n```") == ["  > c"]


@pytest.mark.parametrize("text", ["2 * 3\n4 * 5", "use *args\nor *rest", "*one\n\ntwo*"])
def test_marks_on_two_lines_that_are_no_pair_stay(text):
    assert lines(text) == text.split("\n")


def odd_answer(rng):
    """Each word is a letter of its own, so that it can be found however it is wrapped."""
    letters = [chr(code) for code in (*range(0x410, 0x450), *range(0x4E00, 0x4E40))]
    parts = [letter * rng.randint(1, 6) for letter in letters]
    parts += rng.choices(ODD_MARKS, k=rng.randint(50, 400))
    rng.shuffle(parts)
    return "".join(parts)


def letters_of(text):
    return sorted(re.findall("[\u0410-\u044f\u4e00-\u4e3f]", text))


@pytest.mark.parametrize("seed", range(10))
def test_no_word_is_lost_at_any_width(seed):
    rng = random.Random(seed)
    for _ in range(20):
        text = odd_answer(rng)
        columns = rng.randint(8, 120)
        shown = [row_text(row) for row in rows(text, columns)]
        assert letters_of("".join(shown)) == letters_of(text), (text, columns)
        assert max(map(width, shown)) <= columns, (text, columns)


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_of_an_answer_gives_the_same_rows(seed):
    rng = random.Random(seed)
    for text in (ANSWER, TABLE, odd_answer(rng)):
        page = Page(Transcript())
        sent = 0
        while sent < len(text):
            size = rng.randint(1, 7)
            page.transcript.stream(text[sent : sent + size])
            page.frame(40, 5)
            sent += size
        page.transcript.finish()
        assert page.frame(40, 10_000) == rows(text, 40)


@pytest.mark.parametrize("seed", range(10))
def test_no_word_is_missing_from_an_answer_that_is_still_streaming(seed):
    rng = random.Random(seed)
    text = odd_answer(rng)
    page = Page(Transcript())
    cuts = sorted(rng.sample(range(len(text)), 15))
    for start, end in zip([0, *cuts], cuts):
        page.transcript.stream(text[start:end])
        shown = "".join(map(row_text, page.frame(40, 10_000)))
        assert letters_of(shown) == letters_of(text[:end])


def test_a_note_in_the_middle_of_a_block_leaves_the_code_whole():
    transcript = Transcript()
    transcript.stream("```py\na = 1\nb =")
    transcript.add("note", "a warning")
    transcript.stream(" 2\n```\nThat is all.\n")
    assert "".join(transcript.last_code) == "a = 1\nb = 2"
