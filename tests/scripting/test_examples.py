"""The scripts in docs/scripting.md, run as they are printed."""

import os
import re
import shlex
import signal

from harness import INPUTLOCK, PROJECT, until
from harness.agents import ALL_FIVE
from harness.model import Fail
from harness.scripts import background
from harness.world import write


def put_on_path(world, name, script):
    write(world.root / "bin" / name, script).chmod(0o755)
    world.env["PATH"] = f"{world.root / 'bin'}:{world.env['PATH']}"


def install_example(world, name):
    page = (PROJECT / "docs/scripting.md").read_text()
    (script,) = re.findall(rf"```sh\n(#!/bin/sh\n# {name}\n.*?)```", page, re.DOTALL)
    put_on_path(world, name, script)
    put_on_path(world, "inputlock", f'#!/bin/sh\nexec {shlex.join(INPUTLOCK)} "$@"')


def test_driving_three_agents(world):
    install_example(world, "review.sh")
    ALL_FIVE["pi"].set_up(world)
    world.model.on("Review the last", "LOOKS GOOD", Fail(400), ALL_FIVE["pi"].shell("git show"))
    for name in ("api", "web", "docs"):
        world.pi(options=["--name", name])
    lines = world.run("review.sh").stdout.splitlines()
    names = {result.split(",")[0]: name for name, result in (line.split(": ") for line in lines)}
    assert sorted(names) == ["done", "failed", "waits for you"]
    assert sorted(names.values()) == ["api", "docs", "web"]
    assert (world.project / f"{names['done']}.txt").read_text() == "LOOKS GOOD\n"


def test_a_notification_from_events(world):
    install_example(world, "notify.sh")
    shown = write(world.root / "shown", "")
    put_on_path(world, "notify-send", f'#!/bin/sh\necho "$2: $3" >>{shown}')
    script = background(world, "notify.sh", start_new_session=True)
    world.callback(os.killpg, script.pid, signal.SIGTERM)
    ALL_FIVE["pi"].set_up(world)
    world.model.on("a task", ALL_FIVE["pi"].shell("true"))
    world.pi(options=["--name", "api"])
    assert world.ctl("ask", "a task").returncode == 7
    until(shown.read_text)
    assert re.fullmatch(r"pi \(api\) needs you: Allow it\?.*\n", shown.read_text())
