"""Folders that vanish under a running wrapper, and folders that only seem abandoned."""

import json
import shutil

import pytest

from harness import INPUTLOCK, is_alive, until, wrapper_ids
from harness.model import Hold
from harness.pi import ALT_W, TITLE, ask, saved
from harness.processes import action, drive, pid_of, server
from harness.puppet import Puppet


def clean(world):
    """In one step, since a wrapper that wakes makes its folder again."""
    shutil.rmtree(world.sockets.rename(world.root / "removed"))


def wrapped_puppet(world):
    puppet = Puppet(world)
    pane = world.pane(*INPUTLOCK, *puppet.argv)
    puppet.say("READY")
    pane.shows("READY")
    return pane


def listed(world):
    return [wrapper["id"] for wrapper in json.loads(world.ctl("list", "--json").stdout)]


def test_ctl_finds_an_idle_wrapper_again_after_a_key(world):
    pane = wrapped_puppet(world)
    before = until(lambda: listed(world))
    for _ in range(2):
        clean(world)
        pane.press("x")
        until(lambda: listed(world) == before)
    assert world.sockets.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_after_a_new_session_the_lock_and_the_side_chat_still_work(world, version):
    hold = Hold()
    world.model.on("long task", [hold])
    world.model.on("side question", "SIDE ANSWER")
    pane = world.pi(version=version)
    pane.send("/new")
    pane.shows("/new")
    clean(world)
    pane.send("\r")
    pane.shows("New session")
    pane.submit("long task")
    pane.banner_shows("WATCH")
    hold.release()
    pane.unlocks()
    pane.submit("/btw side question")
    pane.shows(TITLE, "SIDE ANSWER")
    assert "side question" not in saved(world)


def test_an_open_chat_still_exports_and_answers(world):
    world.model.on("main question", "MAIN ANSWER")
    world.model.on("first question", "FIRST ANSWER")
    world.model.on("second question", "SECOND ANSWER")
    pane = world.pi()
    pane.submit("main question")
    pane.shows("MAIN ANSWER")
    pane.press(ALT_W)
    ask(pane, "first question", "FIRST ANSWER")
    clean(world)
    pane.press("/export\r")
    pane.shows("exported to")
    (export,) = world.project.glob(".agents/eval/*.md")
    assert "MAIN ANSWER" in export.read_text()
    assert "FIRST ANSWER" in export.read_text()
    ask(pane, "second question", "SECOND ANSWER")
    assert "FIRST ANSWER" in json.dumps(world.model.asked("second question"))


def test_a_keeper_is_found_again_by_the_next_pi(world):
    first = world.pi(rows=60)
    drive(world, first, server("lasting", lifetime="persistent"))
    clean(world)
    assert "it is ready" in drive(world, first, server("brief"))[0]
    first.press("\x04")
    first.shows("[exit 0]")
    until(lambda: list(world.sockets.glob("process-*/socket")))
    logs, _ = drive(world, world.pi(), action("logs", target="lasting"), action("stop"))
    assert logs.endswith("running:\nup")
    assert not is_alive(pid_of(world, "lasting"))


def test_life_is_judged_by_the_lock_and_not_by_the_pid_in_the_name(world):
    """From another PID namespace, a live wrapper's pid names nothing, and a dead one's may."""
    wrapped_puppet(world)
    (pid,) = until(lambda: wrapper_ids(world.env))
    foreign = (world.sockets / f"wrapper-{pid}").rename(world.sockets / "wrapper-4194305")
    abandoned = world.sockets / "wrapper-1"
    abandoned.mkdir(0o700)
    assert listed(world)
    assert (foreign / "socket").exists()
    assert not abandoned.exists()


def test_a_deleted_working_directory_is_called_that(world):
    folder = world.root / "doomed"
    folder.mkdir()
    pane = world.pi(cwd=folder)
    folder.rmdir()
    pane.submit("/herdr-worktree cleanup")
    pane.shows(f"{folder} no longer exists")


def test_the_doctor_names_a_deleted_working_directory(world):
    done = world.run("sh", "-c", 'rmdir "$PWD"; exec "$@"', "-", *INPUTLOCK, "--doctor")
    assert "PROBLEM: cannot read the working directory: No such" in done.stdout
    assert (done.returncode, done.stderr) == (1, "")
