"""The line in the bottom row: what it holds, where that goes, and its commands."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE
from inputlock import INPUT_LIMIT, Screen


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~".encode()


def restored(rig):
    """What /restore inserts, during a run."""
    rig.say(WORKING)
    return rig.press("/restore\r")


def test_typing_shows_in_the_row_and_can_be_edited(rig):
    assert rig.spell("fix teh\x17the tests") + rig.type("\x1b[H>") == b""
    assert rig.banner() == "🔒 >fix the tests · Ctrl+Alt+I moves it to the agent"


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


def test_an_edit_in_the_middle_is_finished_in_the_line_though_the_run_ends(rig):
    rig.spell("ad")
    rig.type("\x1b[D")
    rig.say(DONE)
    assert rig.spell("bc\r") == pasted("abcd") + b"\r"


def test_no_key_overtakes_the_text_that_it_carries(rig):
    rig.spell("a")
    rig.say(DONE)
    assert rig.type("b") == pasted("a")
    rig.wait(0.2)
    assert rig.passed() == b"b"


def test_keys_that_scroll_pass_while_it_is_open(rig):
    rig.spell("ab")
    scrolling = "\x1b[5~\x1b[<64;3;4M\x1b[?1;2c"
    assert rig.type(scrolling + "\x1b[D") == scrolling.encode()
    assert "ab" in rig.banner()


def test_a_long_line_shows_its_end_and_stays_short(rig):
    rig.type(pasted("x" * 500_000 + "\nend"))
    assert rig.banner().startswith("🔒 …xxx") and "x↵end " in rig.banner()


def test_input_past_the_limit_is_refused_and_the_rest_is_kept(rig):
    rig.spell("mine")
    rig.type(pasted("x" * INPUT_LIMIT))
    assert "holds at most" in rig.banner()
    assert rig.type(TOGGLE) == pasted("mine")


# ---- Text that is put away


@pytest.mark.parametrize("ending", ["\r", "\x1b", "\x03", "quiet", "unlock", "toggle"])
def test_it_is_hidden_never_sent_and_can_be_restored(rig, ending):
    rig.spell("hunter2")
    if ending == "quiet":
        rig.wait(15)
    elif ending.isalpha():
        rig.ctl(ending)
        rig.ctl("lock")
    else:
        rig.press(ending)
    assert rig.passed() == b""
    assert "hunter" not in rig.banner() and "/restore" in rig.banner()
    assert restored(rig) == pasted("hunter2")
    assert rig.state == "OVERRIDE"


def test_an_unlock_still_tells_of_it(tmp_path):
    rig = Rig(tmp_path, "claude")
    rig.say(WORKING)
    rig.spell("use tabs\r")
    rig.press(TOGGLE)
    assert rig.banner() == "🔓 OVERRIDE · Ctrl+Alt+I locks · text put away: /restore inserts it"


def test_lines_within_15_s_are_one_and_a_later_one_replaces_them(rig):
    rig.spell("old\r")
    rig.wait(16)
    rig.spell("one\r")
    rig.wait(10)
    rig.spell("two\r")
    assert restored(rig) == pasted("one\ntwo")


def test_it_outlasts_later_runs_for_ten_minutes(rig):
    rig.spell("kept\r")
    rig.say(DONE)
    rig.wait(590)
    assert restored(rig) == pasted("kept")
    rig.press(TOGGLE)
    rig.spell("gone\r")
    rig.wait(601)
    assert restored(rig) == b""
    assert "No text is put away" in rig.banner()


def test_a_paste_comes_back_as_text(rig):
    rig.press(pasted("a\r\n\x1b[2J") + b"\r")
    assert restored(rig) == pasted("a\n␛[2J")


def test_the_toggle_inserts_it_from_two_seconds_after_the_run(rig):
    rig.spell("next\r")
    rig.say(DONE)
    assert (rig.banner(), rig.type(TOGGLE)) == ("", b"")
    rig.wait(2)
    assert rig.banner() == "Ctrl+Alt+I inserts the text that you typed"
    assert rig.type(TOGGLE) == pasted("next")
    assert rig.banner() == ""


def test_but_not_into_a_sentence_that_is_being_typed(rig):
    rig.spell("hunter2\r")
    rig.spell("go ")
    rig.say(DONE)
    rig.wait(3)
    assert rig.spell("on") + rig.type(TOGGLE) + rig.spell("\r") == pasted("go ") + b"on\r"


def test_restore_typed_into_an_agent_that_lacks_it_is_taken_back(tmp_path):
    rig = Rig(tmp_path, "claude")
    rig.say("\x1b[?2004h" + WORKING)
    rig.spell("next\r")
    rig.say(DONE)
    rig.wait(1)
    assert rig.spell("/restore\r") == b"/restore" + b"\x7f" * 8 + pasted("next")
    rig.press("\r")
    assert rig.spell("/restore\r") == b"/restore\r"


# ---- When the run ends


def test_the_next_key_carries_the_sentence(rig):
    rig.spell("Do NOT ")
    rig.say(DONE)
    rig.wait(9)
    assert (rig.passed(), rig.banner()) == (b"", "› Do NOT   · Enter sends, Esc puts it away")
    assert rig.spell("drop it\r") == pasted("Do NOT ") + b"drop it\r"


def test_enter_carries_and_sends_it(rig):
    rig.spell("go on")
    rig.say(DONE)
    assert rig.press("\r") == pasted("go on") + b"\r"


@pytest.mark.parametrize("bunch", ["dro", "删除用户表的时候"])
def test_letters_that_a_link_or_an_input_method_bunched_are_typing(rig, bunch):
    rig.spell("Do NOT ")
    rig.say(DONE)
    assert rig.press(bunch) == pasted("Do NOT ") + bunch.encode()


@pytest.mark.parametrize("prompt", [pasted("run the tests") + b"\r", b"run the tests\r", b"yes\r"])
def test_a_scripts_prompt_goes_alone(rig, prompt):
    rig.spell("stray")
    rig.say(DONE)
    assert rig.press(prompt) == prompt
    assert restored(rig) == pasted("stray")


def test_stray_keys_between_a_scripts_paste_and_its_enter_stay_out(rig):
    rig.spell("xx")
    rig.say(DONE)
    assert rig.type(pasted("prompt")) + rig.spell("yyy\r") == pasted("prompt") + b"\r"


def test_enter_does_not_carry_a_line_that_holds_a_paste(rig):
    rig.type(pasted("meant for another pane"))
    rig.say(DONE)
    assert rig.press("\r") == b""
    assert restored(rig) == pasted("meant for another pane")


def test_a_command_stays_ours(rig):
    rig.spell("/lock sta")
    rig.say(DONE)
    assert rig.spell("tus\r") == b""
    assert rig.banner() == "Input lock is enabled: IDLE"


# ---- Commands


@pytest.mark.parametrize(
    "text",
    ["/lock", "/input-lock", "/loc\x7fck x\x17", "、lock", "／ｌｏｃｋ", "・lock", "oops /lock"],
)
def test_a_typed_command_unlocks(rig, text):
    assert rig.spell(f"{text}\r") == b""
    assert rig.state == "OVERRIDE"


@pytest.mark.parametrize("text", ["a/lock", "fix /etc/hosts", "/lock the door", "/lo", "/ lock"])
def test_anything_else_is_text(rig, text):
    rig.spell(f"{text}\r")
    assert rig.state == "WATCH"
    assert restored(rig) == pasted(text)


@pytest.mark.parametrize("keys", [[pasted("/lock")], ["/", pasted("lock")]])
def test_a_pasted_command_is_text(rig, keys):
    for key in [*keys, "\r"]:
        rig.press(key)
    assert rig.state == "WATCH"


def test_the_text_before_a_command_is_put_away(rig):
    rig.spell("hello /lock status\r")
    assert "enabled: WATCH" in rig.banner()
    assert restored(rig) == pasted("hello ")


def test_a_command_may_rest_for_a_minute(rig):
    rig.spell("/lock")
    rig.wait(59)
    assert "/lock" in rig.banner() and "Enter runs it" in rig.banner()
    rig.wait(2)
    assert "WATCH" in rig.banner()


def test_a_question_with_no_side_chat_is_kept(rig):
    rig.spell("/btw why\r")
    assert "There is no side chat around this agent" in rig.banner()
    assert restored(rig) == pasted("/btw why")


def test_disabling(rig):
    rig.spell("/lock disable\r")
    assert rig.state == "IDLE"


# ---- A sentence that began in the agent's editor


def test_it_goes_on_there_when_another_run_begins(idle):
    passed = idle.spell("keep ")
    idle.say(WORKING)
    idle.wait(9)
    assert "GUARD" in idle.banner()
    assert passed + idle.spell("it\x04 whole\r") == b"keep it whole\r"
    assert idle.spell("more") == b""


def test_a_prompts_own_run_is_locked(idle):
    idle.spell("go\r")
    idle.say(WORKING)
    assert idle.spell("stray\r") == b""


@pytest.mark.parametrize("ending", ["\r", "\x1b"])
def test_a_dialog_cuts_it_and_the_halves_rejoin_unsent(rig, ending):
    rig.press(TOGGLE)
    assert rig.spell("first ") == b"first "
    rig.say(BLOCKED)
    assert rig.spell(f"y second{ending}") == b""
    rig.wait(1)
    assert rig.press("1") == b"1"
    rig.say(WORKING)
    rig.wait(1)
    assert rig.passed() == pasted("y second")


def test_if_the_dialog_goes_by_itself_the_sentence_goes_on(rig):
    rig.press(TOGGLE)
    rig.spell("first ")
    rig.say(BLOCKED)
    rig.spell("sec")
    rig.say(WORKING)
    assert rig.spell("ond\r") == pasted("sec") + b"ond\r"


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
