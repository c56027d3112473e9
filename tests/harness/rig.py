"""A real Wrapper with no descriptors, on a clock that the test moves."""

import os

import inputlock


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
        **env,
    ):
        env = {"LANG": "C.UTF-8", "TERM": "xterm-256color", **env}
        env.update(
            XDG_CONFIG_HOME=str(folder), PI_CODING_AGENT_DIR=str(folder), XDG_STATE_HOME=str(folder)
        )
        env["INPUTLOCK_RUNTIME_DIR"] = os.path.join(folder, f"inputlock-{os.getuid()}")
        self.loop = inputlock.Loop(env)
        self.loop.now = 1000.0
        size = inputlock.Size(rows, columns)
        self.display = inputlock.Display(size, inputlock.Painter(env), banner)
        launch = inputlock.Launch([agent or "program"], agent, watch, banner)
        pi = inputlock.Pi(self.loop, inputlock.PiCommand(launch.argv)) if with_bridge else None
        places = inputlock.Places(env)
        places.own = str(folder)
        self.wrapper = inputlock.Wrapper(
            self.loop, inputlock.Settings(env), places, launch, self.display, pi
        )
        self.terminal = inputlock.Screen(rows, columns)
        self.wrapper.enter()
        self.type("\x1b[1;1R")
        self.wait(1)
        self.written()

    @property
    def state(self):
        return self.wrapper.keyboard.lock.state.name

    @property
    def activity(self):
        return self.wrapper.reading.activity.value

    def _turn(self):
        deadline = self.wrapper.refresh()
        self.loop.jobs.run(self.loop.now)
        return deadline

    def wait(self, seconds):
        """Wakes the wrapper only when it asked to be woken, as the loop does."""
        end = self.loop.now + seconds
        while (deadline := self._turn()) is not None and deadline <= end:
            self.loop.now = max(deadline, self.loop.now + 1e-6)
        self.loop.now = end

    def say(self, data):
        self.wrapper.from_agent(data.encode() if isinstance(data, str) else data)
        self._turn()

    def type(self, data):
        """Gives what has reached the agent."""
        self.wrapper.from_terminal(data.encode() if isinstance(data, str) else data)
        self._turn()
        return self.passed()

    def press(self, data):
        """The same, as a burst of its own, and once any key that it held is decided."""
        self.wait(0.6)
        passed = self.type(data)
        self.wait(0.6)
        return passed + self.passed()

    def passed(self):
        data = bytes(self.wrapper.to_agent)
        self.wrapper.to_agent.clear()
        return data

    def written(self):
        data = bytes(self.wrapper.to_terminal)
        self.wrapper.to_terminal.clear()
        self.terminal.feed(data)
        return data

    def banner(self):
        self.wait(0.06)
        self.written()
        return self.terminal.line(self.terminal.rows - 1).strip()
