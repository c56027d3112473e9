"""Merges: when they go, what they hold, and what becomes of one that cannot go. No real agent."""

import os
import time

import pytest

from harness.chat import ChatRig, reopened
from harness.pi import ALT_W, TITLE
from harness.puppet import WORKING
from harness.world import write
from inputlock import Delivery, Refusal, Session, Turn

STOPPED = "\x1b]7501;state=idle\x07"
DAY_S = 24 * 3600


def keep_a_merge(chat, answer="ONE", prompt="DROP THE TABLE"):
    """The agent cannot take the merge, so it is kept. The chat is open afterwards."""
    chat.main.delivery = Delivery.KEPT
    chat.exchange("a question", answer)
    chat.enter(f"/steer {prompt}")
    chat.main.delivery = Delivery.MERGED
    chat.open()


def merge_files(folder):
    return sorted(folder.glob("inputlock/merges/*/*"))


def merge_anew(chat):
    """Merges with a new prompt, and returns the text that went with it."""
    chat.enter("/steer go on")
    assert chat.prompts == ["go on"]
    return chat.main.merges[0].text


# ---- Waiting and arriving


def test_merges_wait_for_the_run_keep_their_order_and_repeat_nothing(chat):
    for name in ("one", "two"):
        chat.exchange(name, name.upper())
        chat.enter(f"/merge do {name}")
    assert chat.prompts == []
    assert "Merged" not in chat.text()
    chat.finish_the_run()
    assert chat.prompts == ["do one", "do two"]
    assert chat.main.merges[1].text.endswith(":\n\nUser: two\n\nAssistant: TWO")
    assert "Merged into the main conversation." in chat.text()


def test_a_steer_passes_a_merge_that_waits(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge later")
    chat.exchange("two", "TWO")
    chat.enter("/steer now")
    assert chat.prompts == ["now"]


def test_unmerge_withdraws_a_merge_and_it_can_be_made_again(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge wrong")
    chat.enter("/unmerge")
    assert "The merge is withdrawn." in chat.text()
    chat.enter("/unmerge")
    assert "no merge is waiting" in chat.text()
    chat.finish_the_run()
    chat.enter("/merge right")
    chat.wait(3)
    assert chat.prompts == ["right"]
    assert "ONE" in chat.main.merges[0].text


def test_unmerge_withdraws_a_merge_that_waits_for_its_answer(chat):
    chat.enter("one")
    chat.enter("/steer wrong")
    chat.open()
    chat.enter("/unmerge")
    chat.answer("ONE")
    chat.finish_the_run()
    assert chat.prompts == []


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
    assert chat.prompts == ["act"]


def test_a_merge_never_goes_to_another_conversation(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge act")
    chat.main.session = Session("second")
    chat.finish_the_run()
    assert chat.prompts == []
    assert "The merge is kept" in chat.text()


def test_a_run_stopped_while_the_merge_waits_for_its_answer_is_not_started_again(chat):
    chat.enter("one")
    chat.enter("/merge act")
    chat.say(STOPPED)
    chat.answer("ONE")
    chat.wait(3)
    assert chat.prompts == []
    assert "the merge is withdrawn" in chat.text()


@pytest.mark.parametrize("has_an_answer", [False, True])
def test_a_steer_closes_the_chat_and_goes_with_or_without_an_answer(chat, has_an_answer):
    if has_an_answer:
        chat.exchange("one", "ONE")
    chat.enter("/steer use tabs")
    assert TITLE not in chat.text() and "Steered" in chat.banner()
    (merge,) = chat.main.merges
    assert (merge.as_one_prompt == "use tabs") != has_an_answer


def test_a_refused_merge_leaves_the_input_and_up_brings_it_back(chat):
    chat.enter("/merge use tabs")
    assert "no new answer" in chat.text()
    assert chat.inside()[-1] == "›"
    chat.press("\x1b[A")
    assert chat.inside()[-1] == "› /merge use tabs"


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


# ---- A stop


def test_a_stop_withdraws_the_prompt_and_a_later_merge_sends_the_chat_as_it_is(chat, tmp_path):
    chat.exchange("one", "ONE")
    chat.enter("/merge DROP THE TABLE")
    chat.say(STOPPED)
    chat.wait(3)
    assert "the merge is withdrawn" in chat.text()
    assert merge_files(tmp_path) == []
    chat.exchange("two", "TWO")
    chat.press(ALT_W)
    chat.say(WORKING)
    chat.spell("/side merge\r")
    assert "What should the main agent do" in chat.text()
    chat.enter("keep the table")
    chat.finish_the_run()
    assert chat.prompts == ["keep the table"]
    assert chat.main.merges[0].text.endswith("Assistant: ONE\n\nUser: two\n\nAssistant: TWO")


def test_what_was_said_while_the_chat_was_closed_is_not_said_again(chat):
    chat.exchange("one", "ONE")
    chat.enter("/merge act")
    chat.press(ALT_W)
    chat.say(STOPPED)
    chat.wait(1)
    assert "withdrawn" in chat.banner()
    chat.wait(60)
    chat.open()
    assert "withdrawn" not in chat.text()


def test_a_stop_withdraws_every_merge_that_waits(chat):
    for name in ("one", "two"):
        chat.exchange(name, name.upper())
        chat.enter(f"/merge do {name}")
    chat.say(STOPPED)
    chat.wait(3)
    text = merge_anew(chat)
    assert (text.count("ONE"), text.count("TWO")) == (1, 1)


def test_a_stop_withdraws_at_once_a_merge_that_waits_for_its_answer(chat, tmp_path):
    chat.enter("one")
    chat.enter("/merge DROP THE TABLE")
    chat.say(STOPPED)
    chat.wait(3)
    assert "merge waits" not in chat.text()
    assert merge_files(tmp_path) == []  # So no hang-up can keep that order.


def test_the_answers_of_a_stopped_merge_are_still_news_after_a_restart(chat, tmp_path):
    chat.exchange("one", "ONE")
    chat.enter("/merge DROP THE TABLE")
    chat.say(STOPPED)
    chat.wait(3)
    assert "ONE" in merge_anew(reopened(tmp_path))


@pytest.mark.parametrize("has_lost_its_chat", [False, True])
def test_a_stop_also_withdraws_the_prompt_of_a_kept_merge(chat, tmp_path, has_lost_its_chat):
    keep_a_merge(chat)
    if has_lost_its_chat:
        chat.enter("/refork")
        chat.exchange("two", "TWO")
    chat.enter("/merge")
    chat.say(STOPPED)
    chat.wait(3)
    assert chat.prompts == []
    assert not [path for path in merge_files(tmp_path) if "DROP" in path.read_text()]
    assert "What should the main agent do" not in chat.text()


# ---- Kept merges


def test_a_kept_merge_is_named_with_its_prompt_when_its_conversation_opens(chat, tmp_path):
    keep_a_merge(chat)
    again = ChatRig(tmp_path, columns=140)
    again.main.session = Session("second")
    again.wait(20)
    assert "kept" not in again.text()
    again.main.session = Session("first")
    assert 'A side chat was kept, with "DROP THE TABLE"' in again.banner()
    again.wait(20)
    again.open()
    assert "DROP THE TABLE" in "".join(again.inside())


@pytest.mark.parametrize("after_a_restart", [False, True])
def test_unmerge_drops_a_kept_merge_and_its_answers_go_with_the_next(
    chat, tmp_path, after_a_restart
):
    keep_a_merge(chat)
    if after_a_restart:
        chat = ChatRig(tmp_path)
        chat.say(WORKING)
        chat.spell("/unmerge\r")
        assert "The merge is withdrawn" in chat.banner()
        chat.open()
    else:
        chat.enter("/unmerge")
    assert merge_files(tmp_path) == []
    assert "ONE" in merge_anew(chat)


def test_unmerge_drops_the_latest_kept_merge_alone(chat):
    keep_a_merge(chat, "ONE", "first")
    keep_a_merge(chat, "TWO", "second")
    chat.enter("/unmerge")
    chat.enter("/steer")
    assert chat.prompts == ["first"]


def test_new_drops_the_kept_merge_and_back_can_merge_its_answers_again(chat, tmp_path):
    keep_a_merge(chat)
    chat.enter("/new")
    assert [path for path in tmp_path.glob("inputlock/**/*") if path.is_file()] == []
    chat.enter("/back")
    assert "ONE" in merge_anew(chat)


@pytest.mark.parametrize(("days", "is_there"), [(29, True), (31, False)])
def test_a_kept_merge_expires_with_its_chat_and_a_plan_stays(chat, tmp_path, days, is_there):
    keep_a_merge(chat)
    plan = write(tmp_path / "inputlock/plans/20260101-000000.md", "a plan")
    for path in tmp_path.glob("inputlock/**/*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)
    ChatRig(tmp_path)
    assert bool(merge_files(tmp_path)) == is_there
    assert plan.read_text() == "a plan"


def test_an_old_merge_stays_while_its_chat_is_in_use(chat, tmp_path):
    keep_a_merge(chat)
    (kept,) = merge_files(tmp_path)
    os.utime(kept, (time.time() - 31 * DAY_S,) * 2)
    ChatRig(tmp_path)
    assert kept.exists()


@pytest.mark.parametrize("damage", ["", '{"text": "half', "[]", '{"text": "a", "prompt": 1}'])
def test_a_damaged_merge_is_set_aside_and_blocks_no_other(chat, tmp_path, damage):
    keep_a_merge(chat, "ONE", "first")
    keep_a_merge(chat, "TWO", "second")
    merge_files(tmp_path)[0].write_text(damage)
    chat.enter("/steer")
    assert chat.prompts == ["second"]
    (aside,) = merge_files(tmp_path)
    assert (aside.suffix, aside.read_text()) == (".damaged", damage)


def test_a_merge_that_another_wrapper_has_dropped_is_not_called_damaged(chat, tmp_path):
    chat.exchange("one", "ONE")
    chat.enter("/merge DROP THE TABLE")
    reopened(tmp_path).enter("/unmerge")
    chat.finish_the_run()
    assert chat.prompts == []
    assert "The merge is withdrawn" in chat.text()


# ---- From outside the chat


@pytest.mark.parametrize("name", ["merge", "steer"])
def test_both_commands_work_in_the_row(chat, name):
    chat.exchange("one", "ONE")
    chat.press(ALT_W)
    chat.wait(3)
    assert chat.spell(f"/{name} use tabs\r") == b""
    assert chat.prompts == ["use tabs"] * (name == "steer")
    chat.finish_the_run()
    assert chat.prompts == ["use tabs"]
    assert "ONE" in chat.main.merges[0].text
