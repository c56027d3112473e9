"""/inputlock-config, which is also called /herdr-config."""

import json

import pytest

from harness.model import Hold
from harness.puppet import WORKING
from harness.rig import Rig
from harness.world import write
from inputlock import SCHEMA, InputDecoder, SettingsForm

DOWN, UP, HOME, END, ESC, CLEAR = "\x1b[B", "\x1b[A", "\x1b[H", "\x1b[F", "\x1b[27u", "\x15"
RESET, DISCARD, SAVE = END + "\r", END + UP + "\r", END + UP * 2 + "\r"


def go_to(key):
    return HOME + DOWN * list(SCHEMA).index(key)


class Form:
    """The form on a wrapper's screen, with keys that go through that wrapper."""

    def __init__(self, folder, operand="", **environment):
        self.path = folder / "inputlock/config.json"
        self.notices = []
        self.rig = Rig(folder, rows=40, columns=200, **environment)
        self.settings = self.rig.settings
        self.view = SettingsForm(self.rig.wrapper.context, self.notices.append)
        self.view.open(operand)

    def text(self):
        return "\n".join(self.rig.screen())

    def type(self, keys):
        for event in InputDecoder().feed(keys.encode(), 0.0):
            assert self.rig.press(event.raw) == b""
        return self.text()

    def row(self, label):
        return next(" ".join(row.split()) for row in self.rig.screen() if f" {label} " in row)


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("toggleKey", "Ctrl+Alt+L", "ctrl+alt+l"),
        ("process.defaultRatio", "0.5", 0.5),
        ("readOnlyExtensionAllowlist", "a, b", ["a", "b"]),
        (
            "blocked.events",
            "a = one = two\n\nb=問",
            [{"name": "a", "label": "one = two"}, {"name": "b", "label": "問"}],
        ),
        ("agents", '{"x": {"progress": true}}', {"x": {"progress": True}}),
    ],
)
def test_editing_a_value(tmp_path, key, typed, value):
    form = Form(tmp_path)
    form.type(f"{go_to(key)}\r{CLEAR}{typed}\r")
    assert not form.path.exists()
    form.type(SAVE)
    assert (form.settings.saved[key], form.view.is_showing) == (value, False)


@pytest.mark.parametrize(
    ("key", "typed", "message"),
    [
        ("process.defaultRatio", "half", "process.defaultRatio must be a number from 0.1 to 0.9"),
        ("blocked.tools", "no label", "needs lines of exact_name = label"),
        ("toggleKey", "alt+w\r\x13", "the same key"),
    ],
)
def test_a_bad_value_is_named_in_place(tmp_path, key, typed, message):
    form = Form(tmp_path)
    assert message in form.type(f"{go_to(key)}\r{CLEAR}{typed}" + "\r" * ("\r" not in typed))
    assert form.view.is_showing and not form.path.exists()


def test_the_wheel_moves_as_the_arrows_do(tmp_path):
    form = Form(tmp_path)
    wheel_up, wheel_down = "\x1b[<64;5;5M", "\x1b[<65;5;5M"
    top, third = form.type(HOME), form.type(DOWN * 2)
    assert form.type(wheel_up * 2) == top != third
    assert form.type(wheel_down * 2) == third


def test_discard_and_reset_draft_write_nothing_by_themselves(tmp_path):
    write(tmp_path / "pi-input-lock.json", {"unlockPolicy": "manual"})
    form = Form(tmp_path)
    assert "unsaved changes" in form.type("\x1b[C" + ESC)
    assert "unsaved changes" in form.type(ESC)
    form.type("\r")
    assert not form.view.is_showing
    form.view.open("")
    assert "agent-settled" in form.type(RESET)
    assert not form.path.exists()
    form.type(SAVE)
    assert json.loads(form.path.read_text()) == {"unlockPolicy": "agent-settled"}


@pytest.mark.parametrize("toggle_key", ["f9", "ctrl+alt+i"])
@pytest.mark.parametrize("way", ["the button", "the command"])
def test_a_reset_removes_keys_from_the_file_so_the_second_toggle_works_again(
    tmp_path, way, toggle_key
):
    chosen = {"toggleKey": toggle_key, "relockAfterMs": 9000, "process": {"backend": "off"}}
    write(tmp_path / "inputlock/config.json", {**chosen, "future": 1})
    form = Form(tmp_path)
    if way == "the button":
        form.type(RESET + SAVE)
    else:
        form.view.open("reset")
        form.rig.wait(1)
        form.type("\r")
    stored = json.loads(form.path.read_text())
    assert stored["future"] == 1
    assert not set(stored) & set(chosen)

    form.rig.say(WORKING)
    form.rig.wait(1)
    assert "Ctrl+] unlocks" in form.rig.banner()
    form.type("\x1d")
    assert "OVERRIDE" in form.rig.banner()


def test_the_draft_survives_a_file_that_does_not_parse(tmp_path):
    write(tmp_path / "inputlock/config.json", "{broken")
    form = Form(tmp_path)
    assert "Not saved" in form.type(" " + SAVE)
    assert form.view.is_showing and form.path.read_text() == "{broken"


def test_the_form_has_groups_plain_labels_and_the_values_in_force(tmp_path):
    write(tmp_path / "pi-input-lock.json", {"toggleKey": "f2"})
    form = Form(tmp_path, PI_INPUT_LOCK="0")
    assert {"Every agent", "The side chat"} <= set(form.rig.screen())
    assert form.row("Unlock key") == "Unlock key f2"
    assert form.row("Lock") == "› Lock during runs yes in force, by PI_INPUT_LOCK: no"
    assert form.row("Prompt after the fork") == "Prompt after the fork built-in"
    assert "web_search" in form.row("More read-only tools")
    assert "(toggleKey)" in form.type(DOWN)


def test_saving_says_that_comments_go_and_keeps_a_copy_with_them(tmp_path):
    original = '{\n  // My keyboard has no Alt.\n  "toggleKey": "f9",\n}\n'
    write(tmp_path / "inputlock/config.json", original)
    form = Form(tmp_path)
    assert "Saving drops this file's comments" in form.text()
    form.type(" " + SAVE)
    assert json.loads(form.path.read_text()) == {"toggleKey": "f9", "enabled": False}
    (copy,) = form.path.parent.glob("*.bak")
    assert copy.read_text() == original
    assert form.notices == [f"Saved, without the file's comments. {copy} still has them."]


@pytest.mark.parametrize(
    ("content", "keys"),
    [('{"toggleKey": "f9"} // mine', ""), ('{"sideChatModel": "a//b#c",}', " ")],
    ids=["nothing changed", "no comment"],
)
def test_no_copy_is_made_where_no_comment_is_lost(tmp_path, content, keys):
    write(tmp_path / "inputlock/config.json", content)
    form = Form(tmp_path)
    form.type(keys + SAVE)
    assert (form.path.read_text() == content) == (not keys)
    assert list(form.path.parent.iterdir()) == [form.path]
    assert form.notices == []


def test_saving_another_key_leaves_a_wrong_agents_row_for_its_owner_to_mend(tmp_path):
    agents = {"mine": {"workingTitle": "(", "progress": True}}
    write(tmp_path / "inputlock/config.json", {"agents": agents})
    form = Form(tmp_path)
    assert "mine.workingTitle" in form.text()
    form.type(" " + SAVE)
    assert json.loads(form.path.read_text())["agents"] == agents


@pytest.mark.parametrize(("answer", "key"), [(ESC, "f2"), ("\r", "ctrl+alt+i")])
def test_a_reset_lists_what_will_change_and_asks(tmp_path, answer, key):
    older = write(tmp_path / "pi-input-lock.json", {"toggleKey": "f2"})
    ours = write(tmp_path / "inputlock/config.json", {"process": {"defaultRatio": 0.5}})
    form = Form(tmp_path, "reset")
    assert [row.strip() for row in form.rig.screen() if "→" in row] == [
        f"Unlock key: f2 → ctrl+alt+i  (from {older})",
        f"Share of a new pane: 0.5 → 0.35  (from {ours})",
    ]
    assert "Put the defaults in force?" in form.type("y")
    form.type(answer)
    assert not form.view.is_showing
    assert form.settings["toggleKey"] == key
    assert json.loads(older.read_text()) == {"toggleKey": "f2"}


def test_a_reset_says_what_it_does_to_a_file_with_comments(tmp_path):
    write(tmp_path / "inputlock/config.json", '{"toggleKey": "f2"} // mine')
    form = Form(tmp_path, "reset")
    assert "The file is copied first. The old extensions' files are no longer" in form.text()


def test_the_enter_that_asked_for_a_reset_does_not_confirm_it(tmp_path):
    write(tmp_path / "inputlock/config.json", {"toggleKey": "f2"})
    form = Form(tmp_path, "reset")
    form.rig.type("\r")
    assert "Put the defaults in force?" in form.text()
    assert form.settings["toggleKey"] == "f2"


def test_saving_and_resetting_take_effect_at_once(world):
    write(world.config, {"future": 1})
    pane = world.pi()
    pane.submit("/inputlock-config")
    pane.shows("inputlock settings", "Save and close", "Discard changes", "Reset draft")
    pane.press(f"{DOWN}\r{CLEAR}f9\r{go_to('process.backend')}\x1b[D{SAVE}")
    pane.lacks("inputlock settings")
    assert json.loads(world.config.read_text()) == {
        "future": 1,
        "toggleKey": "f9",
        "process": {"backend": "off"},
    }
    hold = Hold()
    world.model.on("first task", [hold])
    pane.submit("first task")
    pane.banner_shows("F9 unlocks")
    hold.wait()
    pane.send("\x1b[20~")
    pane.submit("/herdr-config reset")
    pane.shows("Unlock key: f9 → ctrl+alt+i")
    pane.press("\r")
    pane.shows("The defaults are in force", "Ctrl+] locks")
    assert "f9" in world.config.with_suffix(".json.bak").read_text()
    hold.release()
    pane.banner_shows("future is not a setting")
    pane.submit("second task")
    pane.shows("second task\n\n\n ok")
    assert [
        "herdr_process" in json.dumps(request["tools"]) for request in world.model.requests
    ] == [False, True]
