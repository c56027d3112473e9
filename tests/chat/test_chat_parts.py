"""The side chat's lane, transcript and views, with no Pi."""

import random

import pytest

from inputlock import (
    SOURCE_LINE_LIMIT,
    TRANSCRIPT_LINES,
    InputDecoder,
    Lane,
    LineEditor,
    Page,
    PiCommand,
    Prompts,
    Settings,
    Transcript,
    row_text,
    width,
    written_by_script,
)


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        ("echo hi > a; echo hi >>'b c' 2>d", ["a", "b c", "d"]),
        ("cat <<EOF >a\nit's\nEOF", ["a"]),
        ("make | tee -a log && rm -f x y", ["log", "x", "y"]),
        ("sed -i.bak s/a/b/ f", ["s/a/b/", "f"]),
        ("sed s/a/b/ f; cat g; grep x <h; ls 2>&1", []),
        ("cd src && cp ../a b", ["src/b", "src/b/a"]),
        ("cp a dir/", ["dir/a"]),
        ("sudo A=1 dd if=a of=b", ["b"]),
        ("git checkout -- f; git log", ["f"]),
        ("git reset --hard", ["."]),
        ("# don't\necho a > x\n# won't", ["x"]),
        ("echo hi # don't\ntime rm x", ["x"]),
        ("cat <<'E' >a\nit's > no\nE\nrm b # that's it", ["a", "b", "#"]),
        ("git -C src checkout -- x", ["src/x"]),
        ("bash -c 'mv a b'", ["a", "b"]),
    ],
)
def test_the_common_ways_of_writing(script, paths):
    assert written_by_script(script) == paths


@pytest.fixture
def lane(tmp_path):
    settings = Settings({"XDG_CONFIG_HOME": str(tmp_path), "PI_CODING_AGENT_DIR": str(tmp_path)})
    return Lane(Prompts(settings), ["/p/src/a.py"], "/p")


@pytest.mark.parametrize("tool", ["bash", "edit", "write", "powershell", "herdr_process"])
def test_no_allowlist_admits_a_writing_tool(lane, tool):
    lane.allowed = {tool, "web_search"}
    assert lane.verdict("web_search", {}, editing=False) == {}
    first, second = (lane.verdict(tool, {}, editing=False) for _ in range(2))
    assert (first["block"], first["terminate"], second["terminate"]) == (True, False, True)


@pytest.mark.parametrize(
    ("tool", "arguments", "asks"),
    [
        ("write", {"path": "@src/../src/a.py"}, True),
        ("edit", {"path": "src/[post-id].py"}, False),
        ("bash", {"command": "rm -r src"}, True),
        ("bash", {"command": "rm src/*.py"}, True),
        ("bash", {"command": "cat src/a.py >/dev/null; rm sr"}, False),
    ],
)
def test_edit_mode_asks_before_touching_the_main_agents_files(lane, tool, arguments, asks):
    assert ("unless" in lane.verdict(tool, arguments, editing=True)) == asks


def test_a_second_pi_shares_extensions_but_not_the_session_or_the_key():
    words = "npx --yes pi -c --api-key K -e x.js --plan fast --name n -ne --flag=1 hello -- -e no"
    command = PiCommand(words.split())
    sibling = command.sibling({"model": {"provider": "p", "id": "m"}, "thinking": "high"})
    assert (
        " ".join(sibling)
        == "npx --yes pi -e x.js --plan fast -ne --flag=1 --model p/m --thinking high"
    )
    assert command.with_bridge("B")[:5] == ["npx", "--yes", "pi", "-e", "B"]
    assert not PiCommand(["pi", "--name", "-p"]).is_headless


ANSWER = "# Title\n\nSome **bold**, *slanted* and `code` in snake_case_name.\n"
ANSWER += "- item one two three four\n```\n# x *y*\n```\n> said"


def page_of(text, columns=24):
    transcript = Transcript()
    transcript.stream(text)
    return Page(transcript, columns)


def test_markdown():
    rows = page_of(ANSWER).frame(11)
    assert [row_text(row).rstrip() for row in rows] == [
        *(" Title", "", " Some bold, slanted", " and code in", " snake_case_name."),
        *(" • item one two three", "   four", " ```", "   # x *y*", " ```", " │ said"),
    ]
    assert {("bold", "bold"), ("italic", "slanted"), ("cyan", "code")} <= {
        s for row in rows for s in row
    }


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_of_an_answer_gives_the_same_rows(seed):
    rng, page, rest = random.Random(seed), page_of(""), ANSWER
    while rest:
        size = rng.randint(1, 7)
        page.transcript.stream(rest[:size])
        page.frame(5)
        rest = rest[size:]
    assert page.frame(20) == page_of(ANSWER).frame(20)


def test_the_transcript_is_bounded_and_loses_nothing_of_a_long_line():
    transcript = Transcript()
    for _ in range(3000):
        transcript.stream("word ")
    transcript.finish()
    assert "".join(line.text for line in transcript.lines) == "word " * 3000
    assert max(len(line.text) for line in transcript.lines) <= SOURCE_LINE_LIMIT
    transcript.stream("x\n" * (TRANSCRIPT_LINES + 5))
    assert len(transcript.lines) <= TRANSCRIPT_LINES


def test_the_view_follows_at_the_bottom_and_holds_still_above():
    page = page_of("".join(f"{number}\n" for number in range(20)))

    def shown():
        return [int(row_text(row)) for row in page.frame(3)]

    assert shown() == [17, 18, 19]
    page.turn(-1)
    page.transcript.stream("20\n21\n")
    assert (shown(), page.rows_below) == ([15, 16, 17], 4)
    page.scroll(99)
    page.transcript.stream("22\n")
    assert shown() == [20, 21, 22]


def test_selection_copies_text_without_the_wrapping():
    page = page_of("你好 alpha beta gamma delta epsilon\n- second")
    page.frame(5)
    for name, y, x in [("press", 0, 3), ("drag", 2, 5), ("release", 2, 5)]:
        page.mouse(name, y, x, 0.0)
    assert page.selection() == "好 alpha beta gamma delta epsilon\n• sec"
    assert ("selected", "sec") in page.frame(5)[2]
    for now in (5.0, 5.1):
        page.mouse("press", 1, 2, now)
        page.mouse("release", 1, 2, now)
    assert page.selection() == "你好 alpha beta gamma delta epsilon"
    page.mouse("press", 1, 2, 9.0)
    assert page.selection() == ""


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
        editor.key(event)
    assert editor.text == text


def test_the_input_shows_the_rows_around_its_cursor():
    frame = LineEditor("你" * 100_000 + "\nend").frame(20, 3)
    assert (row_text(frame.rows[-1]), frame.cursor) == ("  end", (2, 5))
    assert max(width(row_text(row)) for row in frame.rows) <= 20
