"""The scripts in docs/scripting.md and docs/agents.md, run as they are printed."""

import os
import re
import shlex
import signal

import pytest

from harness import INPUTLOCK, PROJECT, until
from harness.agents import ALL_FIVE
from harness.model import Fail
from harness.scripts import background
from harness.world import write
from inputlock import AGENTS


def put_on_path(world, name, script):
    write(world.root / "bin" / name, script).chmod(0o755)
    world.env["PATH"] = f"{world.root / 'bin'}:{world.env['PATH']}"


def install_example(world, name, page_name="scripting"):
    page = (PROJECT / f"docs/{page_name}.md").read_text()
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


@pytest.mark.parametrize(
    ("code", "words"), [(4, "still at work"), (8, "result unknown"), (9, "still at work")]
)
def test_the_review_calls_no_run_failed_that_may_have_gone_well(world, code, words):
    install_example(world, "review.sh")
    put_on_path(world, "inputlock", f"#!/bin/sh\nexit {code}")
    said = world.run("review.sh").stdout
    assert said.count(words) == 3 and "failed" not in said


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


def test_the_tiny_agent_is_locked_then_asks_and_then_is_unlocked(world):
    install_example(world, "tiny-agent.sh", "agents")
    put_on_path(world, "sleep", "#!/bin/sh\nuntil [ -e go ]; do /bin/sleep 0.05; done")
    pane = world.pane(*INPUTLOCK, "sh", world.root / "bin/tiny-agent.sh")
    pane.shows("task>")
    pane.submit("tidy up")
    pane.banner_shows("WATCH")
    pane.press("\x03")
    pane.banner_shows("Ctrl+C ignored")

    write(world.project / "go", "")
    pane.banner_shows("DIALOG")
    assert world.status()["question"] == "Save?"
    pane.press("y")
    pane.press("\r")
    pane.shows("Finished 'tidy up', and you said 'y'.")
    pane.unlocks()
    assert world.status()["outcome"] == "done"


def test_the_page_of_agents_has_the_tested_versions():
    page = (PROJECT / "docs/agents.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (\d.*?) \|", page)
    assert dict(rows) == {name: agent.tested for name, agent in AGENTS.items()}
