"""The edges of a dialog, and keys that are held across a change of hands."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE

SENTENCE = "and then also update the 2 readme files\r"
ABORTED = "\x1b]7501;state=idle\x07"
CLICK = "\x1b[<0;9;9M\x1b[<0;9;9m"


@pytest.fixture
def asked(rig):
    rig.say(BLOCKED)
    rig.wait(1)
    return rig


def hold(rig, key, first_repeat_s, repeats):
    """The repeats of a key that has just been pressed."""
    rig.wait(first_repeat_s)
    passed = b""
    for _ in range(repeats):
        passed += rig.type(key)
        rig.wait(0.033)
    rig.wait(1)
    return passed + rig.passed()


def test_a_new_dialog_takes_no_key_for_400_ms(rig):
    rig.say(BLOCKED)
    rig.wait(0.39)
    assert rig.type("\r") == b""
    assert "press it again" in rig.banner()
    assert rig.press("\r") == b"\r"


def test_text_in_that_time_opens_the_line(rig):
    rig.say(BLOCKED)
    rig.wait(0.39)
    assert rig.spell("yes and no") == b""
    assert rig.banner().startswith("💬 DIALOG › yes and no  · Enter ends this line")


@pytest.mark.parametrize("pause_s", [0, 3, 14, 600])
@pytest.mark.parametrize("cut", range(len("and "), len(SENTENCE), 4))
def test_no_key_of_an_earlier_sentence_answers(rig, cut, pause_s):
    rig.spell(SENTENCE[:cut])
    rig.say(BLOCKED)
    rig.wait(pause_s)
    assert rig.spell(SENTENCE[cut:]) == b""
    rig.wait(1)
    assert rig.press("y") == b"y"
    rig.say(WORKING)
    assert SENTENCE[:-1].encode() in rig.press(TOGGLE)


@pytest.mark.parametrize(("cut", "pause_s"), [("an", 0), ("an", 1.5), ("and", 3), ("and", 55)])
def test_nor_does_one_that_was_cut_at_its_first_word(rig, cut, pause_s):
    rig.spell(cut)
    rig.say(BLOCKED)
    rig.wait(pause_s)
    assert rig.spell(SENTENCE.removeprefix(cut)) == b""
    assert SENTENCE[:-1] in rig.banner()


def test_after_a_stray_and_a_pause_a_key_answers(rig):
    rig.spell("jk")
    rig.say(BLOCKED)
    rig.wait(2)
    assert rig.type("1") == b"1"


@pytest.mark.parametrize(
    ("text", "pause_s", "is_told"), [("jk", 0, False), ("jk", 3, False), ("do not", 3, True)]
)
def test_an_enter_at_a_dialog_does_not_make_a_stray_worth_a_notice(rig, text, pause_s, is_told):
    rig.spell(text)
    rig.say(BLOCKED)
    rig.wait(pause_s)
    assert rig.type("\r") == b""
    assert f"› {text} · not sent" in rig.banner()
    rig.wait(2)
    assert rig.press("\r") == b"\r"
    rig.say(DONE)
    rig.wait(10)
    assert ("earlier text not sent" in rig.banner()) == is_told
    assert rig.press(" ") == b" "


def test_the_line_offers_no_answer_to_a_dialog_that_claude_holds_behind_a_draft(tmp_path):
    rig = Rig(tmp_path, "claude")
    rule = "─" * 20
    rig.say(f"{WORKING}{rule}\r\n❯\xa0my draft\r\n{rule}")
    rig.spell("and then")
    rig.say(BLOCKED)
    rig.wait(3)
    assert rig.banner().endswith("and then  · not sent · Ctrl+] puts it in the prompt")


@pytest.mark.parametrize("key", ["\x1b", "\x03"])
def test_esc_clears_the_line_and_hands_the_keyboard_over(rig, key):
    rig.spell("a note")
    rig.say(BLOCKED)
    assert rig.press(key) == b""
    assert rig.banner() == "💬 DIALOG · Enter answers it · text cleared · /restore brings it back"
    assert rig.type("\r") == b"\r"


def test_a_sentence_begun_after_one_dialog_keeps_the_next_waiting(asked):
    assert asked.press("y") == b"y"
    asked.say(WORKING)
    asked.spell("a note")
    asked.say(BLOCKED)
    assert asked.press(" more\r") == b""
    assert "a note more" in asked.banner()


@pytest.mark.parametrize("text", ["a note", "continue"])
def test_the_toggle_opens_an_ended_line_so_that_its_enter_answers_nothing(rig, text):
    rig.spell(f"{text}\r")
    rig.wait(5)
    rig.say(BLOCKED)
    assert rig.press(TOGGLE) == b""
    rig.wait(600)
    assert rig.press("\r") == b""


def test_after_enter_another_sentence_may_follow(rig):
    rig.spell("one")
    rig.say(BLOCKED)
    rig.spell("\r")
    rig.wait(1)
    assert rig.spell("yes, two\r") + rig.spell("\x1b") == b""


def test_the_toggle_inserts_nothing_into_a_dialog(rig):
    rig.spell("note")
    rig.say(BLOCKED)
    assert rig.press(TOGGLE) + rig.spell("s\r") == b""
    assert rig.state == "OVERRIDE"


def test_a_key_that_follows_the_answer_at_once_hits_no_run(asked):
    asked.press(TOGGLE)
    assert asked.type("y\x1b[27u\r") == b"y"
    asked.wait(0.05)
    asked.say(WORKING)
    asked.wait(2)
    assert asked.passed() == b""


@pytest.mark.parametrize("answer", ["\r", "y"])
@pytest.mark.parametrize("then", [WORKING, DONE, WORKING + BLOCKED])
def test_nor_the_editor_or_the_next_dialog(asked, answer, then):
    assert asked.type(answer + "\x1b[27u\r") == answer.encode()
    asked.wait(0.05)
    asked.say(then)
    asked.wait(2)
    assert asked.passed() == b""


def test_a_sentence_right_after_rejecting_arrives_whole(asked):
    asked.type("\x1b[27u")
    asked.wait(0.05)
    asked.say(ABORTED)
    asked.wait(0.1)
    assert asked.spell("use git mv\r") == b"use git mv\r"


def test_editing_keys_in_a_dialog_all_arrive(asked):
    keys = "a b c\x17\x17\x17\x7f\x7f\x7f"
    assert b"".join(map(asked.type, keys)) == keys.encode()


def test_the_rest_of_an_answer_whose_dialog_timed_out_is_kept_whole(asked):
    asked.press(TOGGLE)
    asked.spell("call it ")
    asked.say(WORKING)
    assert asked.spell("main") == b""
    assert asked.type(TOGGLE) == b"\x1b[200~call it main\x1b[201~"


@pytest.mark.parametrize("reports", ["\x1b[O{}\x1b[I", "\x1b[O\x1b[I{}"])
def test_the_click_that_focuses_the_window_is_dropped(asked, reports):
    assert asked.press(reports.format(CLICK)) == b"\x1b[O\x1b[I"
    assert asked.press(CLICK) == CLICK.encode()


@pytest.mark.parametrize(("over_ssh", "arrives"), [("", b"\x1b"), ("1", b"\x1b[B")])
def test_an_arrow_that_ssh_cut_in_two_stays_whole(tmp_path, over_ssh, arrives):
    rig = Rig(tmp_path, SSH_CONNECTION=over_ssh)
    rig.say(BLOCKED)
    rig.wait(1)
    rig.type("\x1b")
    rig.wait(0.06)
    assert rig.type("[B") == arrives


# ---- Held keys


@pytest.mark.parametrize("first_repeat_s", [0.25, 0.5, 0.66, 1.0])
@pytest.mark.parametrize("repeats", [2, 40])
@pytest.mark.parametrize(("key", "sign"), [("\r", WORKING + BLOCKED), ("\r", ""), ("y", None)])
def test_one_press_answers_one_dialog(asked, key, sign, first_repeat_s, repeats):
    assert asked.type(key) == key.encode()
    asked.say(WORKING + BLOCKED if sign is None else sign)
    assert hold(asked, key, first_repeat_s, repeats) == b""


@pytest.mark.parametrize("every_s", [0.75, 0.9, 1.05])
def test_each_press_answers_a_dialog(asked, every_s):
    for _ in range(4):
        passed = asked.type("\r")
        asked.wait(0.25)
        assert passed + asked.passed() == b"\r"
        asked.say(WORKING + BLOCKED)
        asked.wait(every_s - 0.25)


@pytest.mark.parametrize("is_running", [False, True])
def test_so_does_an_enter_one_second_after_the_command_that_opened_it(idle, is_running):
    if is_running:
        idle.say(WORKING)
        idle.press(TOGGLE)
    idle.spell("/deploy")
    idle.type("\r")
    idle.say(BLOCKED)
    idle.wait(1)
    idle.type("\r")
    idle.wait(0.21)
    assert idle.passed() == b"\r"


def test_a_release_shows_that_the_next_is_a_new_press(asked):
    asked.type("\x1b[13u\x1b[13;1:3u")
    asked.wait(0.5)
    assert asked.type("\x1b[13u") == b"\x1b[13u"


@pytest.mark.parametrize("first_repeat_s", [0.25, 0.66, 1.0])
@pytest.mark.parametrize("repeats", [2, 3, 40])
def test_a_held_toggle_acts_once(rig, first_repeat_s, repeats):
    rig.type(TOGGLE)
    hold(rig, TOGGLE, first_repeat_s, repeats)
    assert rig.state == "OVERRIDE"


def test_so_it_does_with_kittys_keys(rig):
    assert rig.press("\x1b[105;7:1u\x1b[105;7:2u\x1b[105;7:2u\x1b[105;7:3u") == b""
    assert rig.state == "OVERRIDE"


def test_a_second_press_of_the_toggle_counts(rig):
    for state in ("OVERRIDE", "WATCH", "OVERRIDE", "WATCH"):
        rig.type(TOGGLE)
        rig.wait(0.6)
        assert rig.state == state


@pytest.mark.parametrize("tab_after_s", [0.012, 0])
def test_a_held_esc_and_a_touch_of_tab_are_no_toggle(rig, tab_after_s):
    rig.type("\x1b")
    rig.wait(0.5)
    for _ in range(5):
        rig.type("\x1b")
        rig.wait(0.033)
    rig.type("\x1b")
    rig.wait(tab_after_s)
    assert rig.type("\t") + hold(rig, "\x1b", 0.02, 5) == b""
    assert rig.state == "WATCH"


def test_an_interrupt_held_while_the_run_ends_does_not_reach_the_editor(rig):
    rig.type("\x03")
    rig.say(DONE)
    assert hold(rig, "\x03", 0.5, 20) == b""


def test_a_doubled_letter_is_no_held_key(rig):
    rig.spell("al")
    assert rig.type(TOGGLE) + rig.spell("ll") == b"\x1b[200~al\x1b[201~ll"


# ---- Prompts of a plain command


@pytest.fixture
def watched(tmp_path):
    return Rig(tmp_path, watch=True)


@pytest.mark.parametrize(
    "prompt", ["Go on? [y/N] ", "Continue [Y/n]? ", "Connect (yes/no/[fingerprint])? ", "(y/n): "]
)
def test_a_yes_or_no_question_gets_its_keys(watched, prompt):
    watched.say(prompt)
    assert watched.press("y") == b"y"
    watched.say("y")
    assert watched.press("\r") == b"\r"
    watched.say("\r\n")
    assert watched.press("\x03") == b""


def test_a_password_prompt_takes_the_keyboard_and_nothing_of_it_shows(watched):
    watched.spell("note")
    watched.pty.echoes = False
    watched.say("Password: ")
    assert watched.spell("hunter") == b"hunter"
    watched.pty.echoes = True
    watched.say("\r\nsudo: timed out\r\n")
    assert watched.spell("zzz") == b""
    assert "zzz" not in watched.banner() and "discarded" in watched.banner()
    watched.spell("\r")
    assert watched.press(TOGGLE) == b"note"
