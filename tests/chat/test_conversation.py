"""The side chat's questions, forks and merges, with no real agent."""

import os
import time

import pytest

from harness.chat import ChatRig
from harness.pi import ALT_W, TITLE
from harness.puppet import DONE, WORKING
from harness.world import write
from inputlock import QUEUE_LIMIT, Delivery, Refusal, Session, Turn

ESC = "\x1b[27u"
ALT_R = "\x1br"
CTRL_T = "\x14"


def finish_the_run(chat):
    chat.say(DONE)
    chat.wait(3)


def prompts(chat):
    return [merge.prompt for merge in chat.main.merges]


# ---- Questions


def test_questions_are_asked_one_at_a_time_and_in_order(chat):
    chat.enter("one")
    chat.enter("two")
    assert chat.backend.asked == ["one"]
    assert "1 queued" in chat.text()
    chat.answer("FIRST")
    chat.answer("SECOND")
    assert chat.backend.asked == ["one", "two"]
    assert chat.screen()[1:6] == [" › one", " FIRST", "", " › two", " SECOND"]


def test_a_question_past_the_queues_limit_is_refused_and_not_lost(chat):
    for number in range(QUEUE_LIMIT + 1):
        chat.enter(f"question {number}")
    assert f"{QUEUE_LIMIT} questions are waiting already" in chat.text()
    chat.press("\x1b[A")
    assert f"› question {QUEUE_LIMIT}" in chat.screen()


def test_esc_keeps_the_half_answer_and_hands_back_the_queue(chat):
    chat.enter("one")
    chat.enter("two")
    chat.stream("half")
    chat.press(ESC)
    assert chat.screen()[1:4] == [" › one", " half", " stopped"]
    assert "› two" in chat.screen()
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
    assert [line.split()[-1] for line in chat.screen() if "would allow" in line] == ["extra"]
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
    assert "btw · edit" in chat.text()
    chat.press(keys)
    assert "btw · read-only" in chat.text()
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


# ---- Merges


def test_merges_wait_for_the_run_keep_their_order_and_repeat_nothing(chat):
    for name in ("one", "two"):
        chat.exchange(name, name.upper())
        chat.enter(f"/merge do {name}")
    assert prompts(chat) == []
    assert "Merged" not in chat.text()
    finish_the_run(chat)
    assert prompts(chat) == ["do one", "do two"]
    assert chat.main.merges[1].text.endswith(":\n\nUser: two\n\nAssistant: TWO")
    assert "Merged into the main conversation." in chat.text()


def test_a_steer_passes_a_merge_that_waits(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge later")
    chat.exchange("two", "TWO")
    chat.enter("/steer now")
    assert prompts(chat) == ["now"]


def test_unmerge_withdraws_a_merge_and_it_can_be_made_again(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge wrong")
    chat.enter("/unmerge")
    assert "The merge is withdrawn." in chat.text()
    chat.enter("/unmerge")
    assert "no merge is waiting" in chat.text()
    finish_the_run(chat)
    chat.enter("/merge right")
    chat.wait(3)
    assert prompts(chat) == ["right"]
    assert "ONE" in chat.main.merges[0].text


def test_unmerge_withdraws_a_merge_that_waits_for_its_answer(chat):
    chat.enter("one")
    chat.enter("/steer wrong")
    chat.open()
    chat.enter("/unmerge")
    chat.answer("ONE")
    finish_the_run(chat)
    assert prompts(chat) == []


@pytest.mark.parametrize(
    "outcome", [Delivery.KEPT, Refusal("Pi has gone")], ids=["kept", "refused"]
)
def test_a_merge_that_did_not_arrive_says_so_and_is_kept(chat, outcome):
    chat.main.delivery = outcome
    chat.exchange("one", "ONE")
    chat.enter("/steer act")
    assert "The merge is kept" in chat.text()
    assert "Steered" not in chat.text()
    chat.main.delivery = Delivery.MERGED
    chat.open()
    chat.enter("/steer")
    assert prompts(chat) == ["act"]


def test_a_merge_never_goes_to_another_conversation(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge act")
    chat.main.session = Session("second")
    finish_the_run(chat)
    assert prompts(chat) == []
    assert "The merge is kept" in chat.text()


def test_a_run_stopped_while_the_merge_waits_for_its_answer_is_not_started_again(chat):
    chat.enter("one")
    chat.enter("/merge act")
    chat.say("\x1b]7501;state=idle\x07")
    chat.answer("ONE")
    chat.wait(3)
    assert prompts(chat) == []
    assert "The merge is kept" in chat.text()


@pytest.mark.parametrize("has_an_answer", [False, True])
def test_a_steer_closes_the_chat_and_goes_with_or_without_an_answer(chat, has_an_answer):
    if has_an_answer:
        chat.exchange("one", "ONE")
    chat.enter("/steer use tabs")
    assert TITLE not in chat.text() and "Steered" in chat.banner()
    (merge,) = chat.main.merges
    assert (merge.as_one_prompt == "use tabs") != has_an_answer


def test_a_merge_with_no_answer_gives_its_words_back(chat):
    chat.enter("/merge use tabs")
    assert "no new answer" in chat.text() and "› /merge use tabs" in chat.screen()


def test_a_merge_names_the_files_that_the_chat_changed(chat):
    chat.enter("fix it")
    chat.log.add(Turn("changed", "src/a.py"))
    chat.answer("FIXED")
    chat.enter("/steer go on")
    assert chat.main.merges[0].text.endswith("has changed these files: src/a.py")


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_merge_that_waits_for_its_answer_survives_a_hang_up(chat, tmp_path, is_killed):
    chat.enter("why")
    chat.stream("because ")
    chat.enter("/merge act on it")
    chat.stream("of this")
    if not is_killed:
        chat.loop.jobs.start(chat.wrapper.finish())
        chat.wait(1)
    again = ChatRig(tmp_path)
    again.wait(0.1)
    again.main.session = Session("second")
    again.wait(0.1)
    again.main.session = Session("first")
    assert "A side chat was kept" in again.banner()
    again.open()
    again.enter("/merge")
    again.wait(3)
    (merge,) = again.main.merges
    assert merge.prompt == "act on it"
    assert merge.text.endswith("User: why\n\nAssistant: because " + "of this" * (not is_killed))


# ---- Tomorrow


def reopened(folder):
    chat = ChatRig(folder)
    chat.open()
    return chat


def test_the_last_chat_comes_back_read_only_and_the_model_is_told(chat, tmp_path):
    chat.exchange("one", "**FIRST**")
    chat.enter("/steer go")
    chat.open()
    chat.press(CTRL_T)
    chat.exchange("two", "SECOND")
    (path,) = tmp_path.glob("inputlock/chats/*")
    assert path.stat().st_mode & 0o777 == 0o600
    again = reopened(tmp_path)
    assert again.screen()[1:6] == [" › one", " FIRST", "", " › two", " SECOND"]
    assert "read-only" in again.screen()[0]
    again.exchange("three", "THIRD")
    assert [turn.text for turn in again.backend.earlier] == ["one", "**FIRST**", "two", "SECOND"]
    again.enter("/steer go on")
    assert "FIRST" not in again.main.merges[0].text and "SECOND" in again.main.merges[0].text


@pytest.mark.parametrize("cause", ["not saved", "/new", "31 days", "damaged"])
def test_when_it_does_not(chat, tmp_path, cause):
    chat.main.saves_conversations = cause != "not saved"
    chat.exchange("one", "FIRST")
    if cause == "/new":
        chat.enter("/new")
    for path in tmp_path.glob("inputlock/chats/*"):
        if cause == "damaged":
            path.write_text(path.read_text()[:-9])
        else:
            os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    assert "FIRST" not in reopened(tmp_path).text()
    assert bool(list(tmp_path.glob("inputlock/chats/*"))) == (cause == "damaged")


# ---- Commands


def test_a_slash_lists_the_commands_and_tab_completes_one(chat):
    chat.press("/")
    assert all(name in chat.text() for name in ("/steer", "/diff", "/export", "Tab completes"))
    chat.press("ste")
    assert "send it into the run under way" in chat.text() and "/diff" not in chat.text()
    chat.press("\tnow")
    assert "› /steer now" in chat.screen()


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
    assert (f"› {text}" in chat.screen()) != is_asked


def test_sending_a_question_clears_the_selection(chat):
    chat.exchange("one", "FIRST")
    chat.press("\x1b[<0;2;3M\x1b[<32;5;3M\x1b[<0;5;3m")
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
