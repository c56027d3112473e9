"""/herdr-config."""

import json

import pytest

from harness.model import Hold
from harness.world import write
from inputlock import SCHEMA, InputDecoder, Settings, SettingsForm, row_text

DOWN, UP, HOME, END, ESC, CLEAR = "\x1b[B", "\x1b[A", "\x1b[H", "\x1b[F", "\x1b[27u", "\x15"
RESET, DISCARD, SAVE = END + "\r", END + UP + "\r", END + UP * 2 + "\r"


def go_to(key):
    return HOME + DOWN * list(SCHEMA).index(key)


class Form:
    def __init__(self, folder):
        self.path = folder / "inputlock/config.json"
        self.settings = Settings(
            {"XDG_CONFIG_HOME": str(folder), "PI_CODING_AGENT_DIR": str(folder)}
        )
        self.view = SettingsForm(self.settings)
        self.view.show()

    def type(self, keys):
        for event in InputDecoder().feed(keys.encode(), 0.0):
            self.view.key(event)
        return "\n".join(map(row_text, self.view.frame(29, 100).rows))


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
    assert (form.settings.saved[key], form.view.showing) == (value, False)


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
    assert form.view.showing and not form.path.exists()


def test_discard_and_reset_draft_write_nothing_by_themselves(tmp_path):
    write(tmp_path / "pi-input-lock.json", {"unlockPolicy": "manual"})
    form = Form(tmp_path)
    assert "unsaved changes" in form.type("\x1b[C" + ESC)
    assert "unsaved changes" in form.type(ESC)
    form.type("\r")
    assert not form.view.showing
    form.view.show()
    assert "agent-settled" in form.type(RESET)
    assert not form.path.exists()
    form.type(SAVE)
    assert json.loads(form.path.read_text()) == {"unlockPolicy": "agent-settled"}


def test_the_draft_survives_a_file_that_does_not_parse(tmp_path):
    write(tmp_path / "inputlock/config.json", "{broken")
    form = Form(tmp_path)
    assert "Not saved" in form.type(" " + SAVE)
    assert form.view.showing and form.path.read_text() == "{broken"


def test_saving_and_resetting_take_effect_at_once(world):
    write(world.config, {"future": 1})
    pane = world.pi()
    pane.submit("/herdr-config")
    pane.shows("inputlock settings", "Save and close", "Discard changes", "Reset draft")
    pane.send(f"\x1b[<65;5;5M\r{CLEAR}f9\r{go_to('process.backend')}\x1b[D{SAVE}")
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
    pane.shows("The defaults are in force", "Ctrl+Alt+I locks")
    assert "f9" in world.config.with_suffix(".json.bak").read_text()
    hold.release()
    pane.banner_shows("future is not a setting")
    pane.submit("second task")
    pane.shows("second task\n\n\n ok")
    assert [
        "herdr_process" in json.dumps(request["tools"]) for request in world.model.requests
    ] == [False, True]
