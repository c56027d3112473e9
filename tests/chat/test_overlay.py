"""The side chat's overlay and its keys, with no real agent."""

import base64
import re

import pytest

from harness.chat import ChatRig
from harness.pi import ALT_W, TITLE
from harness.terminals import TOGGLE
from inputlock import ToolResult

ROWS = "".join(f"row {number}\n" for number in range(100))
CODE = "all:\n\tcc a.c"
ANSWER = f"Use **this**:\n```sh\nfirst\n```\nor\n```make\n{CODE}\n```\n"
RUSSIAN_ALT_W = "\x1b[1094::119;3u"
REPORTS_THE_BASE_KEY = 4  # one of kitty's keyboard flags


def height(chat):
    return next(y for y, line in enumerate(chat.screen()) if "/help" in line or "PgDn" in line) + 1


def clipboard(chat):
    return base64.b64decode(re.search(rb"\x1b\]52;c;(.*?)\x07", chat.written())[1]).decode()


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
    assert chat.screen()[2:6] == calls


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
    assert chat.screen()[1:3] == [" › count", " row 0"]
    chat.press("\x1b[1;5F")
    assert " row 99" in chat.screen()


def test_the_overlay_is_only_as_tall_as_it_needs_and_spares_the_editor(chat):
    chat.say("\r\n" * 24 + "THE EDITOR\r\n\r\n\r\nTHE FOOTER")
    assert height(chat) == 4
    chat.exchange("one", "ONE")
    assert height(chat) == 6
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
    assert "› zaj" in chat.screen()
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
    assert " stopped" in chat.screen()


@pytest.mark.parametrize("before", ["", "x\x7f", "oops\x15", "oops\x17"])
def test_btw_typed_in_an_emptied_editor_of_claudes_opens_our_chat(tmp_path, before):
    chat = ChatRig(tmp_path, agent="claude")
    passed = chat.spell(f"{before}/btw why\r")
    assert b"\r" not in passed
    assert chat.backend.asked == ["why"]
