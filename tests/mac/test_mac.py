"""What differs on a Mac, on WSL and after an upgrade of Python."""

import os
import shlex
import sys

import pytest

from harness import INPUTLOCK, MODULE, is_alive, until
from harness.agents import ALL_FIVE, await_prompt
from harness.model import Hold
from harness.processes import action, drive, pid_of, start
from harness.puppet import WORKING, Puppet
from harness.rig import Rig
from harness.world import write
from inputlock import SCHEMA, Places, Refusal, WrittenFiles, find_agent

APPLES = {
    "SDKROOT": "/Library/Developer/CommandLineTools/SDKs/MacOSX.sdk",
    "CPATH": "/usr/local/include",
    "LIBRARY_PATH": "/usr/local/lib",
}


def linked_python(folder):
    folder.mkdir(parents=True)
    (folder / "python3").symlink_to(os.path.realpath(sys.executable))
    return folder / "python3"


def inputlock_after(prelude):
    run = f"import runpy, sys; sys.argv[0] = {str(MODULE)!r}; runpy.run_path(sys.argv[0], {{}}, "
    return [sys.executable, "-c", f"{prelude}\n{run}'__main__')"]


@pytest.mark.parametrize(
    ("line", "agent"),
    [
        ("caffeinate -i gemini", "gemini"),
        ("caffeinate -u gemini", "gemini"),
        ("caffeinate -dims -t 3600 -w 17 npx -y @google/gemini-cli", "gemini"),
        ("arch -arm64 /opt/bin/claude", "claude"),
        ("nice -n 10 timeout -s INT 1.5h env -u pi A=b codex", "codex"),
        ("time -p pi", "pi"),
        ("systemd-inhibit --why claude opencode", "opencode"),
        ("caffeinate -i make claude", ""),
        ("caffeinate -i ssh claude", ""),
        ("caffeinate -t 5", ""),
    ],
)
def test_an_agent_is_found_behind_programs_that_only_start_it(line, agent):
    assert find_agent(shlex.split(line), "", {}).name == agent


def test_a_remote_agent_behind_a_launcher_is_out_of_reach():
    assert find_agent("caffeinate -i ssh -t box pi".split(), "pi", {}).is_out_of_reach


@pytest.mark.parametrize("folder", ["Developer/usr/bin", "homebrew/bin"])
def test_the_agent_does_not_get_what_apples_python_adds(world, folder):
    python = linked_python(world.root / folder)
    environment = {**world.env, **APPLES, "CPATH": "/mine"}
    lines = world.run(python, MODULE, "env", env=environment).stdout.split()
    kept = {line.partition("=")[0] for line in lines} & set(APPLES)
    assert kept == ({"CPATH"} if "Developer" in folder else set(APPLES))


def test_a_command_that_runs_untouched_keeps_its_descriptors(world):
    inherits = inputlock_after("import os; os.dup2(1, 600)")
    done = world.run(*inherits, sys.executable, "-c", "import os; os.write(600, b'kept')")
    assert done.stdout == "kept", done.stderr


def test_the_installed_command_outlives_the_python_that_wrote_it(world):
    old = linked_python(world.root / "python@3.old/bin")
    world.run(old, MODULE, "--install", env={**world.env, "PATH": str(old.parent)}, check=True)
    old.unlink()
    assert world.run(world.home / ".local/bin/inputlock", "echo", "runs").stdout == "runs\n"


@pytest.mark.parametrize("folder", ["plain", "Application Support", "it's $HOME"])
def test_the_installed_command_does_not_take_a_python3_that_is_too_old(world, folder):
    python = linked_python(world.root / folder)
    write(world.root / "bin/python3", "#!/bin/sh\nexit 1").chmod(0o755)
    world.env["PATH"] = f"{world.root / 'bin'}:{world.env['PATH']}"
    world.run(python, MODULE, "--install", check=True)
    command = world.home / ".local/bin/inputlock"
    assert world.run(command, "echo", "it  runs").stdout == "it  runs\n"
    world.run(command, "--uninstall", check=True)
    assert not command.exists()


def test_stop_ends_an_orphan_with_no_subreaper(world):
    site = write(world.root / "site/ctypes.py", "raise ImportError").parent
    world.env["PYTHONPATH"] = os.pathsep.join([str(site), world.env.get("PYTHONPATH", str(site))])
    pane = world.pi()
    orphan = "(nohup sleep 1000 >/dev/null 2>&1 & echo $! >orphan.pid)"
    drive(world, pane, start(f"{orphan}; echo up; exec sleep 1000", readyMatch="up"))
    assert is_alive(pid_of(world, "orphan"))
    drive(world, pane, action("stop"))
    until(lambda: not is_alive(pid_of(world, "orphan")))


def test_a_wrapper_listens_where_a_ctl_with_no_variables_looks(world):
    """Those folders are shared with the user's own wrappers, so the test does not open them."""
    looked_in = Places({})._roots
    assert Places({"TMPDIR": str(world.root)})._roots[0] in looked_in
    assert Places({"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"})._roots[0] in looked_in


def test_a_users_pattern_works_with_no_cpu_timer(world):
    wsl = """
import signal
def setitimer(which, seconds, real=signal.setitimer):
    if which != signal.ITIMER_REAL:
        raise signal.ItimerError(22, "Invalid argument")
    return real(which, seconds)
signal.setitimer = setitimer
"""
    write(world.config, {"agents": {"mine": {"workingScreen": "thinking"}}})
    puppet = Puppet(world)
    pane = world.pane(*inputlock_after(wsl), "--agent", "mine", *puppet.argv)
    puppet.say("thinking")
    pane.banner_shows("WATCH")


def test_names_that_are_one_file_on_a_mac_overlap():
    written = WrittenFiles()
    written.note_call("write", {"path": "Caf\u00e9/README.md"}, "/p")
    for path in ("cafe\u0301/readme.md", "CAF\u00c9/*.MD"):
        touched = written.touched_by("bash", {"command": f"rm {path}"}, "/p")
        assert touched == ["Caf\u00e9/README.md"]


def test_settings_take_words_and_numbers_as_people_write_them(world):
    write(world.config, {"lockMode": " Interrupts ", "relockAfterMs": 30000.0})
    report = world.run(*INPUTLOCK, "--doctor").stdout
    assert 'lockMode = "interrupts"' in report and "relockAfterMs = 30000 " in report
    assert "PROBLEM" not in report
    with pytest.raises(Refusal, match="whole number"):
        SCHEMA["relockAfterMs"].check(0.5)


@pytest.mark.agents
def test_gemini_behind_a_launcher_and_without_true_colour(world):
    hold = Hold()
    world.model.on("long task", [hold, "FINISHED"])
    plain = "env -u COLORTERM -u TMUX -u TERM_PROGRAM TERM=xterm-256color nice -n 1".split()
    pane = world.pane(*INPUTLOCK, *plain, *ALL_FIVE["gemini"].command(world))
    await_prompt(pane, "gemini")
    assert "▀▀▀" not in pane.text()
    pane.press("\x1b")  # It ends the sentence by which the test saw that Gemini listens.
    assert world.ctl("send", "long task").returncode == 0, pane.text()
    pane.banner_shows("WATCH")
    hold.release()
    pane.shows("FINISHED")
    pane.unlocks()


@pytest.mark.parametrize(("bullet", "passed"), [("●", b"x"), ("⏺", b"x"), ("o", b"")])
def test_claudes_bullet_on_a_mac_shows_a_free_prompt_too(tmp_path, bullet, passed):
    rig = Rig(tmp_path, "claude")
    rule = "─" * 40
    rig.say(f"{WORKING}{rule}\r\n❯\r\n{rule}\r\n  manual mode\r\n  {bullet} main")
    assert rig.press("x") == passed


def test_the_first_notice_names_a_way_to_the_chat_that_needs_no_alt(world):
    world.pane(*INPUTLOCK, "--agent", "claude", "cat").banner_shows("Alt+W or /side")
