"""What Herdr and tmux are told, and the companion on the fake Herdr."""

import shutil
from pathlib import Path

import pytest

from harness import INPUTLOCK, installed, is_alive, program, until
from harness.herdr import Herdr
from harness.model import Call, Hold
from harness.processes import action, pid_of, server
from harness.world import write

# A tool and two events that block until the test makes a file, and a listener like Herdr's own.
BLOCKERS = """
const fs = process.getBuiltinModule("node:fs");
const file = async (name) => {
  while (!fs.existsSync(name)) await new Promise((resolve) => setTimeout(resolve, 20));
};
pi.events.on("herdr:blocked", (data) => fs.appendFileSync("bus", `${data.active} `));
pi.registerTool({ name: "ask_user_question", label: "ask", description: "ask",
  parameters: { type: "object", properties: {} },
  async execute() {
    await file("1");
    for (const active of [true, true, false]) pi.events.emit("review", { active });
    await file("2");
    return { content: [{ type: "text", text: "answered" }], details: {} };
  } });
"""


def block(world):
    world.extension("blockers", BLOCKERS)
    write(world.config, {"blocked": {"events": [{"name": "review", "label": "#[x] \x1b[2J;"}]}})
    hold = Hold()
    world.model.on("ask", Call("ask_user_question", {}), [hold, "FINISHED"])
    return hold


def test_tmux_gets_pane_options(world):
    hold, pane = block(world), world.pi()

    def published(*values):
        until(
            lambda: tuple(pane[f"@inputlock_{n}"] for n in ("state", "label", "lock")) == values,
            pane.text,
        )

    published("idle", "", "idle")
    pane.submit("ask")
    published("blocked", "question", "watch")
    (world.project / "1").touch()
    published("blocked", "##[x] ␛[2J;", "watch")
    (world.project / "2").touch()
    hold.wait()
    published("blocked", "##[x] ␛[2J;", "watch")
    hold.release()
    published("idle", "", "idle")
    pane.press("\x04")
    published("", "", "")


@pytest.mark.parametrize("mode", [[], ["-p"]], ids=["tui", "print"])
def test_herdr_gets_states_and_labels(world, mode):
    herdr, hold = Herdr(world), block(world)
    terminal = world.pty(*INPUTLOCK, installed("pi", "pi"), *mode, "ask")
    until(
        lambda: terminal.read() is not None and herdr.reported()[-1:] == ["blocked"], herdr.reported
    )
    assert herdr.calls("pane.report_metadata")[0]["state_labels"] == {"blocked": "question"}
    if not mode:
        environment = Path(f"/proc/{terminal.process.pid}/environ")
        assert b"HERDR_AGENT=pi\0" in environment.read_bytes()
    for name in "12":
        (world.project / name).touch()
    hold.release()
    terminal.expect("FINISHED")
    if not mode:
        until(lambda: terminal.read() is not None and herdr.reported()[-1] == "idle")
        terminal.send("\x04")
    assert terminal.wait() == 0
    until(lambda: herdr.calls("pane.release_agent"))

    def latest_labels():  # Each has its own connection, so Herdr orders them by number.
        return max(herdr.calls("pane.report_metadata"), key=lambda params: params["seq"])

    until(lambda: latest_labels().get("clear_state_labels"), latest_labels)
    assert (world.project / "bus").read_text() == "true false "
    numbers = [params["seq"] for params in herdr.calls("pane.report_agent")]
    assert numbers == sorted(set(numbers))


def test_processes_in_herdr(world):
    herdr = Herdr(world)
    world.env["SECRET"] = "hush"
    command = Call(
        "herdr_process", {"action": "start", "command": "echo $SECRET $HERDR_PANE_ID; sleep 99"}
    )
    command.arguments.update(readyMatch="hush", label="echo")
    world.model.on("serve", command, action("logs"), action("stop"), server("dev"), "SERVED")
    done = world.run(*INPUTLOCK, installed("pi", "pi"), "-p", "serve")
    assert done.stdout == "SERVED\n"
    opened = herdr.calls("pane.send_input")[0]["pane_id"]
    assert world.model.tool_results()[1] == f"echo (pane {opened}), running:\nhush {opened}"
    split = {
        "target_pane_id": herdr.own.id,
        "cwd": str(world.project),
        "direction": "down",
        "ratio": 0.65,
    }
    assert herdr.calls("pane.split")[0] == {**split, "focus": False}
    assert "hush" not in str(herdr.requests) and "SECRET" not in str(herdr.requests)
    until(lambda: not herdr.others())
    assert not is_alive(pid_of(world, "dev"))


def test_a_failed_start_closes_its_pane(world):
    herdr = Herdr(world)
    herdr.failing.add("pane.send_input")
    world.model.on("serve", server("dev"), action("list"))
    world.run(*INPUTLOCK, installed("pi", "pi"), "-p", "serve")
    assert world.model.tool_results() == [
        "Herdr, pane.send_input: refused",
        "No managed processes.",
    ]
    assert herdr.others() == []


def test_a_pane_that_herdr_does_not_know_means_silence(world):
    herdr = Herdr(world)
    world.env["HERDR_PANE_ID"] = "w9:p9"
    assert world.run(*INPUTLOCK, installed("pi", "pi"), "-p", "hello").stdout == "ok\n"
    assert "herdr_process" not in str(world.model.requests)
    assert {request["method"] for request in herdr.requests} == {"pane.current"}


def test_the_innermost_multiplexer_wins(world):
    Herdr(world)
    world.pane(*INPUTLOCK, "--doctor", rows=60).shows("panes      tmux")
    named_herdr = shutil.copy(program("sh"), world.root / "herdr")
    inside = world.pane(named_herdr, "-c", '"$@"; true', "-", *INPUTLOCK, "--doctor", rows=60)
    inside.shows("panes      herdr")
