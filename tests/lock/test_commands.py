"""Commands that are typed in the line, and the texts that /restore brings back."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig, configured
from harness.terminals import TOGGLE, pasted
from inputlock import Command, Feature, Rank, Refusal, TypedIn, View

STOP = b"\x03"


def moved(rig):
    """What the toggle gives the agent."""
    return rig.press(TOGGLE)


def restored(rig, operand=""):
    """What /restore inserts, during a new run."""
    rig.say(DONE + WORKING)
    rig.wait(2)
    return rig.press(f"/restore {operand}\r")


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


@pytest.mark.parametrize("mode", ["all", "interrupts"])
def test_stop_at_a_dialog_declines_it_and_its_enter_approves_nothing(tmp_path, mode):
    rig = configured(tmp_path, lockMode=mode)
    rig.say(WORKING + BLOCKED)
    rig.wait(3)
    assert rig.spell("/stop\r") == b"\x1b"
    rig.say(WORKING)
    rig.wait(2)
    assert rig.passed() == STOP


@pytest.mark.parametrize("answer", ["/tmp/stop", "/srv", "see /stop"])
def test_any_other_answer_with_a_slash_reaches_the_dialog_whole(rig, answer):
    rig.say(BLOCKED)
    rig.wait(3)
    assert rig.spell(f"{answer}\r") == f"{answer}\r".encode()


@pytest.mark.parametrize("keys", [[pasted("/lock")], ["/", pasted("lock")]])
def test_a_pasted_command_is_text(rig, keys):
    for key in [*keys, "\r"]:
        rig.press(key)
    assert rig.state == "WATCH"


@pytest.mark.parametrize("before", ["j", "/etc", "hello world", "do not ", "for later\r"])
def test_after_a_pause_a_slash_begins_a_command(rig, before):
    rig.spell(before)
    rig.wait(2)
    assert rig.spell("/stop\r") == STOP
    assert rig.state == "WATCH" and "›" not in rig.banner()


def test_with_no_pause_it_does_not(rig):
    rig.spell("j")
    rig.wait(1.5)
    assert rig.spell("/stop\r") + moved(rig) == pasted("j/stop")


@pytest.mark.parametrize("before", ["use tabs", "use tabs\r"])
def test_text_before_a_command_goes_to_restore_and_not_to_the_agent(rig, before):
    rig.spell(before)
    rig.wait(2)
    assert (rig.spell("/lock\r"), rig.state) == (b"", "OVERRIDE")
    assert restored(rig) == pasted("use tabs")


@pytest.mark.parametrize(
    ("command", "passed", "state"), [("/lock\r", b"", "OVERRIDE"), ("/stop\r", STOP, "WATCH")]
)
@pytest.mark.parametrize("mode", ["all", "interrupts"])
def test_it_works_whatever_the_agents_editor_holds(tmp_path, mode, command, passed, state):
    rig = configured(tmp_path, lockMode=mode)
    rig.say(DONE)
    rig.spell("half a sentence ")
    rig.say(WORKING)
    if mode == "interrupts":
        rig.press("\x1b")  # In GUARD, a command is ours after the row has offered it.
    assert (rig.spell(command), rig.state) == (passed, state)


def test_in_the_agents_own_editor_it_must_stand_alone(tmp_path):
    rig = configured(tmp_path, "claude", lockMode="interrupts")
    rig.spell("delete ")
    rig.wait(3)
    assert (rig.spell("/lock\r"), rig.state) == (b"/lock\r", "WATCH")


def test_its_enter_answers_no_dialog(rig):
    rig.spell("/lock sta")
    rig.say(BLOCKED)
    assert rig.spell("tus\r") + rig.spell("y") == b""


def test_a_command_stays_ours(rig):
    rig.spell("/lock sta")
    rig.say(DONE)
    assert rig.spell("tus\r") == b""
    assert rig.banner() == "Input lock is enabled: IDLE"


def test_a_refused_question_stays_in_the_row(rig):
    rig.spell("/btw why\r")
    assert "/btw why · not sent · For a side chat here" in rig.banner()
    assert moved(rig) == pasted("/btw why")


def test_disabling(rig):
    rig.spell("/lock disable\r")
    assert rig.state == "IDLE"


def test_at_rest_an_agent_keeps_its_own_stop(tmp_path):
    rig = Rig(tmp_path, "codex")
    assert rig.spell("/stop\r") == b"/stop\r"


def test_an_error_in_a_command_ends_its_feature_and_the_lock_stays(tmp_path):
    rig = Rig(tmp_path, watch=True)
    context = rig.wrapper.context
    feature = Feature("Noting", rig.loop, context.notices.say)
    context.commands.add(Command(feature, "note", "", "", lambda _: 1 / 0, TypedIn.LINE))
    rig.spell("/note\r")
    assert "Noting failed, and is off" in rig.banner()
    assert (rig.press("\x03"), rig.state) == (b"", "WATCH")


def test_a_view_that_refuses_a_key_says_why_and_the_lock_stays(rig):
    class Refusing(View):
        rank = Rank.LIST

        def handle_key(self, key):
            raise Refusal("not now")

    focus = rig.wrapper.context.focus
    focus.push(Refusing(focus, Feature("Refusing", rig.loop, pytest.fail)))
    assert (rig.press("\r"), rig.state) == (b"", "WATCH")
    assert "not now" in rig.banner()


def test_no_setting_opens_the_lock_of_a_watched_command(tmp_path):
    rig = Rig(tmp_path, watch=True)
    rig.settings.save({"enabled": False})
    assert (rig.press("\x03"), rig.state) == (b"", "WATCH")


# ---- Finding them


@pytest.mark.parametrize("columns", [80, 100])
def test_a_slash_alone_lists_the_commands_with_stop_first(tmp_path, columns):
    rig = Rig(tmp_path, watch=True, columns=columns)
    rig.spell("my words\x03/")
    names = rig.banner().partition(" · ")[2].split()
    assert names[0] == "/stop" and {"/lock", "/restore", "/help"} <= set(names)
    rig.spell("res")
    assert rig.banner().endswith(" · /restore")
    rig.spell("tore")
    assert rig.banner().endswith(" · Enter runs it")


def test_the_list_offers_restore_only_if_there_is_text_to_restore(rig):
    rig.type("/")
    assert "/lock" in rig.banner() and "/restore" not in rig.banner()


def test_help_names_the_keys(tmp_path):
    rig = Rig(tmp_path, watch=True, columns=80)
    assert rig.spell("/help\r") == b""
    keys = "/stop stops the run · Ctrl+] or Ctrl+Alt+I unlocks · Esc clears"
    assert rig.banner() == f"🔒 WATCH · {keys}"


def test_help_names_the_users_own_toggle(tmp_path):
    rig = configured(tmp_path, toggleKey="F9")
    rig.spell("/help\r")
    assert "F9 unlocks" in rig.banner() and "Ctrl+]" not in rig.banner()


# ---- /restore


@pytest.mark.parametrize(
    ("keys", "wait_s"),
    [("\x03", 0), ("\r\x03", 0), ("\rj", 0), ("\r", 0), ("\r", 3600), ("", 3600)],
    ids=["cleared", "ended and cleared", "replaced", "ended", "ended and gone", "gone"],
)
def test_restore_unlocks_and_inserts_the_text_that_went_last(rig, keys, wait_s):
    rig.spell(f"my words{keys}")
    rig.wait(wait_s)
    assert (restored(rig), rig.state) == (pasted("my words"), "OVERRIDE")


def test_a_number_goes_further_back_and_no_text_is_used_up(rig):
    rig.spell("one two\rthree four\x03")
    for operand, text in [("2", "one two"), ("", "three four"), ("1", "three four")]:
        assert restored(rig, operand) == pasted(text)
        rig.press("\r")


def test_the_last_20_are_kept_and_strays_push_out_none(rig):
    for number in range(25):
        rig.press(f"text {number}\x03")
        rig.press("jk")
        rig.wait(2)
        rig.press("x\x03")
    assert restored(rig, "20") == pasted("text 5")
    rig.press("\r")
    assert (restored(rig, "21"), rig.state) == (b"", "WATCH")
    assert "from 1 to 20" in rig.banner()


def test_a_refused_number_does_not_shift_the_texts(rig):
    rig.spell("one two\x03three four\x03")
    assert restored(rig, "5") == b""
    assert restored(rig, "1") == pasted("three four")


def test_a_stray_cannot_be_restored(rig):
    rig.spell("asdf")
    assert (restored(rig), rig.state) == (b"", "WATCH")
    assert "no text to restore" in rig.banner()


def test_restore_inserts_nothing_into_a_dialog(rig):
    rig.spell("my words\x03/rest")
    rig.say(BLOCKED)
    assert rig.spell("ore\r") + rig.press("") == b""
    assert "dialog first" in rig.banner()


def test_a_paste_comes_back_as_text(rig):
    rig.press(pasted("a\r\n\x1b[2J") + b"\x03")
    assert restored(rig) == pasted("a\n␛[2J")


def test_restore_typed_into_an_agent_that_lacks_it_is_taken_back(tmp_path):
    rig = configured(tmp_path, "claude")
    rig.spell("the next\x03")
    rig.say(DONE)
    rig.wait(1)
    assert rig.spell("/restore\r") == b"/restore" + b"\x7f" * 8 + pasted("the next")


def test_with_nothing_to_restore_the_agent_keeps_its_own_command(tmp_path):
    rig = Rig(tmp_path, "gemini")
    assert rig.spell("/restore\r") == b"/restore\r"
