"""A real Wrapper with no descriptors, on a clock that the test moves."""

import json
import os

import inputlock
from harness.puppet import WORKING
from harness.world import write

LETTER_S = 0.09
WORD_S = 0.35


class StillPty:
    """In place of the agent's pty."""

    pid = 0
    path = ""

    def __init__(self):
        self.echoes = True
        self.repaints = 0

    def foreground_group(self):
        return 0

    def line_discipline(self):
        return self.echoes, True

    def ask_for_repaint(self):
        self.repaints += 1


def as_bytes(data):
    return data.encode() if isinstance(data, str) else data


class Rig:
    def __init__(
        self,
        folder,
        agent="",
        watch=False,
        banner=True,
        rows=30,
        columns=100,
        with_bridge=False,
        host=inputlock.Loop,
        program="program",
        **env,
    ):
        env = {"LANG": "C.UTF-8", "TERM": "xterm-256color", "PWD": str(folder), **env}
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "PI_CODING_AGENT_DIR"):
            env[name] = str(folder)
        env["INPUTLOCK_RUNTIME_DIR"] = os.path.join(folder, "run")
        self.error_log = os.path.join(folder, "inputlock/error.log")
        self.settings = inputlock.Settings(env)
        self.loop = host(env, self.settings)
        self.loop.now = 1000.0
        size = inputlock.Size(rows, columns)
        self.display = inputlock.Display(
            size, inputlock.Painter(env), banner, inputlock.Outbox(len)
        )
        argv = [agent or program]
        command = inputlock.find_agent(argv, agent, self.settings["agents"])
        launch = inputlock.Launch(argv, command, "", watch, banner, has_bridge=with_bridge)
        self.places = self.loop.places
        self.places.own = str(folder)
        self.pty = StillPty()
        self.wrapper = inputlock.assemble(self.loop, launch, self.display, self.pty)
        self.terminal = inputlock.Screen(rows, columns)
        self.wrapper.enter()
        self.wait(4)
        self.written()

    @property
    def state(self):
        return self.wrapper.context.lock.state.name

    @property
    def activity(self):
        return self.wrapper.context.agent.reading.activity.value

    def _turn(self):
        deadline = self.wrapper.refresh()
        if self.loop.jobs.run(self.loop.now):
            return self.loop.now
        return inputlock.earliest(deadline, self.loop.jobs.deadline)

    def wait(self, seconds):
        """Wakes the wrapper only when it asked to be woken, as the loop does."""
        end = self.loop.now + seconds
        while (deadline := self._turn()) is not None and deadline <= end:
            self.loop.now = max(deadline, self.loop.now + 1e-6)
            if self.loop.now > end:
                return
        self.loop.now = end

    def say(self, data):
        self.wrapper.from_agent(as_bytes(data))
        self._turn()

    def type(self, data):
        """One read. Gives what has reached the agent."""
        self.wrapper.from_terminal(as_bytes(data))
        self._turn()
        return self.passed()

    def press(self, data):
        """The same, long after the last key, and once any key that it held is decided."""
        self.wait(1.2)
        passed = self.type(data)
        self.wait(0.6)
        return passed + self.passed()

    def spell(self, text):
        """Types at a person's pace, and gives what has reached the agent."""
        passed = b""
        for char in text:
            passed += self.type(char)
            self.wait(WORD_S if char in " \r" else LETTER_S)
        return passed + self.passed()

    def connect(self, first_line):
        """Gives the wrapper's end of a new connection to its socket."""
        pipe = inputlock.Pipe()
        pipe.note_received(json.dumps(first_line).encode() + b"\n")
        self.wrapper.services.switchboard.accept(inputlock.Link(pipe))
        self.wait(0.001)
        return pipe

    def ctl(self, action, text="", force=False):
        """Gives the reply, if it comes at once."""
        pipe = self.connect(inputlock.as_message(inputlock.ControlRequest(action, text, force)))
        return json.loads(pipe.outgoing or "null")

    def passed(self):
        data = bytes(self.wrapper.to_agent.waiting)
        self.wrapper.to_agent.waiting.clear()
        return data

    def written(self):
        data = bytes(self.wrapper.to_terminal)
        self.wrapper.to_terminal.clear()
        self.terminal.feed(data)
        return data

    def screen(self):
        self.wait(0.06)
        self.written()
        return [self.terminal.line(y).rstrip() for y in range(self.terminal.rows)]

    def banner(self):
        return self.screen()[-1].strip()


def configured(folder, agent="", **settings):
    """A wrapper with these settings, around an agent that works."""
    write(folder / "inputlock/config.json", settings)
    rig = Rig(folder, agent)
    rig.say("\x1b[?2004h" + WORKING)
    return rig
