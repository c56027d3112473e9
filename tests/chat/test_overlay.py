"""The side chat's overlay and its keys, with no real agent."""

import base64
import re

import pytest

from harness.chat import ChatRig
from harness.pi import ALT_W, TITLE
from harness.puppet import WORKING
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import NO, YES, Question, ToolResult, width

ROWS = "".join(f"row {number}\n" for number in range(100))
CODE = "all:\n\tcc a.c"
ANSWER = f"Use **this**:\n```sh\nfirst\n```\nor\n```make\n{CODE}\n```\n"
RUSSIAN_ALT_W = "\x1b[1094::119;3u"
REPORTS_THE_BASE_KEY = 4  # one of kitty's keyboard flags


def height(chat):
    return next(y for y, line in enumerate(chat.screen()) if line.startswith("╰")) + 1


def clipboard(chat):
    return base64.b64decode(re.search(rb"\x1b\]52;c;(.*?)\x07", chat.written())[1]).decode()


# ---- The look


@pytest.mark.parametrize("columns", [20, 41, 80, 200])
def test_the_frame_is_closed_whatever_is_in_it(tmp_path, columns):
    chat = ChatRig(tmp_path, columns=columns)
    chat.say("the agent's text " * 300)
    chat.open()
    chat.exchange("你好" * 30, "a\tb\n" + "好" * 50 + "\n| a | b |\n|---|---|\n| 1 | 2 |\n")
    chat.press("x" * columns)
    rows = chat.screen()[: height(chat)]
    assert re.fullmatch("╭╮(││)+├┤(││)+╰╯", "".join(row[0] + row[-1] for row in rows))
    assert {width(row) for row in rows} == {columns}


def test_the_frame_and_the_name_have_a_colour_that_nothing_else_has(tmp_path):
    chat = ChatRig(tmp_path)
    chat.say(WORKING)
    chat.open()
    chat.exchange("one", "# Heading\n`code` and [a link](http://example.invalid)")
    rows = "\n".join(chat.terminal.styled(y) for y in range(len(chat.screen())))
    (accent,) = re.findall(r"(38;5;\d+)m╭", rows)
    coloured = "".join(re.findall(f"{accent}m([^\x1b]*)", rows))
    assert re.sub("[╭╮├┤╰╯│─\n]", "", coloured) == "side chat"
    assert coloured.count("│") == 2 * len(chat.inside())


def test_the_cursor_and_a_selection_allow_for_the_frame(chat):
    chat.exchange("one", "alpha beta gamma")
    chat.press("abc")
    y = chat.screen().index("│› abc".ljust(99) + "│")
    assert (chat.terminal.y, chat.terminal.x) == (y, len("│› abc"))
    chat.press("\x1b[<0;9;4M\x1b[<32;12;4M\x1b[<0;12;4m\x03")
    assert clipboard(chat) == "beta"


def test_help_opens_at_its_top_and_pages_to_its_end(tmp_path):
    chat = ChatRig(tmp_path, rows=24, columns=80)
    chat.open()
    chat.exchange("count", ROWS)
    chat.enter("/help")
    assert chat.inside()[0].startswith(" Ask about the run")
    assert "PgDn" in chat.screen()[height(chat) - 1]
    chat.press("\x1b[6~" * 3)
    assert "/hide" in chat.text()
    chat.exchange("next", "THE NEXT ANSWER")
    assert " THE NEXT ANSWER" in chat.inside()


# ---- Keys


@pytest.mark.parametrize(
    ("typed", "completed", "hint"),
    [
        ("see @no", "see @notes.md", ""),
        ("@s", "@src/", ""),
        ("@src/", "@src/ma", "main.py  make.py"),
        ("@src/mai", "@src/main.py", ""),
        ("@.e", "@.env", ""),
        ("@gone/x", "@gone/x", "no such file"),
        ("me@no", "me@no", ""),
        ("no", "no", ""),
    ],
)
def test_tab_completes_a_path_after_an_at_sign(chat, tmp_path, typed, completed, hint):
    for name in ("notes.md", ".env", "src/main.py", "src/make.py", "src/.hidden"):
        write(tmp_path / name, "")
    chat.press(f"{typed}\t")
    assert chat.inside()[-1] == f"› {completed}"
    assert chat.screen()[1].strip("├─┤ ") == hint


def posed(chat, options):
    question = Question("Go ahead?", options)
    chat.loop.jobs.start(chat.log.pose(question))
    chat.wait(0.1)
    assert "Go ahead?" in chat.text()
    return question


@pytest.mark.parametrize(("key", "answer"), [("y", YES), ("Y", YES), ("n", NO), ("N", NO)])
def test_y_and_n_answer_a_yes_or_no_question(chat, key, answer):
    question = posed(chat, [NO, YES])
    assert "y or n" in chat.text()
    chat.press(key)
    chat.wait(1)
    assert question.answer == answer
    assert chat.inside()[-1] == "›"


@pytest.mark.parametrize(("key", "answer"), [("\r", YES), ("\x1b", None)])
def test_enter_straight_after_a_y_confirms_it_and_esc_takes_it_back(chat, key, answer):
    question = posed(chat, [NO, YES])
    chat.wait(2)
    chat.type("y")
    chat.type(key)
    chat.wait(1)
    assert question.is_closed and question.answer == answer


@pytest.mark.parametrize(
    ("options", "typed"),
    [
        *(([NO, YES], typed) for typed in ("why not", "is it yours", "you said so", "not that")),
        (["Red", "Green"], "y"),
    ],
)
def test_a_y_or_n_in_a_sentence_or_at_another_question_is_text(chat, options, typed):
    question = posed(chat, options)
    chat.wait(2)
    chat.spell(typed)
    chat.wait(1)
    assert not question.is_closed
    assert chat.inside()[-1] == f"› {typed}"


def test_a_y_that_was_on_its_way_as_the_question_came_answers_nothing(chat):
    chat.wait(5)
    question = posed(chat, [NO, YES])
    chat.type("y")
    assert not question.is_closed


def test_ctrl_o_shows_and_hides_thinking_output_and_diffs(chat):
    details = ["PONDERING", "FILE TEXT", "+NEW LINE"]
    chat.enter("look")
    chat.stream("PONDERING", is_thought=True)
    chat.call("read", "a", ToolResult.DONE, "FILE TEXT")
    chat.call("edit", "a", ToolResult.DONE, "+NEW LINE", is_diff=True)
    chat.answer("SEEN")
    for shown in ([], details, []):
        assert [text for text in details if text in chat.text()] == shown
        assert "✓ read a" in chat.text()
        chat.press("\x0f")


def test_each_way_that_a_call_can_end_looks_different(chat):
    chat.enter("look")
    for result in ToolResult:
        chat.call("ls", "", result)
    calls = [" ✓ ls", " ✗ ls · failed", " ⊘ ls · blocked", " – ls · declined"]
    assert chat.inside()[2:6] == calls


def test_an_export_has_the_results_of_calls(chat, tmp_path):
    chat.enter("look")
    chat.call("read", "a", ToolResult.DONE, "FILE TEXT")
    chat.answer("SEEN")
    chat.enter("/export")
    (export,) = tmp_path.glob(".agents/eval/*.md")
    parts = ["the main task", "look", "✓ read a", "FILE TEXT", "SEEN"]
    assert [line for line in export.read_text().split("\n") if line in parts] == parts


@pytest.mark.parametrize(("command", "copied"), [("/copy", ANSWER), ("/copy code", CODE)])
def test_copy_takes_the_last_answer_or_its_last_code_as_written(chat, command, copied):
    chat.exchange("one", "AN OLDER ANSWER")
    chat.exchange("two", ANSWER)
    chat.enter(command)
    assert clipboard(chat) == copied


def test_copy_says_when_there_is_nothing_to_copy(chat):
    chat.exchange("one", "no code here")
    chat.enter("/copy code")
    assert "there is no code block to copy" in chat.text()


def test_ctrl_home_and_ctrl_end_jump(chat):
    chat.exchange("count", ROWS)
    chat.press("\x1b[1;5H")
    assert chat.inside()[:3] == [" › count", "", " row 0"]
    chat.press("\x1b[1;5F")
    assert " row 99" in chat.inside()


def test_the_overlay_is_only_as_tall_as_it_needs_and_spares_the_editor(chat):
    chat.say("\r\n" * 24 + "THE EDITOR\r\n\r\n\r\nTHE FOOTER")
    assert height(chat) == 4
    chat.exchange("one", "ONE")
    assert height(chat) == 7
    chat.exchange("count", ROWS)
    assert height(chat) == 21
    assert "THE EDITOR" in chat.screen()


@pytest.mark.parametrize("keys", ["/zoom\r", "\x1bz"])
def test_zoom_switches_to_the_full_height_and_back(chat, keys):
    chat.exchange("count", ROWS)
    chat.press(keys)
    assert height(chat) == 29
    assert "WATCH" in chat.banner()
    chat.press(keys)
    assert height(chat) == 21


def test_the_chats_key_works_both_ways_on_a_russian_layout(tmp_path):
    chat = ChatRig(tmp_path)
    chat.press(RUSSIAN_ALT_W)
    (flags,) = re.findall(rb"\x1b\[>(\d+)u", chat.written())
    assert int(flags) & REPORTS_THE_BASE_KEY
    assert TITLE in chat.text()
    chat.press(RUSSIAN_ALT_W)
    assert TITLE not in chat.text()


def test_the_agents_images_are_taken_off_the_chat_and_put_back(tmp_path):
    chat = ChatRig(tmp_path)
    chat.say("\x1b[?1049h\x1b_Ga=T,f=100,i=1;AAAA\x1b\\")
    chat.written()
    chat.press(ALT_W)
    assert b"\x1b_Ga=d" in chat.written()
    chat.say("\x1b_Ga=p,i=1\x1b\\")
    chat.wait(0.1)
    assert b"\x1b_Ga=p" not in chat.written()
    repaints = chat.pty.repaints
    chat.press(ALT_W)
    assert chat.pty.repaints == repaints + 1


@pytest.mark.parametrize("letter", "enr")
def test_an_alt_key_does_nothing_in_the_middle_of_a_word(chat, tmp_path, letter):
    chat.exchange("one", "ANSWER")
    chat.spell("zaj")
    chat.type(f"\x1b{letter}")
    assert "does nothing in the middle of a word" in chat.text()
    assert "ANSWER" in chat.text()
    assert "› zaj" in chat.inside()
    assert not (tmp_path / ".agents").exists()


@pytest.mark.parametrize("esc", ["\x1b", "\x1b[27u"])
@pytest.mark.parametrize("first_repeat_s", [0.25, 0.66, 0.99])
def test_a_held_esc_that_closes_the_chat_does_not_stop_an_unlocked_run(chat, esc, first_repeat_s):
    chat.press(TOGGLE)
    chat.open()
    chat.wait(2)
    passed = chat.type(esc)
    for gap_s in [first_repeat_s, *[0.04] * 30]:
        chat.wait(gap_s)
        passed += chat.type(esc)
    chat.wait(2)
    assert TITLE not in chat.text()
    assert chat.state == "OVERRIDE"
    assert passed + chat.passed() == b""
    assert chat.press(esc) == esc.encode()


def test_a_held_esc_stops_the_answer_and_leaves_the_chat_open(chat):
    chat.enter("one")
    chat.stream("half")
    for gap_s in [2, 0.66, *[0.04] * 30]:
        chat.wait(gap_s)
        chat.type("\x1b[27u")
    chat.end()
    assert " stopped" in chat.inside()


@pytest.mark.parametrize("before", ["", "x\x7f", "oops\x15", "oops\x17"])
def test_btw_typed_in_an_emptied_editor_of_claudes_opens_our_chat(tmp_path, before):
    chat = ChatRig(tmp_path, agent="claude")
    passed = chat.spell(f"{before}/btw why\r")
    assert b"\r" not in passed
    assert chat.backend.asked == ["why"]
