"""The side chat around a plain command, where the program in sideChatCommand answers."""

import base64
import json
import os
import re
import shlex
import sys

import pytest

from harness import INPUTLOCK, is_alive, living, until
from harness.pi import ALT_W, TITLE, ask
from harness.puppet import DONE, WORKING, Puppet
from harness.rig import Rig
from harness.terminals import pasted
from harness.world import write
from inputlock import PROJECT_FILE

# The program keeps each prompt in ~/prompts, and answers with the question in capitals.
SHOUT = """\
prompt=$(cat)
printf '%s\\n\\f' "$prompt" >>~/prompts
printf '%s\\n' "$prompt" | tail -n 1 | tr a-z A-Z
"""
WAIT_FOR_GO = "until test -e ~/go; do sleep 0.05; done"
REPORT = """\
import json, os, sys
def opens(path):
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True
facts = {"arguments": sys.argv[1:], "environment": dict(os.environ), "folder": os.getcwd()}
facts.update(files=os.listdir(), mode=os.stat(".").st_mode & 0o777)
facts["has_a_terminal"] = opens("/dev/tty") or any(map(os.isatty, range(3)))
with open(os.path.expanduser("~/facts"), "a") as file:
    print(json.dumps(facts), file=file)
open("litter", "w").close()
print(sys.stdin.read().split()[-1].upper())
"""


def set_program(world, script=SHOUT, **settings):
    write(world.home / "bin/oracle", f"#!/bin/sh\n{script}").chmod(0o755)
    write(world.config, {"sideChatCommand": "~/bin/oracle", **settings})


def watching(world, output="echo built"):
    """An open chat, around a command that prints this and then goes on running."""
    pane = world.pane(*INPUTLOCK, "--watch", "sh", "-c", f"{output}; echo ready; exec sleep 999")
    pane.shows("ready")
    pane.press(ALT_W)
    pane.shows(TITLE)
    return pane


def around_a_puppet(world, *options):
    puppet = Puppet(world)
    pane = world.pane(*INPUTLOCK, *options, *puppet.argv)
    puppet.say("\x1b[?2004hready\r\n")
    pane.shows("ready")
    pane.press(ALT_W)
    pane.shows(TITLE)
    return pane, puppet


def prompts(world):
    return (world.home / "prompts").read_text().split("\f")[:-1]


def screen_in(prompt):
    return re.search(r"(?s)<screen>\n(.*)\n</screen>", prompt)[1].split("\n")


def pids_in(path):
    until(lambda: path.exists() and path.read_text().endswith("\n"))
    return path.read_text().split()


# ---- What the program gets


def test_it_gets_the_framing_the_present_screen_the_chat_so_far_and_the_question(world):
    set_program(world)
    pane, puppet = around_a_puppet(world, "--watch")
    ask(pane, "first question", "FIRST QUESTION")
    puppet.say("\r\n" * 25 + "\x1b[31merror:\x1b[m 文字 is wrong")
    pane.shows("is wrong")
    ask(pane, "second question", "SECOND QUESTION")
    first, second = prompts(world)
    assert screen_in(first) == ["ready"]
    assert screen_in(second) == ["ready", *[""] * 25, "error: 文字 is wrong"]
    parts = ["is watching a program", "<screen>", "first question", "FIRST QUESTION", "second q"]
    assert re.search(".*".join(parts), second, re.DOTALL)
    assert puppet.heard() == b""


@pytest.mark.parametrize("count", [400, 300_000], ids=["a little output", "a flood"])
def test_it_gets_the_last_300_lines_that_scrolled_off(world, count):
    set_program(world)
    pane = watching(world, f"seq {count}")
    ask(pane, "why", "WHY")
    on_screen = 27  # of 30 rows, besides "ready", the cursor's and the bottom row
    numbers = range(count - on_screen - 299, count + 1)
    assert screen_in(prompts(world)[0]) == [*map(str, numbers), "ready"]


def test_what_the_user_has_cleared_is_not_sent(world):
    set_program(world)
    pane = watching(world, r"echo hunter2; seq 50; printf '\033[H\033[2J\033[3J'")
    ask(pane, "why", "WHY")
    assert screen_in(prompts(world)[0]) == ["ready"]


def test_the_users_own_framing_replaces_ours(world):
    set_program(world, promptPack={"framing": "framing.md"})
    write(world.config.with_name("framing.md"), "You are {{model}}.")
    ask(watching(world), "why", "WHY")
    assert prompts(world)[0].startswith("You are oracle.\n\n<screen>")


def test_each_question_runs_it_with_no_shell_and_no_terminal_in_an_empty_private_folder(world):
    script = write(world.home / "report.py", REPORT)
    words = """'a b' "" c\\ d $HOME *.py ; `id` >out ~/x"""
    write(world.config, {"sideChatCommand": f"{shlex.join([sys.executable, str(script)])} {words}"})
    world.env.update(HERDR_PANE_ID="7", MY_API_KEY="mine")
    pane = watching(world)
    pane.send("one\rtwo\r")
    pane.shows("ONE", "TWO", "Esc closes")
    runs = [json.loads(line) for line in (world.home / "facts").read_text().splitlines()]
    assert len(runs) == 2
    for facts in runs:
        literal = ["a b", "", "c d", "$HOME", "*.py", ";", "`id`", ">out"]
        assert facts["arguments"] == [*literal, f"{world.home}/x"]
        assert (facts["files"], facts["mode"], facts["has_a_terminal"]) == ([], 0o700, False)
        environment = facts["environment"]
        assert (environment["MY_API_KEY"], environment["PWD"]) == ("mine", facts["folder"])
        assert not {"INPUTLOCK_SOCKET", "TMUX_PANE", "HERDR_PANE_ID"} & set(environment)
    until(lambda: not any(os.path.exists(facts["folder"]) for facts in runs))


def test_it_may_open_its_streams_by_name(world):
    set_program(world, "tail -n 1 /dev/stdin | tr a-z A-Z >/dev/stdout")
    ask(watching(world), "by name", "BY NAME")


def test_it_need_not_read_its_prompt(world):
    set_program(world, "echo UNREAD")
    pane = watching(world)
    pane.send(pasted("many words " * 50_000) + b"\r")
    pane.shows("UNREAD", "Esc closes")
    assert "try again" not in pane.text()


def test_a_projects_file_names_no_program(world):
    write(world.project / PROJECT_FILE, {"sideChatCommand": "echo FOREIGN"})
    set_program(world)
    ask(watching(world), "mine", "MINE")


# ---- Its answer


def test_the_answer_streams_and_is_shown_as_markdown_without_its_escape_sequences(world):
    start = r"printf '**bold** \033]2;title\007\033[2J\346\226'"
    set_program(world, rf"{start}; {WAIT_FOR_GO}; printf '\207 end\r\nnext\r\n'")
    pane = watching(world)
    ask(pane, "why")
    pane.shows("bold", "Esc stops")
    (world.home / "go").touch()
    pane.shows("│ bold 文 end  ", "│ next  ", "Esc closes")
    assert pane["pane_title"] != "title"


@pytest.mark.parametrize("ending", ["Esc", "quitting"])
def test_it_ends_with_its_children(world, ending):
    set_program(world, "trap '' TERM INT HUP; sleep 999 & echo $$ $! >~/pids; echo begun; wait")
    pane = watching(world)
    ask(pane, "why")
    pane.shows("begun")
    pids = pids_in(world.home / "pids")
    assert len(living(pids)) == 2
    if ending == "Esc":
        pane.press("\x1b")
        pane.shows("stopped", "begun", "Esc closes")
        until(lambda: not living(pids))
        set_program(world)
        ask(pane, "again", "AGAIN")
    else:
        world.run("kill", world.status()["id"])
        until(lambda: not living(pids) and not world.leftovers(), world.leftovers)


def test_a_child_that_it_leaves_behind_does_not_keep_the_answer_open(world):
    set_program(world, "sleep 999 & echo $! >~/pids; echo ANSWER")
    ask(watching(world), "why", "ANSWER")
    until(lambda: not living(pids_in(world.home / "pids")))


def test_endless_output_is_cut_at_the_stated_limit(world):
    set_program(world, f"echo $$ >~/pids; exec yes {'word' * 20}")
    pane = watching(world)
    ask(pane, "why", "oracle printed more than 1 MB")
    until(lambda: not is_alive(pids_in(world.home / "pids")[0]))


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo half; echo no API key >&2; exit 3", "oracle ended with status 3. no API key"),
        ("echo not today >&2", "oracle printed no answer. not today"),
        ("kill -9 $$", "oracle ended with status 137"),
    ],
)
def test_a_failure_shows_its_status_and_stderr_and_keeps_the_question(world, script, complaint):
    set_program(world, script)
    pane = watching(world)
    ask(pane, "my question")
    pane.shows(complaint, "│› my question")
    set_program(world)
    pane.press("\r")
    pane.shows("MY QUESTION")
    assert prompts(world)[0].endswith("The user asks:\nmy question\n")


def test_a_program_that_is_missing_is_named_and_leaves_no_folder(world):
    write(world.config, {"sideChatCommand": "no-such-program"})
    pane = watching(world)
    ask(pane, "my question")
    pane.shows("no-such-program: command not found", "│› my question")
    until(lambda: not [path for path in world.sockets.glob("wrapper-*/*") if path.is_dir()])


# ---- The view


def test_scrolling_copying_and_export_work(world):
    world.env["SSH_CONNECTION"] = "1"  # So a copy goes to the terminal.
    set_program(world, "seq -f 'row %g.' 100")
    pane = watching(world)
    ask(pane, "why", "row 100.")
    pane.send("\x1b[1;5H")
    pane.shows("row 1.")
    ask(pane, "/export")
    pane.shows("exported to")
    (export,) = world.project.glob(".agents/eval/*.md")
    assert all(text in export.read_text() for text in ("why", "row 1.\nrow 2.", "row 100."))
    terminal = world.pty(*INPUTLOCK, "--watch", "cat")
    terminal.expect("WATCH")
    terminal.send(ALT_W)
    terminal.expect("side chat")
    terminal.send("why\r")
    terminal.expect(r"row 100\.")
    terminal.send("/copy\r")
    copied = base64.b64decode(terminal.expect(r"\x1b]52;c;([\w+/=]+)[\x07\x1b]")[1])
    assert copied.decode().strip() == "\n".join(f"row {number}." for number in range(1, 101))


def test_a_new_chat_forgets_the_old_one_and_still_gets_the_screen(world):
    set_program(world)
    pane = watching(world)
    ask(pane, "old question", "OLD QUESTION")
    ask(pane, "/new", "A blank chat")
    ask(pane, "new question", "NEW QUESTION")
    assert "built" in prompts(world)[1] and "old question" not in prompts(world)[1]
    ask(pane, "/back", "OLD QUESTION")
    assert not list(world.state.glob("chats/*"))


def rig_with(folder, command, **options):
    write(folder / "inputlock/config.json", {"sideChatCommand": command})
    return Rig(folder, watch=True, **options)


@pytest.mark.parametrize("command", ["/opt/llm -m big", "env KEY=secret llm", "npx -y llm"])
def test_the_title_names_the_program_and_the_empty_chat_says_that_the_screen_is_sent(
    tmp_path, command
):
    rig = rig_with(tmp_path, command)
    rig.spell("/side\r")
    title, first, *_ = rig.screen()
    assert title.startswith(f"{TITLE} llm ──")
    assert "Each question goes to llm, together with the screen" in first


def test_keys_and_commands_that_do_not_apply_are_not_offered(tmp_path):
    rig = rig_with(tmp_path, "llm", rows=50, columns=160)
    rig.press(ALT_W)
    rig.press("/help\r")
    text = "\n".join(rig.screen())
    assert "/export" in text
    needless = "Ctrl+T Ctrl+O Alt+R /edit /details /refork /model /merge /steer /unmerge"
    assert [name for name in needless.split() if name in text] == []


def test_with_no_program_set_side_says_how_to_set_one(world, tmp_path):
    rig = rig_with(tmp_path, "")
    rig.spell("/side why\r")
    assert "set sideChatCommand; see inputlock --help" in rig.banner()
    assert '{"sideChatCommand": ' in world.run(*INPUTLOCK, "--help").stdout


# ---- Merging


@pytest.mark.parametrize("command", ["/merge", "/steer", "/side merge"])
def test_no_answer_is_typed_into_a_shell(world, command):
    set_program(world)
    pane = world.pane(*INPUTLOCK, "bash", "--norc")
    pane.shows("bash-")
    assert "--force" in world.ctl("send", "true").stderr
    pane.press(ALT_W)
    ask(pane, "why", "WHY")
    ask(pane, f"{command} touch merged", "Not merged")
    pane.send(ALT_W)
    pane.lacks(TITLE)
    pane.submit("touch typed")
    until((world.project / "typed").exists, pane.text)
    assert not (world.project / "merged").exists() and "WHY" not in pane.text()


@pytest.mark.parametrize("options", [[], ["--agent", "mine"]], ids=["unnamed", "named"])
def test_no_answer_is_typed_into_the_shell_that_an_agent_has_left(world, options):
    set_program(world, agents={"mine": {"workingTitle": "busy"}})
    reports = f"printf '{WORKING[:-1]}\\\\'; read line; printf '{DONE[:-1]}\\\\'"
    agent = write(world.home / "agent", reports)
    pane = world.pane(*INPUTLOCK, *options, "bash", "--norc")
    pane.shows("bash-")
    pane.submit(f"sh {agent}")
    pane.banner_shows("WATCH")
    pane.press(ALT_W)
    ask(pane, "why", "WHY")
    world.ctl("keys", "enter")
    pane.unlocks()
    ask(pane, "/merge act on it", "Not merged")
    pane.send(ALT_W)
    pane.lacks(TITLE)
    assert "WHY" not in "".join(pane.history())
    refused = world.ctl("send", "touch made")
    assert refused.returncode == 1 and "the shell would run" in refused.stderr


def test_a_merge_goes_to_a_program_that_reports_its_state(world):
    set_program(world)
    pane, puppet = around_a_puppet(world)
    puppet.say(WORKING)
    pane.shows("/steer")
    ask(pane, "why", "WHY")
    ask(pane, "/merge act on it", "merge waits")
    assert puppet.heard() == b""
    puppet.say(DONE)
    until(lambda: puppet.heard().endswith(b"act on it\x1b[201~\r"), puppet.heard)
    assert b"WHY" in puppet.heard()
