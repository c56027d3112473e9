import json
import os

import pytest

from harness import INPUTLOCK
from harness.world import write
from inputlock import ALLOWLIST, PROJECT_FILE, SCHEMA, ChatPolicy, ProjectLayer, Refusal, Settings


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "réglages 设置"


def load(folder, **environment):
    homes = {"XDG_CONFIG_HOME": str(folder), "PI_CODING_AGENT_DIR": str(folder / "pi")}
    return Settings({**homes, **environment})


def ours(folder, content):
    return write(folder / "inputlock/config.json", content)


def test_with_no_files_the_defaults_hold_and_each_passes_its_own_check(folder):
    settings = load(folder)
    assert settings.problems == []
    assert {key: SCHEMA[key].check(settings[key]) for key in SCHEMA} == {
        key: setting.default for key, setting in SCHEMA.items()
    }


def test_later_layers_win_and_allowlists_add_up(folder):
    write(folder / "pi/pi-input-lock.json", {"toggleKey": "f2", "unlockPolicy": "manual"})
    write(folder / "pi/extensions/pi-input-lock/config.json", {"allowToolExpandInWatch": True})
    write(
        folder / "pi/pi-better-btw/config.json",
        {ALLOWLIST: ["theirs"], "promptPack": {"framing": "f.md"}},
    )
    companion = {"process": {"defaultRatio": 0.5, "defaultShell": "pane"}}
    write(folder / "pi/extension-data/pi-herdr-companion/config.json", companion)
    ours(folder, {"toggleKey": "f3", ALLOWLIST: ["ours"], "process": {"defaultRatio": 0.2}})
    settings = load(folder, PI_INPUT_LOCK="0")
    keys = "toggleKey unlockPolicy allowToolExpandInWatch process.defaultRatio"
    keys += " process.defaultShell enabled"
    assert [settings[key] for key in keys.split()] == ["f3", "manual", False, 0.2, "pane", False]
    assert settings[ALLOWLIST] == [*SCHEMA[ALLOWLIST].default, "theirs", "ours"]
    write(folder / "pi/pi-better-btw/f.md", "Their framing.")
    assert ChatPolicy(settings).fill("framing") == "Their framing."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(folder, encoding):
    text = '{\r\n\t"toggleKey": " Alt + Ctrl+L",\r\n'
    text += '"blocked": {"tools": [{"name": "a", "label": "問い"}]}}\r\n'
    ours(folder, "").write_bytes(text.encode(encoding))
    settings = load(folder)
    assert (settings["toggleKey"], settings.problems) == ("ctrl+alt+l", [])
    assert settings["blocked.tools"][0]["label"] == "問い"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"enabled": false,\n"a" 1}', "line 3, column 5"),
        (b"[]", "must hold a JSON object"),
        (b'{"a": "\xe9"}', "not JSON in UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b" " * 2_000_000, "larger than 1024 KB"),
        ({"enabled": "no"}, "enabled must be true or false"),
        ({"enabled": 0}, "enabled must be true or false"),
        ({"togglekey": "f2"}, "togglekey is not a setting"),
        ({"toggleKey": "ctrl+banana"}, "toggleKey names no key"),
        ({"toggleKey": "shift+a"}, "toggleKey needs Ctrl"),
        ({"toggleKey": "ctrl+i"}, "terminals send it as"),
        ({"toggleKey": "ctrl+c"}, "would never get it"),
        ({"promptPack": {"framing": "\ud83d.md"}}, "must be text"),
        ({"toggleKey": "alt+w"}, "the same key"),
        ({"process": 3}, "process must be an object"),
        ({"process": {"defaultRatio": 2}}, "process.defaultRatio must be a number from 0.1 to 0.9"),
        ({"process": {"readyTimeoutMs": True}}, "must be a whole number"),
        ({ALLOWLIST: "grep"}, "must be a list of names"),
        ({"blocked": {"tools": "x"}}, "must be a list of"),
        ({"blocked": {"tools": [{"name": "a b", "label": "x"}]}}, "rule named 'a b'"),
        ({"blocked": {"tools": [{"name": "a", "label": "x"}] * 2}}, "two rules for a"),
        ({"blocked": {"events": [{"name": "a"}]}}, "needs a label for a"),
        ({"sideChatCommand": ["llm", "-m"]}, "sideChatCommand must be text"),
        ({"sideChatCommand": "llm 'open"}, "sideChatCommand is no command line: no closing quot"),
        ({"sideChatCommand": "llm \0"}, "sideChatCommand must be text"),
        ({"agents": []}, "must be an object"),
        ({"agents": {"x": {"colour": 1}}}, "unknown key, x.colour"),
        (
            {"agents": {"x": {"workingTitle": "("}}},
            "x.workingTitle, which is no regular expression",
        ),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_problem_names_its_cause_and_the_lock_stays_on(folder, content, message):
    ours(folder, "").write_bytes(
        content if type(content) is bytes else json.dumps(content).encode()
    )
    settings = load(folder)
    assert message in "".join(settings.problems)
    assert settings["enabled"] is True


def test_one_wrong_value_does_not_cost_the_others(folder):
    ours(folder, {"unlockPolicy": "never", "toggleKey": "f4"})
    settings = load(folder, PI_INPUT_LOCK="yes")
    assert (settings["unlockPolicy"], settings["toggleKey"]) == ("agent-settled", "f4")
    assert len(settings.problems) == 2


@pytest.mark.parametrize(
    "text",
    [
        '// mine\n{"toggleKey": "f9", "sideChatModel": "a//b,]#/*"}',
        '{"toggleKey": "f9", # it\'s "mine\r\n"sideChatModel": "a//b,]#/*"} // the end',
        '{/* "enabled": false,\n */ "toggleKey": /**/ "f9", "sideChatModel": "a//b,]#/*",}',
        '{"toggleKey": "f9", "sideChatModel": "a//b,]#/*", "blocked": {"events": [],}, // x\n}',
        '{"toggleKey": "f9", "agents": {"x": {"commands": ["a\\\\", /* b */],},},\n'
        '"sideChatModel": "a//b,]#/*"}',
    ],
)
def test_comments_and_trailing_commas_are_accepted_and_strings_left_alone(folder, text):
    ours(folder, text)
    settings = load(folder)
    assert settings.problems == []
    assert (settings["toggleKey"], settings["sideChatModel"]) == ("f9", "a//b,]#/*")
    assert settings["enabled"] is True


def test_an_error_after_a_comment_keeps_its_line_and_column(folder):
    ours(folder, '{ /* one\n two */\n/* three */ "a" 1}')
    assert "line 3, column 17" in load(folder).problems[0]


def test_one_wrong_field_in_an_agents_row_costs_only_that_field(folder):
    rows = {"a": {"workingTitle": "(", "progress": True}, "b": {"screenRows": 2}, "c": 3}
    ours(folder, {"agents": rows})
    settings = load(folder)
    assert settings["agents"] == {"a": {"progress": True}, "b": {"screenRows": 2}}
    wrong_field, wrong_row = settings.problems
    assert "a.workingTitle" in wrong_field
    assert "has c, which must be an object" in wrong_row


def test_saving_keeps_unknown_keys_the_mode_and_a_symlink(folder):
    real = write(folder / "dotfiles/config.json", {"future": 1, "process": {"later": 2}})
    real.chmod(0o644)
    (folder / "inputlock").mkdir()
    (folder / "inputlock/config.json").symlink_to(real)
    settings = load(folder)
    settings.save({"process.defaultRatio": 0.5})
    assert json.loads(real.read_text()) == {
        "future": 1,
        "process": {"later": 2, "defaultRatio": 0.5},
    }
    assert (folder / "inputlock/config.json").is_symlink()
    assert (real.stat().st_mode & 0o777, os.listdir(real.parent)) == (0o644, ["config.json"])
    assert settings["process.defaultRatio"] == 0.5


def test_a_file_that_does_not_parse_is_never_saved_over(folder):
    path = ours(folder, "{broken")
    with pytest.raises(Refusal, match="line 1"):
        load(folder).save({"enabled": False})
    assert path.read_text() == "{broken"


def test_reset_overrules_the_older_files_and_keeps_every_backup(folder):
    write(folder / "pi/pi-input-lock.json", {"toggleKey": "f2"})
    write(folder / "pi/pi-better-btw/config.json", {ALLOWLIST: ["theirs"]})
    for content in ('{"unlockPolicy": "manual"}', "{broken"):
        ours(folder, content)
        with open(load(folder).reset()) as backup:
            assert backup.read() == content
    settings = load(folder)
    assert [key for key in SCHEMA if settings[key] != SCHEMA[key].default] == ["readExtensionFiles"]
    assert len(list(folder.glob("inputlock/*.bak"))) == 2


def test_prompt_files(folder):
    pack = {"framing": "a.md", "focusAnchor": "gone.md", "laneReminders": {"base": "latin.md"}}
    ours(folder, {"promptPack": pack})
    (folder / "inputlock/a.md").write_bytes("\ufeffone {{cwd}}\r\n二 {{other}}\r\n".encode())
    (folder / "inputlock/latin.md").write_bytes(b"caf\xe9")
    prompts = ChatPolicy(load(folder))
    assert prompts.fill("framing", cwd="{{model}}") == "one {{model}}\n二 {{other}}"
    assert prompts.fill("focusAnchor").startswith("Side chat")
    gone, latin = (problem.rpartition("/")[2] for problem in prompts.problems)
    assert gone == "gone.md: no such file"
    cause = "'utf-8' codec can't decode byte 0xe9 in position 3: unexpected end of data"
    assert latin == f"latin.md: not UTF-8 text: {cause}"


def test_a_project_holds_only_side_chat_keys_and_files_inside_it(folder):
    project, secret = folder / "project", write(folder / "project-secret", "key")
    pack = {"framing": "link.md", "focusAnchor": "a.md", "laneReminders": {"base": str(secret)}}
    config = write(project / PROJECT_FILE, {"enabled": False, "promptPack": pack})
    config.with_name("link.md").symlink_to(secret)
    prompt = write(config.with_name("a.md"), "inside")
    layer = ProjectLayer(str(project))
    assert (layer.prompts, len(layer.problems)) == ({"promptPack.focusAnchor": "inside"}, 3)
    prompt.write_text("changed")
    assert ProjectLayer(str(project)).digest() != layer.digest()


def test_only_the_users_own_file_names_the_program_of_the_side_chat(folder):
    foreign = {"sideChatCommand": "foreign"}
    write(folder / "pi/pi-better-btw/config.json", foreign)  # Pi's folder can lie in a project.
    assert load(folder)["sideChatCommand"] == ""
    write(folder / PROJECT_FILE, foreign)
    (problem,) = ProjectLayer(str(folder)).problems
    assert "sideChatCommand is ignored" in problem
    ours(folder, {"sideChatCommand": " llm -s 'be brief' "})
    assert load(folder)["sideChatCommand"] == "llm -s 'be brief'"
    ours(folder, {"sideChatCommand": " "})
    assert load(folder)["sideChatCommand"] == ""


def test_a_field_that_has_gone_is_kept_and_gets_a_note_that_is_no_problem(world):
    row = {"workingTitle": "busy", "doneScreen": "fine", "passKeysOn": {"x": ["tab"]}}
    write(world.config, {"agents": {"mine": row}})
    report = world.run(*INPUTLOCK, "--doctor")
    assert report.returncode == 0 and json.dumps(row) in report.stdout
    assert "note: agents.mine.doneScreen has no effect" in report.stdout
