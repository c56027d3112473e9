"""The line in the bottom row: what it holds, when it goes, and what never reaches the agent."""

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.terminals import TOGGLE, pasted
from inputlock import INPUT_LIMIT

PUT_AWAY = "earlier text not sent"
TOKEN = pasted("ghp_16C7e42F292c6912E7710c838347Ae178B4a")


def moved(rig):
    """What the toggle gives the agent."""
    return rig.press(TOGGLE)


def shown(rig):
    """The user's text in the row."""
    return rig.banner().partition("› ")[2].partition(" · ")[0].rstrip()


def has_draft(rig):
    return rig.ctl("status")["value"]["status"]["draft"]


def enter(rig, keys):
    """Types text, and sends bytes in one read."""
    return rig.spell(keys) if isinstance(keys, str) else rig.type(keys)


# ---- The next prompt is clean


@pytest.mark.parametrize(
    "prompt",
    ["say hello", pasted("say hello"), b"say hello"],
    ids=["typed", "pasted", "send-keys"],
)
@pytest.mark.parametrize(
    "accident",
    ["asdf", "!", " ", "hello world", "/etc", TOKEN, pasted("ghp_token\n")],
)
@pytest.mark.parametrize("pause_s", [2, 30])
def test_a_prompt_after_an_accident_and_a_pause_arrives_alone(rig, accident, pause_s, prompt):
    assert enter(rig, accident) == b""
    rig.say(DONE)
    rig.wait(pause_s)
    expected = prompt.encode() if isinstance(prompt, str) else prompt
    assert enter(rig, prompt) + rig.type("\r") == expected + b"\r"


def test_accidents_of_several_runs_do_not_add_up(rig):
    assert rig.spell("git reset --hard\r") == b""
    rig.say(DONE)
    rig.say(WORKING)
    assert rig.spell("j") == b""
    rig.say(DONE)
    rig.wait(2)
    assert rig.spell("say hello\r") == b"say hello\r"


def test_a_prompt_goes_past_an_ended_line_with_no_pause(rig):
    rig.spell("for later\r")
    rig.say(DONE)
    assert rig.spell("now this\r") == b"now this\r"
    assert shown(rig) == "for later"


@pytest.mark.parametrize("run_ends", [False, True])
@pytest.mark.parametrize("key", ["\r", "\x1b\r"])
def test_enter_never_sends_the_line(rig, key, run_ends):
    rig.spell("use tabs")
    rig.say(DONE * run_ends)
    assert rig.press(key) == b""
    assert shown(rig) == "use tabs" and "not sent" in rig.banner()
    rig.wait(600)
    assert rig.passed() == b""


@pytest.mark.parametrize("action", ["unlock", "toggle", "lock", "send"])
def test_no_action_of_ctl_takes_it_or_sends_it(rig, action):
    rig.spell("my secret words")
    rig.wait(3)
    rig.ctl(action, "a prompt" if action == "send" else "")
    assert rig.press("") + rig.press("") == (pasted("a prompt") + b"\r") * (action == "send")
    assert has_draft(rig) and "secret" not in str(rig.ctl("status"))
    assert moved(rig) == pasted("my secret words")
    assert not has_draft(rig)


def test_a_prompts_own_run_is_locked(idle):
    idle.spell("go\r")
    idle.say(WORKING)
    assert idle.spell("stray\r") == b""


def test_a_toggle_that_locks_always_locks(rig):
    assert rig.press(TOGGLE) + rig.spell("half ") + rig.press(TOGGLE) == b"half "
    assert rig.spell("more\r") == b""


# ---- Keys


def test_typing_shows_in_the_row_and_can_be_edited(rig):
    assert rig.spell("fix teh\x17the tests") + rig.type("\x1b[H>") == b""
    assert shown(rig) == ">fix the tests"


@pytest.mark.parametrize("new_line", ["\\\r", "\n", "\x1b[13;2u"])
def test_it_can_hold_a_line_break(rig, new_line):
    rig.type(f"first{new_line}second")
    assert moved(rig) == pasted("first\nsecond")


def test_after_an_ended_line_text_begins_a_new_one(rig):
    rig.spell("one two\rthree four")
    assert moved(rig) == pasted("three four")


@pytest.mark.parametrize("keys", ["\x1b", "\x03", "\r\x1b", "\r\x03"])
def test_esc_and_ctrl_c_clear_it(rig, keys):
    rig.spell("my words")
    assert rig.press(keys) == b""
    assert "words" not in rig.banner()
    assert moved(rig) == b""


@pytest.mark.parametrize("key", ["\x1b", "\x03", "\x7f", "\r", "1"])
@pytest.mark.parametrize("then", [DONE, BLOCKED])
def test_an_ended_line_takes_no_keys_at_a_dialog_or_between_runs(rig, then, key):
    rig.spell("my words\r")
    rig.say(then)
    rig.wait(1)
    assert rig.press(key) == key.encode()
    assert shown(rig) == "my words"


def test_keys_that_scroll_pass_while_it_is_open(rig):
    rig.spell("ab")
    scrolling = "\x1b[5~\x1b[<64;3;4M\x1b[?1;2c"
    assert rig.type(scrolling + "\x1b[D") == scrolling.encode()
    assert "ab" in rig.banner()


# ---- The toggle


def test_the_toggle_unlocks_and_inserts_an_ended_line_unsent(rig):
    rig.spell("use tabs\r")
    assert (moved(rig), rig.state, shown(rig)) == (pasted("use tabs"), "OVERRIDE", "")
    rig.wait(600)
    assert rig.passed() == b""


@pytest.mark.parametrize(("text", "wait_s"), [("asdf", 2), ("use tabs\r", 10), ("use tabs", 60)])
def test_it_inserts_only_what_the_row_shows(rig, text, wait_s):
    rig.spell(text)
    rig.wait(wait_s)
    assert (moved(rig), rig.state) == (b"", "OVERRIDE")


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


def test_no_key_overtakes_the_line(rig):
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


# ---- It goes away by itself


@pytest.mark.parametrize(
    ("text", "life_s"),
    [
        *[(sentence, 60) for sentence in ["do not", "do ", " a", "删除", "wait,", "note:"]],
        *[(ended, 10) for ended in ["do not\r", "continue\r", "j\r"]],
        ("/sto", 10),
        *[(stray, 2) for stray in ["j", "asdf", "!", " ", ",", "表", "don't", "a.b", "café"]],
    ],
)
def test_how_long_it_stays(rig, text, life_s):
    rig.type(text)
    rig.wait(life_s - 0.2)
    assert "›" in rig.banner()
    rig.wait(0.2)
    assert "›" not in rig.banner()
    assert (PUT_AWAY in rig.banner()) == (life_s != 2)
    assert rig.passed() == b""


def test_each_key_gives_a_sentence_another_minute(rig):
    for word in ["do ", "not ", "drop ", "it"]:
        rig.spell(word)
        rig.wait(55)
    assert moved(rig) == pasted("do not drop it")


def test_a_sentence_stays_while_a_dialog_waits(rig):
    rig.spell("do not")
    rig.say(BLOCKED)
    rig.wait(3600)
    assert shown(rig) == "do not"


@pytest.mark.parametrize("scroll", ["\x1b[5~", "\x1b[<64;3;4M"])
def test_keys_that_only_scroll_count_for_nothing(rig, scroll):
    rig.type("don't")
    for _ in range(3):
        rig.wait(1.2)
        assert rig.type(scroll) == scroll.encode()
    assert shown(rig) == ""
    rig.spell(" push")
    assert shown(rig) == "don't push"


@pytest.mark.parametrize("run_ends", [False, True])
@pytest.mark.parametrize(
    ("key", "text"), [(" ", "wait "), (",", "wait,"), ("\x7f", "wai"), ("\r", "wait")]
)
def test_a_stray_was_a_first_word_if_the_very_next_key_says_so(rig, key, text, run_ends):
    rig.spell("wait")
    rig.say(DONE * run_ends)
    rig.wait(59)
    assert rig.type(key) + moved(rig) == pasted(text)


@pytest.mark.parametrize(("wait_s", "between"), [(60, ""), (3, "\x14"), (3, "\x03")])
def test_not_after_a_minute_or_another_key(rig, wait_s, between):
    rig.spell("wait")
    rig.wait(wait_s)
    rig.type(between)
    rig.spell(" for it")
    assert moved(rig) == pasted(" for it")


def test_a_new_word_does_not_join_a_stray(rig):
    rig.spell("j")
    rig.wait(2)
    rig.spell("use tabs")
    assert moved(rig) == pasted("use tabs")


def test_a_stall_of_the_wrapper_is_no_pause(rig):
    rig.spell("dele")
    rig.say(DONE)
    rig.loop.now += 5
    assert rig.type("te it\r") + moved(rig) == pasted("delete it")


# ---- When the lock opens under it


@pytest.mark.parametrize("pause_s", [0, 3, 55])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("do not ", "drop it"),
        ("don't", " push"),
        ("do not", ", I said"),
        ("不要删除", "用户表"),
        *[(f"say this{mark}", "no") for mark in ",.:;?!，。：；？！\u3000"],
    ],
)
def test_a_sentence_goes_on_at_a_seam_and_waits_for_the_toggle(rig, first, second, pause_s):
    rig.spell(first)
    rig.say(DONE)
    rig.wait(pause_s)
    assert rig.spell(f"{second}\r") == b""
    assert shown(rig) == first + second and "not sent" in rig.banner()
    assert moved(rig) == pasted(first + second)


def test_with_no_pause_it_goes_on_in_the_middle_of_a_word(rig):
    rig.spell("dele")
    rig.say(DONE)
    rig.wait(1.8)
    assert rig.spell("te it\r") + moved(rig) == pasted("delete it")


@pytest.mark.parametrize(
    ("key", "text"), [("\r", "a b"), ("\x7f", "a"), ("\x1b[D", "a b"), ("\x1b", ""), ("\x03", "")]
)
def test_enter_esc_and_editing_keys_are_the_lines_after_a_pause_too(rig, key, text):
    rig.spell("a b")
    rig.say(DONE)
    rig.wait(5)
    assert (rig.press(key), shown(rig)) == (b"", text)


def test_the_first_key_decides_once(rig):
    rig.spell("use ")
    rig.say(DONE)
    for piece in ["port 80", "80"]:
        rig.wait(5)
        assert rig.spell(piece) == b""
    assert moved(rig) == pasted("use port 8080")


@pytest.mark.parametrize("key", ["s", "/", "@", "!", "表", "\x07", "\t"])
def test_after_a_pause_with_no_seam_the_line_goes_and_the_key_passes(rig, key):
    rig.spell("hello world")
    rig.say(DONE)
    rig.wait(2)
    assert rig.type(key) == key.encode()
    assert rig.banner() == PUT_AWAY


def test_while_the_lock_is_shut_a_sentence_needs_no_seam(rig):
    rig.spell("port 80")
    rig.wait(30)
    rig.spell("80")
    assert moved(rig) == pasted("port 8080")


def test_a_paste_at_a_seam_stays_a_paste(rig):
    rig.spell("do NOT ")
    rig.say(DONE)
    assert rig.press(pasted("drop ")) + rig.spell("it\r") == b""
    assert moved(rig) == pasted("do NOT ") + pasted("drop ") + b"it"


# ---- What the lock cuts off


def test_it_is_an_ordinary_line_and_the_toggle_joins_the_halves(idle):
    assert idle.spell("keep ") == b"keep "
    idle.say(WORKING)
    assert idle.spell("the logs\r") == b""
    assert shown(idle) == "the logs"
    assert moved(idle) == b"the logs"


def test_so_it_never_joins_them_by_itself(idle):
    idle.spell("keep ")
    idle.say(WORKING)
    idle.spell("the logs")
    idle.say(BLOCKED)
    idle.say(DONE)
    idle.wait(61)
    assert idle.passed() == b""
    assert idle.banner().endswith(PUT_AWAY)


@pytest.fixture
def cut(idle):
    """The first half is in the agent's editor, the second is an ended line, and the run is over."""
    idle.spell("drop the table ")
    idle.say(WORKING)
    idle.spell("only if it is empty\r")
    idle.say(DONE)
    return idle


@pytest.mark.parametrize("key", ["\r", "\x1b\r"])
def test_a_second_enter_does_not_send_the_first_half_alone(cut, key):
    assert cut.press(key) + cut.press(key) == b""
    assert "only if it is empty" in cut.banner()
    assert cut.banner().endswith("Enter ignored · Ctrl+] puts it in the prompt")
    assert moved(cut) + cut.press("\r") == b"only if it is empty\r"


def test_it_does_once_the_user_has_edited_that_half(cut):
    assert cut.press("\x7f") + cut.press("\r") == b"\x7f\r"


def test_or_once_the_line_has_gone(cut):
    cut.wait(10)
    assert cut.press("\r") == b"\r"


# ---- The limit


@pytest.mark.parametrize("read_size", [65_536, 4 * INPUT_LIMIT])
def test_of_a_paste_over_the_limit_its_beginning_is_kept(rig, read_size):
    text = "".join(f"{number:07} " for number in range(INPUT_LIMIT // 6)) + "end"
    data = pasted(text)
    rig.spell("see ")
    for start in range(0, len(data), read_size):
        assert rig.type(data[start : start + read_size]) == b""
    assert "holds at most" in rig.banner()
    is_the_beginning = moved(rig) == pasted("see ") + pasted(text[: INPUT_LIMIT - 4])
    assert is_the_beginning  # A difference between two megabytes would take minutes to print.
