"""The side chat in a Rig, around a scripted main agent and on a scripted back end."""

from unittest import mock

import inputlock
from harness.pi import ALT_W, TITLE
from harness.puppet import DONE
from harness.rig import Rig
from inputlock import Delivery, Session, Turn

MODELS = ["p/big", "p/small", "q/small-fast"]


class ScriptedBackend(inputlock.ChatBackend):
    """Keeps what it is asked. The test gives its answers."""

    program = "Script"
    can_edit = True
    keeps_its_fork = True
    can_idle_unseen = True

    def __init__(self, feature, policy, log, main):
        super().__init__(feature, policy, log)
        self._main = main
        self._chosen_model = ""
        self.asked = []
        self.is_running = False  # as if it had a process
        self.is_closed = False

    @property
    def model(self):
        return self._chosen_model or MODELS[0]

    async def start(self):
        if self._main.start_error:
            raise self._main.start_error
        self.origin = self.origin or self._main.session
        self.is_running = True

    def suspend(self):
        super().suspend()
        self.is_running = False

    async def ask(self, question, earlier):
        self.asked.append(question)
        self.earlier = list(earlier)
        self._begin()

    async def models(self):
        return MODELS

    async def use_model(self, name):
        self._chosen_model = name and inputlock.pick_model(name, MODELS)

    async def parts_for_export(self):
        return {"Fork context": [Turn("user", "the main task")]}

    async def stop(self):
        self.is_stopped = True
        self._finish()

    def close(self):
        super().close()
        self.is_closed = True


class ScriptedAgent(inputlock.MainAgent):
    """Works and rests as its pty says, and keeps the merges that it is given."""

    forks_for_a_chat = True
    is_known = True

    def __init__(self, terminal):
        super().__init__(terminal)
        self.session = Session("first")
        self.backends = []
        self.merges = []
        self.start_error = None
        self.saves_conversations = True
        self.delivery = Delivery.MERGED  # or a Refusal to raise

    def is_saved(self, session):
        return self.saves_conversations

    async def deliver(self, session, merge):
        if isinstance(self.delivery, inputlock.Refusal):
            raise self.delivery
        if self.delivery is Delivery.MERGED:
            self.merges.append(merge)
        return self.delivery

    def open_chat(self, feature, policy, log):
        self.backends.append(ScriptedBackend(feature, policy, log, self))
        return self.backends[-1]


class ChatRig(Rig):
    def __init__(self, folder, **options):
        # Over SSH a copy goes to the terminal, and no program is started for it.
        with mock.patch.dict(inputlock.AGENT_CLASSES, {options.get("agent", ""): ScriptedAgent}):
            super().__init__(folder, SSH_CONNECTION="1", **options)
        self.main = self.wrapper._observer.main
        self.say("\x1b[?2004h")

    @property
    def backend(self):
        return self.main.backends[-1]

    def text(self):
        return "\n".join(self.screen())

    def inside(self):
        """The rows between the sides of the chat's frame: what was said, and then the input."""
        return [row[1:-1].rstrip() for row in self.screen() if row.startswith("│")]

    def open(self):
        self.press(ALT_W)
        assert TITLE in self.text()

    def enter(self, line):
        assert self.press(f"{line}\r") == b""

    @property
    def log(self):
        return self.backend._log

    def stream(self, text, is_thought=False):
        self.loop.jobs.start(self.log.stream(text, is_thought))
        self.wait(0.1)

    def call(self, tool, path, result, output="", is_diff=False):
        self.log.begin_call("call", tool, {"path": path} if path else {})
        self.log.end_call("call", result, output, is_diff)
        self.wait(0.1)

    def end(self, failure=""):
        self.backend._finish(failure)
        self.wait(0.1)

    def answer(self, text):
        self.stream(text)
        self.log.finish(text)
        self.end()

    def exchange(self, question, answer):
        self.enter(question)
        self.answer(answer)

    def finish_the_run(self):
        self.say(DONE)
        self.wait(3)

    @property
    def prompts(self):
        """Those of the merges that the main agent has had."""
        return [merge.prompt for merge in self.main.merges]


def reopened(folder):
    """Another wrapper on the same conversation, with its chat open."""
    chat = ChatRig(folder)
    chat.open()
    return chat
