"""Files as commits 5e9ce89 and e759cb7 wrote them open whole.

The contents and the names are spelled out here, and owe nothing to the module. Users have such
files, so a failure means that the module must change, not the fixture.
"""

import hashlib
import json
import re
import zlib

import pytest

from harness import INPUTLOCK, until
from harness.chat import reopened
from harness.model import text_of
from harness.pi import ALT_W, ask
from harness.puppet import WORKING
from harness.world import write
from inputlock import Places

SETTINGS = r"""{
  "enabled": false,
  "toggleKey": "f9",
  "allowToolExpandInWatch": true,
  "unlockPolicy": "manual",
  "sideChatKey": "f6",
  "readOnlyExtensionAllowlist": ["mine"],
  "readOnlyExtensionAllowlistExclude": ["web_search"],
  "promptPack": {
    "framing": "framing.md",
    "focusAnchor": "anchor.md",
    "laneReminders": {
      "preamble": "preamble.md",
      "base": "base.md",
      "escalated": "escalated.md",
      "failedNote": "failed.md"
    }
  },
  "runtime": {"injectSystemPrompt": false},
  "process": {
    "backend": "tmux",
    "defaultDirection": "right",
    "defaultRatio": 0.5,
    "readyTimeoutMs": 1234,
    "defaultLifetime": "persistent",
    "defaultShell": "pane"
  },
  "blocked": {
    "events": [{"name": "review:waiting", "label": "审查"}],
    "tools": [{"name": "approve", "label": "approval"}]
  },
  "agents": {
    "mine": {
      "commands": ["my-agent"],
      "workingTitle": "^busy",
      "blockedTitle": "^asking",
      "workingScreen": "\\bworking",
      "blockedScreen": "y/n",
      "idleMessage": "^resting$",
      "emptyPrompt": "^> $",
      "screenRows": 2,
      "progress": true,
      "dialogDelayMs": 500,
      "passKeys": ["pageup"]
    }
  },
  "readExtensionFiles": false
}
"""
SETTINGS_AFTER_A_RESET = '{\n  "readExtensionFiles": false\n}\n'

SESSION_ID = "01900000-0000-7000-8000-000000000001"
MERGES = {
    "1767225600000000000-0a1b2c3d4e5f.json": (
        r'{"text": "From a side chat about this conversation:\n\nUser: why \u4f60\u597d?\n\n'
        r'Assistant: FIRST ANSWER", "prompt": "first follow-up"}'
    ),
    "1767225601000000000-00ffeeddccbb.json": (
        r'{"text": "From a side chat about this conversation:\n\nUser: and then?\n\n'
        r'Assistant: SECOND ANSWER", "prompt": "second follow-up\nin two lines"}'
    ),
}

PLAN = "Branch: feature\n\nBuild the thing, 好吗? Edited by its owner."

PROJECT_SETTINGS = """{
  "readOnlyExtensionAllowlist": ["extra", "another"],
  "promptPack": {"focusAnchor": "anchor.md", "framing": "framing.md"}
}"""
# What was hashed: the file's path, the tools, and the prompts' texts in the order of the file.
AGREED = (
    '["PROJECT/.pi/pi-better-btw/config.json", ["extra", "another"], '
    r'{"promptPack.focusAnchor": "ANCHOR \u00e9\nsecond line", "promptPack.framing": "FRAMING"}]'
)


def values_in_force(world):
    """What --doctor says of each key."""
    done = world.run(*INPUTLOCK, "--doctor", "--all")
    assert done.returncode == 0, done.stdout
    rows = re.findall(r"(?m)^([\w.]+) = (.*?)(?:  \(.*\))?$", done.stdout)
    return {key: json.loads(value) for key, value in rows}


def test_settings_with_every_key(world):
    write(world.config, SETTINGS)
    for name in ("framing", "anchor", "preamble", "base", "escalated", "failed"):
        write(world.config.with_name(f"{name}.md"), name)
    built_in = ["web_search", "source_check", "fetch_content", "get_search_content"]
    expected = {
        "enabled": False,
        "toggleKey": "f9",
        "allowToolExpandInWatch": True,
        "unlockPolicy": "manual",
        "sideChatKey": "f6",
        "readOnlyExtensionAllowlist": [*built_in, "mine"],
        "readOnlyExtensionAllowlistExclude": ["web_search"],
        "promptPack.framing": "framing.md",
        "promptPack.focusAnchor": "anchor.md",
        "promptPack.laneReminders.preamble": "preamble.md",
        "promptPack.laneReminders.base": "base.md",
        "promptPack.laneReminders.escalated": "escalated.md",
        "promptPack.laneReminders.failedNote": "failed.md",
        "runtime.injectSystemPrompt": False,
        "process.backend": "tmux",
        "process.defaultDirection": "right",
        "process.defaultRatio": 0.5,
        "process.readyTimeoutMs": 1234,
        "process.defaultLifetime": "persistent",
        "process.defaultShell": "pane",
        "blocked.events": [{"name": "review:waiting", "label": "审查"}],
        "blocked.tools": [{"name": "approve", "label": "approval"}],
        "agents": json.loads(SETTINGS)["agents"],
        "readExtensionFiles": False,
    }
    found = values_in_force(world)
    assert {key: found.get(key) for key in expected} == expected
    assert world.config.read_text() == SETTINGS


def test_settings_that_were_reset_still_shut_out_the_extensions_files(world):
    write(world.pi_folder / "pi-input-lock.json", '{"toggleKey": "f9"}')
    assert values_in_force(world)["toggleKey"] == "f9"
    write(world.config, SETTINGS_AFTER_A_RESET)
    assert values_in_force(world)["toggleKey"] == "ctrl+alt+i"


def test_kept_merges_arrive_whole_and_in_order(world):
    header = {"type": "session", "version": 3, "id": SESSION_ID, "cwd": str(world.project)}
    header["timestamp"] = "2026-01-01T00:00:00.000Z"
    session = write(world.home / "café.jsonl", json.dumps(header) + "\n")
    conversation = rf'["{SESSION_ID}", "{world.home}/caf\u00e9.jsonl"]'
    folder = world.state / "merges" / f"{zlib.crc32(conversation.encode()):08x}"
    for name, content in MERGES.items():
        write(folder / name, content)
    pane = world.pi("--session", session)
    pane.shows("A side chat was kept")
    pane.submit("/btw merge")
    (request,) = until(lambda: world.model.asked("second follow-up"), pane.text)
    said = [text_of(message) for message in request["messages"] if message["role"] == "user"]
    assert said == [
        "From a side chat about this conversation:\n\nUser: why 你好?\n\nAssistant: FIRST ANSWER",
        "first follow-up",
        "From a side chat about this conversation:\n\nUser: and then?\n\nAssistant: SECOND ANSWER",
        "second follow-up\nin two lines",
    ]
    until(lambda: not list(folder.glob("*")))


def test_a_kept_plan_is_left_whole_by_a_later_worktree(world):
    """A kept plan is a text file that only its owner reads, so it must stay where it was named."""
    kept = write(world.state / "plans/20260101-000000.md", PLAN)
    world.git("init", "-b", "main")
    world.git("commit", "--allow-empty", "-m", "first")
    world.model.on("a discussion", "AGREED")
    world.model.on("Assistant: AGREED", "Branch: feature\n\nAnother plan.", needs_tools=False)
    pane = world.pi(rows=40)
    pane.submit("a discussion")
    pane.shows("AGREED")
    pane.submit("/herdr-worktree start")
    pane.shows("Review the plan")
    pane.press("\r")
    until(lambda: world.model.asked("Another plan."), pane.text)
    until(lambda: list(kept.parent.iterdir()) == [kept])
    assert kept.read_text() == PLAN


@pytest.mark.parametrize("is_link", [False, True], ids=["in place", "behind a link"])
@pytest.mark.parametrize(("mode", "is_used"), [("700", True), ("775", True), ("777", False)])
def test_a_restored_state_folder_is_still_used(world, is_link, mode, is_used):
    kept = write(world.state / "plans/one.md", PLAN)
    if is_link:
        world.state.symlink_to(world.state.rename(world.home / "dotfiles"))
    world.state.chmod(int(mode, 8))
    places = Places({**world.env, "XDG_STATE_HOME": str(world.state.parent)})
    assert (places.persistent("plans", "one.md") == str(kept)) == is_used
    assert oct(world.state.stat().st_mode).endswith("700" if is_used else mode)


def test_an_agreement_to_a_project_still_holds(world):
    layer = world.project / ".pi/pi-better-btw"
    write(layer / "config.json", PROJECT_SETTINGS)
    write(layer / "anchor.md", "ANCHOR é\r\nsecond line\n")
    write(layer / "framing.md", "FRAMING\n")
    agreed = AGREED.replace("PROJECT", str(world.project))
    write(world.state / "agreed" / hashlib.sha256(agreed.encode()).hexdigest(), "")
    pane = world.pi()
    pane.submit("hello")
    pane.shows(" ok")
    pane.send(ALT_W)
    ask(pane, "a side question")
    (request,) = until(lambda: world.model.asked("a side question"), pane.text)
    said = "\n".join(text_of(message) for message in request["messages"])
    assert "ANCHOR é\nsecond line" in said
    assert "FRAMING" in said
    assert "Use this project's" not in pane.text()


# ---- As commit e759cb7 wrote them. It was the first to store a chat.

STORED_CHAT = (
    r'{"format": 1, "session": ["first", ""], "turns": [{"role": "user", "text": "why \u4f60?"},'
    r' {"role": "assistant", "text": "BECAUSE"}, {"role": "user", "text": "fix it"},'
    r' {"role": "changed", "text": "a.py"}, {"role": "assistant", "text": "FIXED"}],'
    r' "unmerged": 3, "with_history": true}'
)
ITS_KEPT_MERGE = (
    r'{"text": "From a side chat about this conversation:\n\nUser: why \u4f60?\n\n'
    r'Assistant: BECAUSE", "prompt": "act on it"}'
)


@pytest.fixture
def stored(tmp_path):
    """The file of the kept merge."""
    name = "{:08x}".format(zlib.crc32(b'["first", ""]'))
    write(tmp_path / f"inputlock/chats/{name}.json", STORED_CHAT)
    kept = tmp_path / f"inputlock/merges/{name}/1767225600000000000-0a1b2c3d4e5f.json"
    return write(kept, ITS_KEPT_MERGE)


def test_a_stored_chat_and_its_kept_merge_open_whole(stored, tmp_path):
    chat = reopened(tmp_path)
    said = [" › why 你?", " BECAUSE", " › fix it", " FIXED"]
    assert [row for row in chat.inside() if row][:4] == said
    assert 'kept, with "act on it"' in chat.text()
    chat.enter("/steer")
    chat.enter("go on")
    opening = "From a side chat about this conversation:\n\n"
    assert [(merge.text.removeprefix(opening), merge.prompt) for merge in chat.main.merges] == [
        ("User: why 你?\n\nAssistant: BECAUSE", "act on it"),
        (
            "User: fix it\n\nAssistant: FIXED\n\nThe side chat has changed these files: a.py",
            "go on",
        ),
    ]


def test_a_new_question_adds_to_that_chat(stored, tmp_path):
    reopened(tmp_path).exchange("and now?", "DONE")
    (path,) = tmp_path.glob("inputlock/chats/*")
    expected = json.loads(STORED_CHAT)
    expected["turns"].append({"role": "user", "text": "and now?"})
    expected["turns"].append({"role": "assistant", "text": "DONE"})
    assert json.loads(path.read_text()) == {**expected, "unmerged": 5}


def test_a_stop_takes_the_prompt_of_that_merge_and_leaves_its_text(stored, tmp_path):
    chat = reopened(tmp_path)
    chat.say(WORKING)
    chat.enter("/merge")
    chat.say("\x1b]7501;state=idle\x07")
    chat.wait(3)
    assert chat.prompts == []
    assert "BECAUSE" in stored.read_text() and "act on it" not in stored.read_text()
