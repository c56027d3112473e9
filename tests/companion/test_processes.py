"""herdr_process, driven by a scripted model through real Pi in tmux."""

import json
import os
import signal

import pytest

from harness import INPUTLOCK, installed, is_alive, living, until
from harness.model import Hold
from harness.processes import action, drive, keeper_for, pid_of, server, start
from harness.rig import Rig
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import LOG_KEPT, LOG_REPLY_LIMIT, plan_process


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_start_list_logs_stop(world, version):
    world.tmux("start-server")
    world.env["ONLY_THE_CALLER_HAS"] = "a secret"
    (world.project / "sub dir#{x};").mkdir()
    command = (
        "printf '%s\\n' 'it'\\''s; #{pane_id} $HOME' "
        '"$ONLY_THE_CALLER_HAS" "$TMUX_PANE$INPUTLOCK_SOCKET"\n'
        "pwd; printf '\\033[31m10%%\\r100%%\\033[m\\n' # Local: in a comment\n"
        "echo Local: 3000; sleep 1000;"
    )
    pane = world.pi(version=version, rows=40)
    started, listed, logs, twice = drive(
        world, pane,
        start(command, label="Dev Server!", cwd="sub dir#{x};", readyMatch="Local:"),
        action("list"), action("logs", target="dev-server"), start("true", label="dev-server"),
    )  # fmt: skip
    other = world.tmux.panes()[1]
    assert started == f"Started dev-server (pane {other.id}), and it is ready."
    assert listed.split("\t")[:5] == ["dev-server", other.id, "running", "session", "bash"]
    folder = f"{world.project}/sub dir#{{x}};"
    assert logs.split("\n")[1:] == [
        "it's; #{pane_id} $HOME",
        "a secret",
        other.id,
        folder,
        "100%",
        "Local: 3000",
    ]
    assert "exists already" in twice
    assert (other["pane_height"], other["pane_active"], other["pane_title"]) == (
        "14",
        "0",
        "dev-server",
    )
    other.shows("Local: 3000")
    assert "secret" not in str(other.processes()) and "Local" not in str(other.processes())
    assert "Use herdr_process" in json.dumps(world.model.requests[0]["messages"])
    foreign, stopped, listed = drive(
        world, pane, action("stop", target=pane.id), action("stop"), action("list")
    )
    assert "no managed process" in foreign and "Stopped dev-server" in stopped
    assert listed == "No managed processes."
    until(lambda: len(world.tmux.panes()) == 1)


def test_the_wait_for_readiness_ends_by_exit_timeout_or_match(world):
    pane = world.pi(rows=60)
    died, logs, timed_out, matched, listed = drive(
        world,
        pane,
        start("echo boom; exit 3 # READY", label="dies", readyMatch="READY", direction="right"),
        action("logs", target="dies", lines=1),
        start("echo quiet; sleep 1000", readyRegex="^port \\d+$", readyTimeoutMs=1500),
        start("echo $0 port 1; echo port 80", readyRegex="^port \\d+$", shell="pane"),
        action("list"),
    )
    assert "exited with status 3. Its last lines:\nboom" in died
    assert "exited (3):\nboom" in logs
    assert "not ready: after 1500 ms" in timed_out
    assert "echo-2 (pane" in matched
    assert "starting" in listed
    world.tmux.panes()[-1].shows("[exited with status")


def test_bad_calls_are_refused_and_open_no_pane(world):
    too_long, no_folder, bad_pattern, both = drive(
        world,
        world.pi(),
        start("x" * 70_000),
        start("true", cwd="nowhere"),
        start("true", readyRegex="("),
        start("true", readyMatch="a", readyRegex="b"),
    )
    assert "at most 64 KB" in too_long
    assert "no directory" in no_folder
    assert "no regular expression" in bad_pattern
    assert "not both" in both
    assert len(world.tmux.panes()) == 1


def test_many_processes_share_one_area_and_a_missing_shell_is_reported(world):
    world.env["SHELL"] = "/no/such/shell"
    pane = world.pi(rows=40)
    results = drive(world, pane, *map(server, "abc"), start("true", shell="pane"))
    assert "/no/such/shell: command not found" in results[3]
    assert [other["pane_height"] for other in world.tmux.panes()] == ["25", "14", "14", "14", "14"]
    assert {other["pane_width"] for other in world.tmux.panes()[1:]} <= {"24", "25"}


def test_aborting_ends_the_wait(world):
    world.model.on("wait for it", start("sleep 1000", readyMatch="never"))
    pane = world.pi()
    pane.submit("wait for it")
    pane.shows("starting", "WATCH")
    pane.send(TOGGLE + "\x1b")
    pane.shows("the wait was aborted")
    pane.unlocks()


def test_stop_ends_the_whole_tree(world):
    stubborn = "trap '' HUP TERM; echo $$ >{0}.pid; touch {0}.up; sleep 1000"
    command = f'(setsid bash -c "{stubborn.format("daemon")}" &)'.replace("$$", "\\$\\$")
    command += f"; until [ -e daemon.up ]; do sleep 0.05; done; echo up; {stubborn.format('child')}"
    pane = world.pi()
    drive(world, pane, start(command, readyMatch="up"))
    pids = [pid_of(world, "daemon"), pid_of(world, "child")]
    assert living(pids) == pids
    drive(world, pane, action("stop"))
    assert not living(pids)


def test_a_reload_keeps_processes_and_a_new_session_only_the_persistent(world):
    pane = world.pi(rows=70)
    drive(world, pane, server("brief"), server("lasting", lifetime="persistent"))
    pane.submit("/reload")
    pane.shows("Reloaded")
    assert len(drive(world, pane, action("list"))[0].split("\n")) == 2
    pane.submit("/new")
    until(lambda: not is_alive(pid_of(world, "brief")))
    pane.shows("New session", "Processes (1)")
    assert is_alive(pid_of(world, "lasting"))


def test_a_persistent_process_outlives_the_wrapper_and_stays_with_its_project(world):
    pane = world.pi(rows=70)
    drive(world, pane, server("lasting", lifetime="persistent"), server("brief"))
    os.kill(int(world.status(pane)["id"]), signal.SIGKILL)
    until(lambda: not is_alive(pid_of(world, "brief")))
    assert is_alive(pid_of(world, "lasting"))
    elsewhere = world.pi(cwd=world.home)
    assert drive(world, elsewhere, action("list")) == ["No managed processes."]
    pane = world.pi()
    pane.shows("● lasting")
    assert "Stopped lasting" in drive(world, pane, action("stop", target="lasting"))[0]
    assert not is_alive(pid_of(world, "lasting"))


def test_the_list_works_in_watch_and_keeps_its_keys(world):
    hold = Hold("word{} ")
    world.model.on("serve", server("one"), server("two"), [hold, "FINISHED"])
    pane = world.pi(rows=70)
    pane.submit("serve")
    pane.shows("Processes (2)", "word2")
    pane.send("\x1b[C\x1b[Bs")
    pane.shows("Stop two")
    pane.send("\x1b[27us")
    pane.shows("Stop two")
    assert is_alive(pid_of(world, "two"))
    pane.press("y")
    pane.lacks("two  running")
    assert [is_alive(pid_of(world, name)) for name in ("one", "two")] == [True, False]
    pane.send(TOGGLE + "\x1b[27u\x1b[27u")
    pane.shows("Processes (1) · →")
    pane.press("\x1b[Cs\x1b[121u")
    pane.send("nc\x1b[D\x1b[Cs")
    pane.shows("syncs", "● one")
    hold.release()
    pane.shows("FINISHED")
    world.tmux("kill-pane", "-t", world.tmux.panes()[1].id)
    pane.lacks("Processes")
    assert not is_alive(pid_of(world, "one"))


@pytest.mark.parametrize("mode", [["-p"], ["--mode", "json"], ["--mode", "rpc"]], ids=" ".join)
def test_with_no_terminal(world, mode):
    host = world.pane("sleep", "1000")
    world.env.update(TMUX=f"{world.tmux.socket},0,0", TMUX_PANE=host.id)
    world.model.on("serve", server("dev"), action("logs"), "SERVED")
    command = [*INPUTLOCK, installed("pi", "pi"), *mode]
    if "rpc" in mode:
        talk = """echo '{"type":"prompt","message":"serve"}'; """
        talk += "until grep -q SERVED out; do sleep 0.1; done"
        done = world.run("sh", "-c", f'touch out; ({talk}) | "$@" >out; cat out', "-", *command)
    else:
        done = world.run(*command, "serve")
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        done.stdout == "SERVED\n"
        if mode == ["-p"]
        else all(map(json.loads, done.stdout.splitlines()))
    )
    assert world.model.tool_results()[1].endswith("running:\nup")
    until(
        lambda: (
            not is_alive(pid_of(world, "dev"))
            and not world.leftovers()
            and len(world.tmux.panes()) == 1
        )
    )


@pytest.mark.parametrize(
    ("settings", "in_tmux", "has_tool"),
    [({}, False, False), ({"process": {"backend": "off"}}, True, False)]
    + [({"runtime": {"injectSystemPrompt": False}}, True, True)],
)
def test_when_the_companion_is_silent(world, settings, in_tmux, has_tool):
    write(world.config, settings)
    command = [*INPUTLOCK, installed("pi", "pi"), "hello"]
    (world.pane if in_tmux else world.pty)(*command)
    (request,) = until(lambda: world.model.requests)
    assert "herdr_process" not in json.dumps(request["messages"])
    assert ("herdr_process" in json.dumps(request["tools"])) == has_tool


def test_logs_are_plain_and_bounded():
    log = keeper_for("^ready 你$")
    for _ in range(100):
        log.feed(b"\x1b[1mnoise\x1b[m \x07" * 5000 + b"\r\n")
    for byte in "\x1b[32mready\x1b[0m 你\r\n".encode():
        assert not log.state.is_ready or byte in b"\r\n"
        log.feed(bytes([byte]))
    assert log.state.is_ready and log.tail(1) == "ready 你"
    assert len(log.tail(2000).encode()) <= LOG_REPLY_LIMIT and "\x1b" not in log.tail(2000)
    assert len(log._output) <= 2 * LOG_KEPT


@pytest.mark.parametrize("name", ["direction", "ratio", "shell", "readyTimeoutMs", "readyMatch"])
def test_a_null_counts_as_left_out(tmp_path, name):
    settings = Rig(tmp_path).settings

    def plan(**more):
        planned = plan_process({"command": "make", **more}, settings, str(tmp_path), set())
        return planned._replace(started=0)

    assert plan(**{name: None}) == plan()
    assert plan(ratio=0.5).is_place_stated and not plan().is_place_stated
