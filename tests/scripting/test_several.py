"""ctl among several wrappers: names, `wait --any`, `events` and `focus`."""

import base64
import json
import re
from pathlib import Path

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.puppet import BLOCKED, DONE, WORKING
from harness.scripts import background, wrapped

CTL = [*INPUTLOCK, "ctl"]


def named(world, name, *options):
    return wrapped(world, name, "--name", name, *options)


def reports(world, puppet, pane, report, activity):
    puppet.say(report)
    until(lambda: world.status(pane)["activity"] == activity, pane.text)


def listening(world, *arguments, **options):
    process = background(world, *CTL, *arguments, **options)
    until((world.sockets / f"watcher-{process.pid}/socket").exists)
    return process


def test_a_target_is_a_name_or_the_only_agent_of_its_kind(world):
    named(world, "api", "--agent", "codex")
    named(world, "web", "--agent", "codex")
    named(world, "docs", "--agent", "gemini")

    def found(target):
        reply = json.loads(world.ctl("--target", target, "--json", "status").stdout)
        return reply.get("name") or reply["code"]

    targets = {"web": "web", "gemini": "docs", "codex": 3, "claude": 3}
    assert {target: found(target) for target in targets} == targets
    assert re.search(r"(?m)^\d+ +idle +idle +\d+s +- +api +codex ", world.ctl("list").stdout)


@pytest.mark.parametrize("name", ["12", "%3", "two\nlines"])
def test_a_name_that_could_be_mistaken_is_refused(world, name):
    done = world.run(*INPUTLOCK, "--name", name, "true")
    assert done.returncode == 2
    assert "--name must be" in done.stderr


def test_wait_any_returns_the_first_to_finish_or_to_block(world):
    slow = named(world, "slow")
    quick = named(world, "quick")
    named(world, "resting")
    reports(world, *slow, WORKING, "working")
    reports(world, *quick, WORKING, "working")
    waiting = listening(world, "--json", "wait", "--any")
    hands_off(1)
    assert waiting.poll() is None
    quick[0].say(DONE)
    first = json.loads(waiting.communicate()[0])
    assert (first["name"], first["outcome"]) == ("quick", "done")
    reports(world, *slow, BLOCKED, "blocked")
    assert "\tslow\t-\twatch\tblocked\t" in world.ctl("wait", "--any").stdout


def test_wait_any_gives_each_sent_prompts_result_once(world):
    for name in ("a", "b"):
        puppet, pane = named(world, name)
        assert world.ctl("--target", name, "send", "--force", "a task").returncode == 0
        reports(world, puppet, pane, WORKING, "working")
        reports(world, puppet, pane, DONE, "idle")
    results = [world.ctl("wait", "--any").stdout.split("\t")[1] for _ in range(2)]
    assert sorted(results) == ["a", "b"]
    assert world.ctl("wait", "--any", "--timeout", "0.5").returncode == 4


def wake_ups(pid):
    counts = re.findall(r"ctxt_switches:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return sum(map(int, counts))


def test_events_follows_a_later_wrapper_to_its_end_and_does_not_poll(world):
    output = world.root / "events"
    with output.open("w") as file:
        events = listening(world, "events", stdout=file)

    def told():
        return [line.split("\t")[1:] for line in output.read_text().splitlines()]

    def sleeps():
        before = wake_ups(events.pid)
        hands_off(1.5)
        return wake_ups(events.pid) == before

    puppet, pane = named(world, "late")
    until(told)
    question = base64.b64encode(b"Run\tit?\n").decode()
    reports(world, puppet, pane, WORKING, "working")
    reports(world, puppet, pane, f"\x1b]7501;state=blocked:msg={question}\x07", "blocked")
    reports(world, puppet, pane, "\x1b]7501;state=error\x07", "idle")
    until(sleeps)
    world.tmux("kill-pane", "-t", pane.id)
    until(lambda: told()[-1][2] == "ended", told)
    assert told()[-5:] == [
        ["late", "-", "idle", "idle", "-", "-"],
        ["late", "-", "watch", "working", "-", "-"],
        ["late", "-", "watch", "blocked", "-", "Run it?"],
        ["late", "-", "idle", "idle", "error", "-"],
        ["late", "-", "ended", "-", "error", "-"],
    ]


def test_focus_goes_to_the_target_or_to_the_one_blocked_longest(world):
    recent = named(world, "recent")
    longest = named(world, "longest")
    _, resting = named(world, "resting", "--agent", "gemini")
    for _, pane in (recent, longest):
        world.tmux("join-pane", "-d", "-s", pane.id, "-t", resting.id)
    assert world.ctl("focus").stderr == "inputlock: no agent is waiting for you\n"
    reports(world, *longest, BLOCKED, "blocked")
    reports(world, *recent, BLOCKED, "blocked")
    world.ctl("--target", "longest", "toggle")
    assert world.ctl("focus").returncode == 0
    assert longest[1]["pane_active"] == "1"
    assert world.ctl("--target", "resting", "focus").returncode == 0
    assert resting["pane_active"] == "1"
    until(lambda: resting["@inputlock_agent"] == "gemini")
