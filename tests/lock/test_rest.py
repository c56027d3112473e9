"""The rest of a sentence that a dialog has cut in the agent's own editor."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig, configured
from harness.terminals import TOGGLE, pasted
from inputlock import INPUT_LIMIT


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
    assert "Enter switches to the dialog" in rig.banner()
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


def test_a_rest_on_which_the_lock_shuts_is_an_ordinary_line(rig):
    rig.press(TOGGLE)
    rig.spell("first ")
    rig.say(BLOCKED)
    rig.spell("second half")
    rig.ctl("lock")
    rig.say(WORKING)
    assert "› second half" in rig.banner()
    rig.ctl("unlock")
    rig.say(DONE)
    rig.wait(61)
    assert rig.passed() == b""
    assert rig.banner().endswith("earlier text not sent")


@pytest.mark.parametrize("read_size", [65_536, 4 * INPUT_LIMIT])
def test_of_a_paste_over_the_limit_its_beginning_is_kept(tmp_path, read_size):
    rig = configured(tmp_path, lockMode="interrupts")
    text = "".join(f"{number:07} " for number in range(INPUT_LIMIT // 6)) + "end"
    data = pasted(text)
    rig.spell("see ")
    rig.say(BLOCKED)
    for start in range(0, len(data), read_size):
        assert rig.type(data[start : start + read_size]) == b""
    assert "holds at most" in rig.banner()
    rig.say(WORKING)
    rig.wait(1)
    is_the_beginning = rig.passed() == pasted(text[:INPUT_LIMIT])
    assert is_the_beginning  # A difference between two megabytes would take minutes to print.
