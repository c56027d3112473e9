"""A chat is stored for its conversation, and comes back in the next wrapper. No real agent."""

import json
import os
import time

import pytest

from harness.chat import reopened

CTRL_T = "\x14"


def questions(chat):
    return [row.removeprefix(" › ") for row in chat.inside() if row.startswith(" › ")]


def test_the_last_chat_comes_back_read_only_and_the_model_is_told(chat, tmp_path):
    chat.exchange("one", "**FIRST**")
    chat.enter("/steer go")
    chat.open()
    chat.press(CTRL_T)
    chat.exchange("two", "SECOND")
    (path,) = tmp_path.glob("inputlock/chats/*")
    assert path.stat().st_mode & 0o777 == 0o600
    again = reopened(tmp_path)
    assert again.inside()[:7] == [" › one", "", " FIRST", "", " › two", "", " SECOND"]
    assert "read-only" in again.screen()[0]
    again.exchange("three", "THIRD")
    assert [turn.text for turn in again.backend.earlier] == ["one", "**FIRST**", "two", "SECOND"]
    again.enter("/steer go on")
    assert "FIRST" not in again.main.merges[0].text and "SECOND" in again.main.merges[0].text


@pytest.mark.parametrize("cause", ["not saved", "/new", "31 days", "damaged"])
def test_when_no_chat_comes_back(chat, tmp_path, cause):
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


# ---- Two wrappers on one conversation


def test_two_wrappers_both_add_to_the_stored_chat(tmp_path):
    left, right = reopened(tmp_path), reopened(tmp_path)
    for chat, question in [(left, "one"), (right, "two"), (left, "three"), (right, "four")]:
        chat.exchange(question, question.upper())
    assert questions(reopened(tmp_path)) == ["one", "two", "three", "four"]


def test_a_wrapper_does_not_overwrite_the_chat_that_another_has_forked_anew(chat, tmp_path):
    chat.exchange("one", "ONE")
    other = reopened(tmp_path)
    other.enter("/refork")
    other.exchange("two", "TWO")
    chat.exchange("three", "THREE")
    assert questions(reopened(tmp_path)) == ["two", "three"]


@pytest.mark.parametrize("merged", ["one", "two"])
def test_what_one_of_two_wrappers_has_not_merged_is_still_news(tmp_path, merged):
    chats = {"one": reopened(tmp_path), "two": reopened(tmp_path)}
    for question, chat in chats.items():
        chat.exchange(question, question.upper())
    chats.pop(merged).enter("/steer go")
    again = reopened(tmp_path)
    again.enter("/steer go on")
    (question,) = chats
    assert question.upper() in again.main.merges[0].text


# ---- A later release


@pytest.fixture
def later(chat, tmp_path):
    """The file of a chat that a later release has stored."""
    chat.exchange("one", "ONE")
    (path,) = tmp_path.glob("inputlock/chats/*")
    path.write_text(json.dumps({"format": 2, "messages": ["of another shape"]}))
    return path


def test_a_chat_of_a_later_format_is_left_whole_and_ours_is_stored_too(later, tmp_path):
    before = later.read_bytes()
    reopened(tmp_path).exchange("two", "TWO")
    again = reopened(tmp_path)
    assert questions(again) == ["two"]
    again.enter("/new")
    assert questions(reopened(tmp_path)) == []
    assert later.read_bytes() == before


def test_ours_outlasts_the_chat_of_a_later_format(later, tmp_path):
    reopened(tmp_path).exchange("two", "TWO")
    os.utime(later, (time.time() - 31 * 24 * 3600,) * 2)
    assert questions(reopened(tmp_path)) == ["two"]
