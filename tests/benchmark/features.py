"""The other features, through the interface that people use, at one size and at ten times that."""

import sys
from statistics import median

from benchmark.peers import command, echoing, launchers, ready, under
from benchmark.probes import judged, listed, seconds_until, timed
from benchmark.workloads import as_paste, repeated
from harness import hands_off, until, wrapper_ids
from harness.agents import ALL_FIVE, started
from harness.model import Call, Hold
from harness.scripts import in_background
from harness.world import World, write

RUNS = 5


def paste():
    for size in (500_000, 5_000_000):
        data = as_paste(repeated("a pasted line of text, and its end: 0123456789...\r", size))
        script = f"stty raw -echo; printf READY; head -c {len(data)} >/dev/null; printf END; cat"
        ms = {}
        with World() as world:
            for peer in ("pty", "inputlock"):
                terminal = ready(world, under(world, peer, ["sh", "-c", script]))
                ms[peer] = seconds_until(terminal, b"END", data) * 1e3
        yield f"{size / 1e6:g} MB to an idle agent, ms: {listed(ms)}"


def seconds_to_stream_and_read(world, megabytes):
    """Each is a whole tool call, from one request of the model's to the next."""
    line = "a line of a log " * 6
    start = {
        "action": "start",
        "command": f"yes '{line}' | head -c {megabytes}000000; echo; echo OVER; sleep 999",
        "readyMatch": "OVER",
        "readyTimeoutMs": 600_000,
    }
    read = {"action": "logs", "lines": 2000}
    world.model.on("serve", Call("herdr_process", start), Call("herdr_process", read))
    world.pi().submit("serve")
    until(lambda: len(world.model.times) == 3, timeout=600)
    assert world.model.tool_results()[1].endswith("OVER")
    began_at, streamed_at, read_at = world.model.times
    return streamed_at - began_at, read_at - streamed_at


def logs():
    for megabytes in (10, 100):
        with World() as world:
            stream_s, read_s = seconds_to_stream_and_read(world, megabytes)
        yield f"after a stream of {megabytes} MB in {stream_s:.1f} s: {read_s * 1e3:.0f} ms"


def worktree_of(world, count):
    for number in range(count):
        write(world.project / f"folder{number // 50}/file{number}.txt", f"{number}\n")
    world.git("init", "-b", "main")
    world.git("config", "gc.auto", "0")
    world.git("add", ".")
    world.git("commit", "-m", "first")
    path = world.root / "linked"
    world.git("worktree", "add", "-b", "feature", path)
    return path


def removal():
    for count in (1000, 10_000):
        with World() as world:
            path = worktree_of(world, count)
            pane = world.pi(cwd=path)
            pane.submit("/herdr-worktree cleanup")
            ms = timed(pane.shows, "Remove this worktree?") * 1e3
            git_ms = timed(world.git, "status", "--porcelain", cwd=path) * 1e3
        yield f"{count} files, from Enter to the question: {ms:.0f} ms; git status {git_ms:.0f} ms"


def removal_with_strays():
    reset_away = "git commit -q --allow-empty -m $n; git reset -q HEAD~"
    for count in (20, 200):
        with World() as world:
            path = worktree_of(world, 1)
            script = f"for n in $(seq {count}); do {reset_away}; done"
            world.run("sh", "-ec", script, cwd=path, check=True)
            pane = world.pi(cwd=path)
            pane.submit("/herdr-worktree cleanup")
            ms = {"question": timed(pane.shows, "Remove this worktree?") * 1e3}
            pane.press("\r")
            ms["removal"] = timed(until, lambda path=path: not path.exists()) * 1e3
        yield f"{count} commits on no branch, ms: {listed(ms)}"


def median_ms(world, *argv):
    # With a timeout, subprocess would poll for the end, and so round the time up.
    return median(timed(world.run, *argv, timeout=None, check=True) for _ in range(RUNS)) * 1e3


def ctl_status():
    with World() as world:
        terminals = []
        for count in (2, 20):
            while len(terminals) < count:
                terminals.append(world.pty(*command(world), *echoing()))
                seconds_until(terminals[-1], b"READY")
            target = ["--target", terminals[0].process.pid]
            ms = {"Python alone": median_ms(world, sys.executable, "-c", "")}
            for way, wrapper in launchers(world).items():
                ms[f"{way} status"] = median_ms(world, *wrapper, "ctl", *target, "status")
                ms[f"{way} list"] = median_ms(world, *wrapper, "ctl", "list")
            yield f"{count} wrappers, ms: {listed(ms)}"


def ctl_ask():
    with World() as world:
        world.set_up_pi(model={"contextWindow": 100_000_000})
        world.pi()
        (wrapper,) = wrapper_ids(world.env)
        ctl = [*command(world), "ctl", "--target", wrapper]
        world.run(*ctl, "ask", "Pi's first run is slower", check=True)
        for kilobytes in (10, 100):
            prompt = f"answer with {kilobytes} KB"
            answer = repeated("some more words " * 5 + "\n\n", kilobytes * 1000) + "END"
            world.model.on(prompt, answer)
            hands_off()
            ms = {"ask": timed(world.run, *ctl, "ask", prompt, timeout=None, check=True) * 1e3}
            ms["read"] = median_ms(world, *ctl, "read")
            assert world.run(*ctl, "read").stdout.strip() == answer
            yield f"an answer of {kilobytes} KB from Pi, ms: {listed(ms)}"


RECORDS = {
    "claude": ".claude/projects/*/*.jsonl",
    "codex": ".codex/sessions/*/*/*/*.jsonl",
    "gemini": ".gemini/tmp/*/chats/*.jsonl",
}


def ms_from_the_end_of_a_run(world, prompt):
    """From the model's last word until `ask` has ended."""
    hold = Hold(every=1)
    world.model.on(prompt, ["Begun. ", hold, "The end."])
    asking = in_background(world, "ask", prompt)
    hold.wait()
    hands_off(1)
    hold.release()
    ms = timed(asking.communicate) * 1e3
    assert asking.returncode == 0
    return ms


def ask_after_a_run():
    for name in ALL_FIVE:
        with World() as world:
            started(world, name)
            ms = {}
            for size in ("a new", "a 50 MB") if name in RECORDS else ("a new",):
                runs = (ms_from_the_end_of_a_run(world, f"{size} task {n}.") for n in range(RUNS))
                ms[f"{size} record"] = median(runs)
                for path in world.home.glob(RECORDS.get(name, "none")):
                    with open(path, "a") as record:
                        record.write(f'{{"type": "filler", "text": "{"x" * 5000}"}}\n' * 10_000)
        yield judged(f"{name}, ms: {listed(ms)}", "300", max(ms.values()) < 300)


ROWS = [paste, logs, removal, removal_with_strays, ctl_status, ctl_ask, ask_after_a_run]
