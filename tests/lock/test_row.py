"""What the bottom row says, and how it looks, at 80 columns unless a test says otherwise."""

import re

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig, configured
from harness.terminals import TOGGLE, pasted
from inputlock import Screen

WATCHING = "🔒 WATCH · /stop stops the run · Ctrl+] unlocks"
PUT_AWAY = "earlier text not sent"
TIP = "--lock-mode interrupts lets typing through"
COLOUR = r"\x1b\[(?:3[0-7]|9[0-7]|38;5;\d+)m"
LONG_SENTENCE = "please keep the old tables, and only add an index to the users one"


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, "claude", columns=80)
    rig.say("\x1b[?2004h" + WORKING)
    rig.wait(1)
    return rig


# ---- With no text of the user's


def test_it_teaches_stop_first(rig):
    assert rig.banner() == WATCHING


@pytest.mark.parametrize(("key", "name"), [("\x1b", "Esc"), ("\x03", "Ctrl+C")])
def test_after_a_dropped_interrupt_it_names_stop(rig, key, name):
    rig.press(key)
    assert rig.banner() == f"🔒 WATCH · {name} ignored · to stop the run, type /stop and Enter"


@pytest.mark.parametrize(
    ("agent", "keys"), [("", "Ctrl+C"), ("claude", "Esc"), ("opencode", "Esc twice")]
)
def test_once_unlocked_it_names_the_agents_own_way_to_stop(tmp_path, agent, keys):
    rig = configured(tmp_path, agent)
    rig.press(TOGGLE)
    assert rig.banner() == f"🔓 OVERRIDE · {keys} stops the run · Ctrl+] locks"


def test_with_no_run_it_does_not_offer_to_stop_one(idle):
    idle.ctl("lock")
    assert idle.banner() == "🔒 WATCH · Ctrl+] unlocks"
    idle.press("\x1b")
    assert idle.banner() == "🔒 WATCH · Esc ignored · Ctrl+] unlocks"


@pytest.mark.parametrize("counts", ["\x1b[5~", "a", ""])
def test_the_notice_of_a_dropped_key_goes_as_soon_as_one_counts(rig, counts):
    rig.type("\x19")
    assert rig.banner() == "🔒 WATCH · Ctrl+Y ignored · Ctrl+] unlocks"
    rig.type(counts) if counts else rig.wait(10)
    assert "ignored" not in rig.banner()


# ---- With the line


def test_an_ended_line_is_said_to_be_unsent(rig):
    rig.spell("continue\r")
    assert rig.banner() == "🔒 WATCH › continue · not sent · Ctrl+] puts it in the prompt"


def test_a_sentence_has_the_row_and_a_hint_what_is_left(rig):
    rig.spell("use redis")
    assert rig.banner() == "🔒 WATCH › use redis  · Ctrl+] puts it in the prompt"
    rig.spell(f"\x15{LONG_SENTENCE}")
    assert rig.banner() == f"🔒 WATCH › {LONG_SENTENCE}"


def test_a_warning_keeps_the_room_of_its_shortest_form(rig):
    rig.spell(f"{LONG_SENTENCE}\r")
    assert rig.banner().endswith(f"{LONG_SENTENCE[-54:]} · not sent")


def test_of_several_lines_it_shows_the_last_and_counts_the_others(rig):
    rig.type(pasted("one\ntwo\n" + "x" * 500_000 + " end"))
    assert "› …xxx" in rig.banner() and "x end  (+2 lines)" in rig.banner()


def test_the_text_does_not_move_while_it_is_typed(rig):
    for key in "Fix the tests":
        rig.type(key)
        assert rig.screen()[-1].startswith("🔒 WATCH › F")


def test_new_text_is_not_labelled_cleared(rig):
    rig.spell("old words\x1b")
    assert "cleared · /restore brings it back" in rig.banner()
    rig.spell("new")
    assert "› new" in rig.banner() and "cleared" not in rig.banner()


# ---- At a dialog it says what the next Enter will do


def test_enter_ends_the_line_and_only_later_answers(rig):
    rig.spell("do not")
    rig.say(BLOCKED)
    assert (
        rig.banner() == "💬 DIALOG › do not  · Enter ends this line; it will not answer the dialog"
    )
    rig.type("\r")
    assert rig.banner() == "💬 DIALOG › do not · not sent · keys answer it in a moment"
    rig.wait(1.5)
    assert rig.banner() == "💬 DIALOG › do not · not sent · Enter answers it"
    rig.wait(10)
    assert rig.banner() == "💬 DIALOG · Enter answers it"


@pytest.mark.parametrize(("keys", "hint"), [("", "Enter ends this line"), ("\r", "Enter answers")])
def test_also_beside_a_long_sentence(rig, keys, hint):
    rig.spell(LONG_SENTENCE + keys)
    rig.say(BLOCKED)
    rig.wait(2)
    assert hint in rig.banner()


def test_also_after_a_stray_that_enter_would_bring_back(rig):
    rig.spell("jk")
    rig.say(BLOCKED)
    rig.wait(2)
    assert "Enter answers only the second time" in rig.banner()
    assert rig.press("\r") == b""
    rig.wait(1)
    assert rig.press("\r") == b"\r"


# ---- Text that has gone by itself


def test_the_row_tells_of_it_without_quoting_it(rig):
    rig.spell("my secret\r")
    rig.wait(10)
    assert rig.banner().endswith(f"{PUT_AWAY}; /restore brings it back")
    assert "secret" not in rig.banner()


def test_that_notice_outlasts_one_prompt_and_keeps_the_second_toggle_ours(rig):
    rig.spell("my words\r")
    rig.say(DONE)
    for _ in range(2):
        rig.wait(600)
        assert PUT_AWAY in rig.banner()
        assert rig.press("\x1d") == b""
        assert rig.spell("a prompt\r") == b"a prompt\r"
        rig.say(WORKING)
        rig.say(DONE)
    rig.wait(5)
    assert PUT_AWAY not in rig.banner()
    assert rig.press("\x1d") == b"\x1d"


def test_restore_ends_the_notice(rig):
    rig.spell("my words\r")
    rig.wait(10)
    assert rig.spell("/restore\r") == pasted("my words")
    assert PUT_AWAY not in rig.banner()


def test_it_does_not_offer_restore_where_the_agent_would_get_that_as_text(rig):
    rig.spell("my words\r")
    rig.say(DONE)
    rig.wait(10)
    rig.spell("a prompt")
    assert rig.banner() == PUT_AWAY


# ---- The tip about the other mode


def test_it_comes_once_after_the_second_ended_sentence(rig):
    has_tip = []
    for text in ["use redis", "continue", "keep the old tables", "and the logs", "all of them"]:
        rig.spell(f"{text}\r")
        assert "not sent" in rig.banner()
        has_tip.append("--lock-mode interrupts" in rig.banner())
    assert has_tip == [False, False, True, False, False]


def test_it_can_be_read_whole_once_the_line_has_gone(rig):
    rig.spell(f"use redis\r{LONG_SENTENCE}\r")
    rig.wait(11)
    assert TIP in rig.banner()


def test_it_is_not_given_in_guard(tmp_path):
    rig = configured(tmp_path, lockMode="interrupts")
    for _ in range(3):
        rig.say(WORKING + BLOCKED)
        assert rig.spell("a sentence\r") == b""
        assert "--lock-mode" not in rig.banner()


# ---- Its looks


@pytest.mark.parametrize("terminal", [{}, {"TERM": "xterm-kitty"}, {"TERM_PROGRAM": "vscode"}])
def test_it_is_centred_by_left_padding_alone(tmp_path, terminal):
    rig = Rig(tmp_path, columns=80, **terminal)
    rig.say(WORKING)
    assert re.search(r"unlocks(\x1b\(B|\x1b\[m|\x0f)*\x1b8", rig.written().decode())
    assert rig.screen()[-1] == " " * 16 + WATCHING


def test_each_states_name_has_a_colour_of_its_own_and_the_hint_has_none(tmp_path):
    colours = set()
    for name, mode, report, keys in [
        ("WATCH", "all", "", ""),
        ("GUARD", "interrupts", "", ""),
        ("DIALOG", "all", BLOCKED, ""),
        ("OVERRIDE", "all", "", TOGGLE),
    ]:
        rig = configured(tmp_path, lockMode=mode)
        rig.say(report)
        rig.press(keys)
        before, _, after = rig.written().decode().rpartition(name)
        colours.add(re.findall(COLOUR, before.rpartition("\x1b[K")[2])[-1])
        assert not re.search(COLOUR, after.partition("\x1b8")[0])
    assert len(colours) == 4


def test_no_color(tmp_path):
    rig = Rig(tmp_path, NO_COLOR="1")
    rig.say(WORKING)
    assert f"  {WATCHING}\x1b8" in rig.written().decode()


@pytest.mark.parametrize(
    ("options", "banner"),
    [
        ({"LANG": "C"}, "## WATCH - /stop stops the run - Ctrl+] unlocks"),
        ({"columns": 12}, "🔒 WATCH"),
        ({"columns": 6}, "WATCH"),
        ({"columns": 30}, "🔒 WATCH · /stop stops it"),
    ],
)
def test_it_fits_its_terminal(tmp_path, options, banner):
    assert Rig(tmp_path, watch=True, **options).banner() == banner


@pytest.mark.parametrize(
    ("locale", "text"),
    [({"LANG": ""}, "答え café"), ({"LANG": "", "LC_ALL": "C"}, "???? caf?")],
)
def test_an_unset_locale_means_utf8(tmp_path, locale, text):
    rig = Rig(tmp_path, watch=True, **locale)
    rig.type("答え café")
    assert text in rig.banner()


# ---- With no row of our own


def test_the_title_tells_of_the_line_without_quoting_it(tmp_path):
    rig = Rig(tmp_path, watch=True, banner=False)
    rig.spell("three four\r")
    rig.wait(1)
    title = rig.written().decode().rpartition("\x1b]2;")[2].partition("\x07")[0]
    assert title.endswith("text not sent") and "four" not in title


def test_the_line_borrows_the_last_row_and_puts_it_back(tmp_path):
    rig = Rig(tmp_path, watch=True, banner=False, rows=5)
    bare = Screen(5, 100)

    def output(text):
        bare.feed(text.encode())
        rig.say(text)

    output("1\r\n2\r\n3\r\n4\r\n\x1b[31mfooter")
    rig.spell("hunter2")
    assert "hunter2" in rig.banner()
    for number in range(8):
        output(f"\r\nline {number}")
        assert "hunter2" in rig.banner()
        assert "hunter" not in "".join(rig.screen()[:-1])
    rig.press("\x1b")
    rig.written()
    assert rig.terminal.redraw() + rig.terminal.cursor() == bare.redraw() + bare.cursor()
    assert rig.wrapper.agent_size.rows == 5
