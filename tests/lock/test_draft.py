"""The draft in the bottom row: what it holds, where that goes, and its commands."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig, configured
from harness.terminals import TOGGLE, pasted
from inputlock import (
    CLEARED_LIMIT,
    ENDED_LINES_LIMIT,
    INPUT_LIMIT,
    Command,
    Feature,
    Rank,
    Refusal,
    Screen,
    TypedIn,
    View,
)

MOVES_IT = "Ctrl+Alt+I or Ctrl+] moves it"


def moved(rig):
    """What the toggle gives the agent."""
    return rig.press(TOGGLE)


def restored(rig):
    """What /restore inserts, during a run."""
    rig.say(WORKING)
    return rig.press("/restore\r")


def has_draft(rig):
    return rig.ctl("status")["value"]["status"]["draft"]


def test_typing_shows_in_the_row_and_can_be_edited(rig):
    assert rig.spell("fix teh\x17the tests") + rig.type("\x1b[H>") == b""
    assert rig.banner() == f"🔒 WATCH    › >fix the tests · {MOVES_IT} to the agent"


def test_it_starts_at_one_column_whatever_is_typed_and_whatever_the_state(rig):
    columns = set()
    for step in [*"Fix it", WORKING + BLOCKED, DONE]:
        (rig.say if len(step) > 1 else rig.type)(step)
        rig.screen()
        row = [rig.terminal.line(29, x) for x in range(30)]
        columns.add(next(x for x, text in enumerate(row) if "F" in text.partition("›")[2]))
    assert len(columns) == 1


@pytest.mark.parametrize("order", ["type, toggle", "toggle, type"])
def test_steering_and_the_lock_closes_again(rig, order):
    if order == "type, toggle":
        assert rig.spell("use git mv") + rig.type(TOGGLE) == pasted("use git mv")
    else:
        assert rig.type(TOGGLE) + rig.spell("use git mv") == b"use git mv"
    assert rig.spell("\r") == b"\r"
    rig.wait(5)
    assert rig.state == "WATCH"


def test_an_enter_waits_until_the_agent_has_taken_the_paste(rig):
    rig.spell("go")
    assert rig.type(TOGGLE + "\r") == pasted("go")
    rig.wait(0.31)
    assert rig.passed() == b"\r"


def test_no_key_overtakes_the_draft(rig):
    rig.spell("a")
    assert rig.type(TOGGLE + "b") == pasted("a")
    rig.wait(0.2)
    assert rig.passed() == b"b"


def test_each_paste_moves_as_the_paste_that_it_was(rig):
    for keys in ["see ", pasted("/tmp/bug.png"), " for the bug"]:
        rig.type(keys)
    assert moved(rig) == pasted("see ") + pasted("/tmp/bug.png") + b" for the bug"


def test_a_dialog_between_two_pieces_gets_neither(rig):
    rig.type(b"yes " + pasted("1") + b" too")
    assert rig.type(TOGGLE) == pasted("yes ")
    rig.say(BLOCKED)
    assert rig.press("\x1b") + rig.press("\r") == b"\r"
    rig.say(WORKING)
    rig.wait(1)
    assert rig.passed() == pasted("1") + b" too"


def test_keys_that_scroll_pass_while_it_is_open(rig):
    rig.spell("ab")
    scrolling = "\x1b[5~\x1b[<64;3;4M\x1b[?1;2c"
    assert rig.type(scrolling + "\x1b[D") == scrolling.encode()
    assert "ab" in rig.banner()


def test_the_row_shows_the_last_line_and_counts_the_others(rig):
    rig.type(pasted("one\ntwo\n" + "x" * 500_000 + " end"))
    assert "› …xxx" in rig.banner() and "x end  (+2 lines)" in rig.banner()


def test_input_past_the_limit_is_refused_and_the_rest_is_kept(rig):
    rig.spell("mine")
    rig.type(pasted("x" * INPUT_LIMIT))
    assert "holds at most" in rig.banner()
    assert rig.type(TOGGLE) == pasted("mine")


def test_so_are_lines_past_the_limit(rig):
    rig.type("a b\r" * ENDED_LINES_LIMIT + "more")
    assert "holds at most" in rig.banner()
    assert moved(rig) == pasted("\n".join(["a b"] * ENDED_LINES_LIMIT))


@pytest.mark.parametrize("new_line", ["\\\r", "\n", "\x1b[13;2u"])
def test_adding_a_line(rig, new_line):
    rig.type(f"first{new_line}second")
    rig.say(DONE)
    assert rig.press("\r") == pasted("first\nsecond") + b"\r"


# ---- It stays


@pytest.mark.parametrize("pause_s", [16, 61, 660])
def test_a_pause_cuts_no_sentence(rig, pause_s):
    rig.spell("do not ")
    rig.wait(pause_s)
    rig.spell("delete the folder")
    assert moved(rig) + rig.press("\r") == pasted("do not delete the folder") + b"\r"


@pytest.mark.parametrize("enter", ["\r", "\x1b\r"])
def test_enter_ends_it_and_neither_time_nor_a_stray_key_takes_it(rig, enter):
    rig.type(f"use tabs{enter}")
    rig.wait(17)
    rig.type("j")
    rig.wait(660)
    rig.say(DONE)
    assert rig.banner() == f"DRAFT    › use tabs · not sent · {MOVES_IT}"
    assert rig.passed() + moved(rig) == pasted("use tabs")
    assert rig.banner() == ""


def test_an_ended_draft_goes_on_on_a_new_line(rig):
    rig.spell("one two\r")
    rig.wait(600)
    rig.spell("three four\r")
    assert "three four (+1 line)" in rig.banner()
    assert moved(rig) == pasted("one two\nthree four")


@pytest.mark.parametrize("action", ["unlock", "toggle", "lock", "send"])
def test_no_action_of_ctl_takes_it_or_sends_it(rig, action):
    rig.spell("my secret words")
    rig.wait(3)
    rig.ctl(action, "a prompt" if action == "send" else "")
    assert rig.press("") + rig.press("") == (pasted("a prompt") + b"\r") * (action == "send")
    assert has_draft(rig) and "secret" not in str(rig.ctl("status"))
    assert moved(rig) == pasted("my secret words")
    assert not has_draft(rig)


def test_once_the_lock_is_open_typing_goes_past_an_ended_draft(rig):
    rig.spell("for later\r")
    rig.say(DONE)
    assert rig.spell("now this\r") == b"now this\r"
    assert "for later" in rig.banner()


def test_with_no_banner_the_title_counts_it(tmp_path):
    rig = Rig(tmp_path, watch=True, banner=False)
    rig.spell("one two\rthree four\r")
    rig.wait(1)
    title = rig.written().decode().rpartition("\x1b]2;")[2].partition("\x07")[0]
    assert title.endswith("2 unsent lines") and "four" not in "".join(rig.screen())


# ---- When the run ends


@pytest.mark.parametrize("pause_s", [0, 9, 600])
@pytest.mark.parametrize("bunch", ["d", "drop ", "删除用户表的时候" * 5])
def test_the_sentence_goes_on_in_the_row_and_enter_sends_it(rig, bunch, pause_s):
    rig.spell("Do NOT ")
    rig.say(DONE)
    rig.wait(pause_s)
    assert rig.banner() == "DRAFT    › Do NOT   · Enter sends, Esc clears"
    assert rig.type(bunch) + rig.spell("it\r") == pasted(f"Do NOT {bunch}it") + b"\r"


def test_enter_does_not_send_a_draft_that_holds_a_paste(rig):
    rig.spell("do NOT ")
    rig.say(DONE)
    assert rig.press(pasted("drop ")) + rig.spell("it\r") == b""
    assert moved(rig) == pasted("do NOT ") + pasted("drop ") + b"it"


def test_backspace_takes_one_letter(rig):
    rig.type("a\nb\nc\ndd")
    rig.say(DONE)
    assert rig.press("\x7f") + rig.press("\r") == pasted("a\nb\nc\nd") + b"\r"


def test_a_command_stays_ours(rig):
    rig.spell("/lock sta")
    rig.say(DONE)
    assert rig.spell("tus\r") == b""
    assert rig.banner() == "Input lock is enabled: IDLE"


# ---- Strays


@pytest.mark.parametrize("stray", ["j", "jjjj", " ", "hunter2\r", " \r"])
def test_one_key_or_one_ended_word_is_cleared_after_15_s(rig, stray):
    rig.spell(stray)
    rig.wait(14)
    assert has_draft(rig)
    rig.wait(1)
    assert not has_draft(rig)
    assert restored(rig) == pasted(stray.rstrip("\r"))


@pytest.mark.parametrize("text", ["jk", "表", "表\r", "a b\r"])
def test_other_text_is_no_stray(rig, text):
    rig.spell(text)
    rig.wait(600)
    assert moved(rig) == pasted(text.rstrip("\r"))


def test_a_password_goes_from_among_other_lines(rig):
    rig.spell("one two\rhunter2\rhunter2\rthree four")
    rig.wait(15)
    assert moved(rig) == pasted("one two\nthree four")


@pytest.mark.parametrize("prompt", [pasted("run it"), b"run it", b"/model", b"@a", b"!ls"])
def test_a_new_prompt_does_not_run_into_old_letters(rig, prompt):
    rig.spell("a stray")
    rig.say(DONE)
    rig.wait(1 if prompt == pasted("run it") else 15)
    assert rig.type(prompt + b"\r") == prompt + b"\r"
    assert moved(rig) == pasted("a stray")


def test_while_the_lock_is_shut_they_join(rig):
    rig.spell("port 80")
    rig.wait(60)
    rig.spell("80")
    assert moved(rig) == pasted("port 8080")


# ---- Clearing


@pytest.mark.parametrize("keys", ["\x1b", "\x03", "\r\x1b"])
def test_it_can_be_cleared_and_restored(rig, keys):
    rig.spell("my words")
    assert rig.press(keys) == b""
    assert "words" not in rig.banner() and "/restore" in rig.banner()
    rig.wait(3600)
    assert restored(rig) == pasted("my words")
    assert rig.state == "OVERRIDE"


@pytest.mark.parametrize(("state", "stays"), [("IDLE", False), ("OVERRIDE", True)])
def test_with_the_lock_open_esc_reaches_the_agent_past_an_ended_draft(rig, state, stays):
    rig.spell("my words\r")
    rig.say(DONE) if state == "IDLE" else rig.ctl("unlock")
    assert (rig.press("\x1b"), has_draft(rig)) == (b"\x1b", stays)


def test_restore_goes_back_in_order_and_words_push_out_no_sentence(rig):
    texts = ["a sentence", *(f"word{number}" for number in range(CLEARED_LIMIT + 5))]
    for text in texts:
        rig.press(f"{text}\x03")
    for text in [*reversed(texts[1 - CLEARED_LIMIT :]), "a sentence"]:
        assert rig.press("/restore\r") == pasted(text)
        rig.press("\r")
        rig.wait(5)
    assert rig.press("/restore\r") == b""
    assert "No text has been cleared" in rig.banner()


def test_a_paste_comes_back_as_text(rig):
    rig.press(pasted("a\r\n\x1b[2J") + b"\x03")
    assert restored(rig) == pasted("a\n␛[2J")


def test_restore_typed_into_an_agent_that_lacks_it_is_taken_back(tmp_path):
    rig = Rig(tmp_path, "claude")
    rig.say("\x1b[?2004h" + WORKING)
    rig.spell("next\x03")
    rig.say(DONE)
    rig.wait(1)
    assert rig.spell("/restore\r") == b"/restore" + b"\x7f" * 8 + pasted("next")
    rig.press("\r")
    assert rig.spell("/restore\r") == b"/restore\r"


# ---- Commands


@pytest.mark.parametrize(
    "text", ["/lock", "/input-lock", "/loc\x7fck x\x17", "、lock", "／ｌｏｃｋ", "・lock"]
)
def test_a_typed_command_unlocks(rig, text):
    assert rig.spell(f"{text}\r") == b""
    assert rig.state == "OVERRIDE"


@pytest.mark.parametrize(
    "text", ["a/lock", "now delete /lock", "/lock the door", "/lo", "/ lock", "a\n/lock"]
)
def test_anything_else_is_text(rig, text):
    rig.spell(f"{text}\r")
    assert rig.state == "WATCH"
    assert moved(rig) == pasted(text)


@pytest.mark.parametrize("keys", [[pasted("/lock")], ["/", pasted("lock")]])
def test_a_pasted_command_is_text(rig, keys):
    for key in [*keys, "\r"]:
        rig.press(key)
    assert rig.state == "WATCH"


def test_lock_after_an_ended_draft_moves_it(rig):
    assert rig.spell("use tabs\r/lock\r") == pasted("use tabs")
    assert rig.state == "OVERRIDE"


def test_a_refused_question_stays_in_the_row(rig):
    rig.spell("/btw why\r")
    assert "There is no side chat around this agent" in rig.banner()
    assert moved(rig) == pasted("/btw why")


def test_disabling(rig):
    rig.spell("/lock disable\r")
    assert rig.state == "IDLE"


def test_stop_does_what_ctl_interrupt_does(rig):
    assert rig.spell("for later\r/stop\r") == b"\x03"
    assert rig.state == "WATCH" and "for later" in rig.banner()


def test_at_rest_an_agent_keeps_its_own_stop(tmp_path):
    rig = Rig(tmp_path, "codex")
    assert rig.spell("/stop\r") == b"/stop\r"


def test_an_error_in_a_command_ends_its_feature_and_the_lock_stays(tmp_path):
    rig = Rig(tmp_path, watch=True)
    desk = rig.wrapper.desk
    feature = Feature("Noting", rig.loop, desk.notices.say)
    desk.commands.add(Command(feature, "note", "", "", lambda _: 1 / 0, TypedIn.LINE))
    rig.spell("/note\r")
    assert "Noting failed, and is off" in rig.banner()
    assert (rig.press("\x03"), rig.state) == (b"", "WATCH")


def test_a_refused_command_that_follows_half_a_sentence_keeps_its_words(idle):
    idle.spell("half ")
    idle.say(WORKING)
    idle.press("\x14")
    idle.spell("/btw why is it slow\r")
    assert b"/btw why is it slow" in moved(idle)


def test_a_view_that_refuses_a_key_says_why_and_the_lock_stays(rig):
    class Refusing(View):
        rank = Rank.LIST

        def take(self, key):
            raise Refusal("not now")

    focus = rig.wrapper.desk.focus
    focus.push(Refusing(focus, Feature("Refusing", rig.loop, pytest.fail)))
    assert (rig.press("\r"), rig.state) == (b"", "WATCH")
    assert "not now" in rig.banner()


def test_no_setting_opens_the_lock_of_a_watched_command(tmp_path):
    rig = Rig(tmp_path, watch=True)
    rig.settings.save({"enabled": False})
    assert (rig.press("\x03"), rig.state) == (b"", "WATCH")


# ---- The rest of a sentence that began in the agent's editor


@pytest.mark.parametrize("pause_s", [0, 600])
def test_a_run_that_starts_diverts_it_and_the_toggle_joins_it(idle, pause_s):
    assert idle.spell("keep x") == b"keep x"
    idle.say(WORKING)
    idle.wait(pause_s)
    assert idle.spell("\x7fi") == b""
    idle.wait(pause_s)
    assert idle.spell("t\r") == b""
    assert "…‹Backspace›it" in idle.banner() and "key dropped" in idle.banner()
    assert moved(idle) == b"\x7fit"


def test_in_it_a_slash_begins_a_command_only_after_a_dropped_key(idle):
    idle.spell("delete ")
    idle.say(WORKING)
    assert (idle.spell("/lock\r"), idle.state) == (b"", "WATCH")
    assert (idle.spell("/lock\r"), idle.state) == (b"/lock", "OVERRIDE")


def test_a_prompts_own_run_is_locked(idle):
    idle.spell("go\r")
    idle.say(WORKING)
    assert idle.spell("stray\r") == b""


def test_a_toggle_that_locks_always_locks(rig):
    assert rig.press(TOGGLE) + rig.spell("half ") + rig.press(TOGGLE) == b"half "
    assert rig.spell("more\r") == b""


@pytest.mark.parametrize("pause_s", [0, 600])
@pytest.mark.parametrize("ending", ["\r", "\x1b"])
@pytest.mark.parametrize(
    ("first", "rest"),
    [("first ", "y second"), ("port 80", "\x7f\x7f443"), ("edit build", "/old"), ("a b", "\x17c")],
)
def test_a_dialog_cuts_it_and_it_joins_as_bare_typing_would(tmp_path, first, rest, ending, pause_s):
    rig = configured(tmp_path, lockMode="interrupts")
    assert rig.spell(first) == first.encode()
    rig.say(BLOCKED)
    rig.wait(pause_s)
    assert rig.spell(rest + ending) == b""
    rig.wait(1)
    assert rig.press("1") == b"1"
    rig.say(WORKING)
    rig.wait(1)
    assert rig.passed() == rest.encode()


def test_if_the_dialog_goes_by_itself_the_sentence_goes_on(rig):
    rig.press(TOGGLE)
    rig.spell("first ")
    rig.say(BLOCKED)
    rig.spell("sec")
    rig.say(WORKING)
    assert rig.spell("ond half\r") == b"second half\r"


def test_the_enter_of_a_cut_sentence_answers_nothing(rig):
    rig.press(TOGGLE)
    rig.spell("all typed")
    rig.say(BLOCKED)
    rig.wait(600)
    assert "Enter turns to the dialog" in rig.banner()
    assert rig.press("\r") == b""
    assert rig.press("\r") == b"\r"


def test_text_that_an_unknown_key_has_sent_cuts_no_dialog_off(tmp_path):
    rig = Rig(tmp_path, "codex")
    rig.say(WORKING)
    rig.press(TOGGLE)
    rig.spell("queue this\t")
    rig.say("──────────\r\n› Ask Codex to do anything")
    rig.wait(2)
    rig.say(f"\x1b[2J{BLOCKED}")
    rig.wait(3)
    assert rig.press("y") == b"y"


# ---- With no row of our own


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
