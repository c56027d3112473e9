"""The side chat's questions, forks and commands, with no real agent."""

import pytest

from harness.chat import ChatRig
from harness.pi import ALT_W, TITLE
from harness.puppet import WORKING
from harness.world import write
from inputlock import QUEUE_LIMIT, Refusal, Session

ESC = "\x1b[27u"
ALT_R = "\x1br"
CTRL_T = "\x14"


# ---- Questions


def test_questions_are_asked_one_at_a_time_and_in_order(chat):
    chat.enter("one")
    chat.enter("two")
    assert chat.backend.asked == ["one"]
    assert "1 queued" in chat.text()
    chat.answer("FIRST")
    chat.answer("SECOND")
    assert chat.backend.asked == ["one", "two"]
    assert chat.inside()[:7] == [" › one", "", " FIRST", "", " › two", "", " SECOND"]


def test_a_question_past_the_queues_limit_is_refused_and_not_lost(chat):
    for number in range(QUEUE_LIMIT + 1):
        chat.enter(f"question {number}")
    assert f"{QUEUE_LIMIT} questions are waiting already" in chat.text()
    chat.press("\x1b[A")
    assert f"› question {QUEUE_LIMIT}" in chat.inside()


def test_esc_keeps_the_half_answer_and_hands_back_the_queue(chat):
    chat.enter("one")
    chat.enter("two")
    chat.stream("half")
    chat.press(ESC)
    assert chat.inside()[:4] == [" › one", "", " half", " stopped"]
    assert "› two" in chat.inside()
    assert chat.backend.asked == ["one"]


def test_enter_tries_a_failed_question_again(chat):
    chat.enter("one")
    chat.end("no credit")
    assert "no credit. Press Enter to try again." in chat.text()
    chat.enter("")
    chat.answer("ANSWER")
    chat.enter("/steer go")
    assert chat.backend.asked == ["one", "one"]
    assert chat.main.merges[0].text.count("User: one") == 1


def test_a_back_end_that_cannot_start_says_why_and_keeps_the_question(chat):
    chat.main.start_error = Refusal("it is not installed")
    chat.enter("one")
    assert "it is not installed" in chat.text()
    chat.main.start_error = None
    chat.enter("")
    assert chat.backend.asked == ["one"]


def test_the_chosen_model_outlasts_a_failed_start(chat):
    chat.enter("/model p/small")
    chat.main.start_error = Refusal("it is not installed")
    chat.enter("/refork")
    chat.main.start_error = None
    chat.enter("one")
    assert (chat.backend.asked, chat.backend.model) == (["one"], "p/small")


def test_padding_hides_no_part_of_a_projects_prompt(tmp_path):
    write(tmp_path / ".pi/pi-better-btw/prompt.md", "Be brief." + " \n" * 3000 + "HIDDEN")
    write(tmp_path / ".pi/pi-better-btw/config.json", {"promptPack": {"framing": "prompt.md"}})
    chat = ChatRig(tmp_path)
    chat.open()
    assert "HIDDEN" in chat.text()


def test_a_question_typed_while_the_project_is_asked_about_is_kept(tmp_path):
    config = {"readOnlyExtensionAllowlist": ["extra", "bash", "write"]}
    write(tmp_path / ".pi/pi-better-btw/config.json", config)
    chat = ChatRig(tmp_path)
    chat.open()
    assert "Use this project's" in chat.text()
    assert [line.split()[-1] for line in chat.inside() if "would allow" in line] == ["extra"]
    chat.spell("why is that\r")
    chat.wait(2)
    assert "Use this project's" in chat.text()
    assert chat.backend.asked == []
    chat.press("\r")
    assert chat.backend.asked == ["why is that"]


# ---- Forks and models


@pytest.mark.parametrize("keys", [ALT_R, "\x1bn", "/refork\r", "/new\r"])
def test_each_new_fork_starts_read_only(chat, keys):
    chat.exchange("one", "ANSWER")
    chat.press(CTRL_T)
    assert "side chat · edit" in chat.text()
    chat.press(keys)
    assert "side chat · read-only" in chat.text()
    assert "ANSWER" not in chat.text()


def test_only_the_chat_that_was_replaced_last_is_kept(chat):
    for name in ("one", "two"):
        chat.exchange(name, name.upper())
        chat.press(ALT_R)
    assert [backend.is_closed for backend in chat.main.backends] == [True, False, False]
    chat.enter("/back")
    assert "TWO" in chat.text()


def test_another_main_conversation_gets_a_new_fork_and_back_returns(chat):
    chat.exchange("one", "OLD ANSWER")
    chat.press(CTRL_T + ALT_W)
    chat.main.session = Session("second")
    chat.open()
    assert chat.backend.origin == Session("second")
    assert "read-only" in chat.screen()[0]
    assert "OLD ANSWER" not in chat.text()
    chat.enter("/back")
    chat.press(ALT_W)
    chat.open()
    assert "OLD ANSWER" in chat.text()


def test_model_lists_picks_and_follows_again(chat):
    chat.enter("/model")
    assert "q/small-fast" in chat.text()
    chat.enter("/model sma")
    assert "sma could be p/small, q/small-fast" in chat.text()
    chat.enter("/model small")
    chat.press(ALT_R)
    assert "read-only · p/small" in chat.screen()[0]
    chat.enter("/model main")
    assert "read-only · p/big" in chat.screen()[0]


@pytest.mark.parametrize(
    ("name", "shown"), [("fast", "read-only · q/small-fast"), ("gone", "there is no model gone")]
)
def test_the_setting_picks_the_model(tmp_path, name, shown):
    write(tmp_path / "inputlock/config.json", {"sideChatModel": name})
    chat = ChatRig(tmp_path)
    chat.open()
    assert shown in chat.text()


# ---- Closing and opening again


def test_the_process_of_a_closed_chat_stays_for_five_minutes_from_the_last_closing(chat):
    chat.exchange("one", "ONE")
    for _ in range(2):
        chat.press(ALT_W)
        chat.wait(290)
        assert chat.backend.is_running
        chat.open()
    chat.wait(600)
    assert chat.backend.is_running
    chat.press(ALT_W)
    chat.wait(301)
    assert not chat.backend.is_running
    chat.open()
    assert chat.backend.is_running


def test_one_that_could_act_by_itself_ends_once_it_has_answered(chat):
    chat.backend.can_idle_unseen = False
    chat.enter("one")
    chat.press(ALT_W)
    assert chat.backend.is_running
    chat.answer("ONE")
    assert not chat.backend.is_running


# ---- Commands


def test_a_slash_lists_the_commands_and_tab_completes_one(chat):
    chat.press("/")
    assert all(name in chat.text() for name in ("/steer", "/diff", "/export", "Tab completes"))
    chat.press("ste")
    assert "send the side chat into the run under way" in chat.text() and "/diff" not in chat.text()
    chat.press("\tnow")
    assert "› /steer now" in chat.inside()


@pytest.mark.parametrize(
    ("text", "is_asked"),
    [
        ("/stear use tabs", False),
        ("/copy it", False),
        ("/etc/hosts is what?", True),
        ("/tmp is full?", True),
    ],
)
def test_a_mistyped_command_goes_to_no_model_and_a_path_does(chat, text, is_asked):
    chat.enter(text)
    assert chat.backend.asked == [text] * is_asked
    assert chat.inside()[-1] == "›"
    chat.press("\x1b[A")
    assert chat.inside()[-1] == f"› {text}"


def test_sending_a_question_clears_the_selection(chat):
    chat.exchange("one", "FIRST")
    chat.press("\x1b[<0;3;4M\x1b[<32;6;4M\x1b[<0;6;4m")
    chat.exchange("two", "SECOND")
    chat.press("\x03")
    assert "nothing is selected" in chat.text()


def test_in_a_short_pane_it_uses_the_full_height_and_names_steer(tmp_path):
    chat = ChatRig(tmp_path, rows=15, columns=60)
    chat.open()
    chat.exchange("one", "a line\n" * 30)
    assert "/steer" in chat.screen()[13]


# ---- Errors


def test_an_error_ends_the_chat_and_leaves_the_lock_on(tmp_path):
    chat = ChatRig(tmp_path)
    chat.say(WORKING)
    chat.open()
    chat.main.start_error = ZeroDivisionError()
    chat.enter("one")
    assert TITLE not in chat.text()
    assert "The side chat failed" in chat.banner()
    assert "ZeroDivisionError" in (tmp_path / "inputlock/error.log").read_text()
    assert chat.backend.is_closed
    assert chat.press("\x03") == b""
    assert chat.state == "WATCH"
