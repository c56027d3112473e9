"""Plays a recording of harness.endings to a Rig, while a real `ctl ask` waits on that Rig."""

import itertools
import json
import os
import socket
import time

from harness import PATIENCE_S
from harness.endings_live import SIZE, Result
from harness.rig import Rig
from harness.scripts import in_background
from inputlock import ControlRequest, Places, as_message

STEP_S = 0.05
SLACK_S = 10  # by which the wrapper may be slower than it was in the recording
LONG_S = 60
PASTE_END = "\x1b[201~"


class Ask:
    """A `ctl ask` process. Its request and the reply are carried between it and the Rig."""

    def __init__(self, world, listener, rig, arguments):
        self._process = in_background(world, "ask", *arguments)
        self._connection = world.enter_context(listener.accept()[0])
        with self._connection.makefile() as lines:
            self._pipe = rig.connect(json.loads(lines.readline()))

    def has_a_reply(self):
        return bool(self._pipe.outgoing)

    def finish(self):
        """Gives the exit code, stdout and stderr."""
        if not self.has_a_reply():
            self._pipe.note_received(b"")
            return None, "", "ask never returned"
        self._connection.sendall(self._pipe.outgoing)
        printed = self._process.communicate(timeout=PATIENCE_S)
        return self._process.returncode, *printed


class Replay:
    """It has a method for each kind of event. The time of day is that of the recording."""

    def __init__(self, world, name, events, monkeypatch):
        self.results = []
        self._world = world
        self._events = events
        self._last_at = self._next_at = events[0][0]
        self._last_played = None  # by the Rig's clock
        self._typed = b""
        self._link = None  # to our code inside the agent
        self._request_ids = {}  # the Rig's, by those of the recording
        self._asking = None
        self._is_early = False
        self._rows = []  # each bottom row since the latest ask began
        self._listener = self._listen()
        monkeypatch.setenv("HOME", str(world.home))
        monkeypatch.setattr(time, "time", self._time_of_day)
        folder = world.root / "rig"
        folder.mkdir(0o700)
        places = {"HOME": str(world.home), "PWD": str(world.project)}
        self.rig = Rig(folder, name, with_bridge=name == "pi", **SIZE, **places)

    def _listen(self):
        """ctl takes this socket for the world's one wrapper."""
        self._places = Places(self._world.env)  # It holds the lock that marks the folder as in use.
        self._places.claim("wrapper")
        listener = self._world.enter_context(socket.socket(socket.AF_UNIX))
        listener.settimeout(PATIENCE_S)
        listener.bind(self._places.socket)
        listener.listen()
        return listener

    def _time_of_day(self):
        passed_s = self.rig.loop.now - self._last_played if self._last_played else 0
        return min(self._last_at + passed_s, self._next_at)

    def play(self):
        for at, kind, *details in self._events:
            self._next_at = at
            self._pass(at - self._last_at)
            getattr(self, f"_{kind}")(*details)
            self._last_at, self._last_played = at, self.rig.loop.now
            self._note_the_row()
        return self.results

    def _note_the_row(self):
        self.rig.written()
        self._rows.append(self.rig.terminal.line(SIZE["rows"] - 1).strip())

    def _pass(self, seconds):
        """In short steps, so that no row comes and goes unseen."""
        while seconds > 0:
            self.rig.wait(min(seconds, STEP_S))
            self._note_the_row()
            seconds -= STEP_S

    def _await(self, condition):
        give_up = self.rig.loop.now + SLACK_S
        while not (value := condition()) and self.rig.loop.now < give_up:
            self._pass(STEP_S)
        return value

    def _output(self, text):
        self.rig.say(text)

    def _input(self, text):
        """What the agent did next must not come before the wrapper has typed this."""
        wanted = (PASTE_END if text.endswith(PASTE_END) else text).encode()

        def is_typed():
            self._typed += self.rig.passed()
            return wanted in self._typed

        is_there = self._await(is_typed)
        assert is_there or text != "\r", "\n".join(["Enter was not pressed", *self.rig.screen()])
        self._typed = self._typed.partition(wanted)[2]

    def _create(self, path, value):
        file = self._world.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("")
        self._append(path, value)

    def _append(self, path, value):
        with open(self._world.home / path, "a") as file:
            file.write(json.dumps(value) + "\n")
        os.utime(file.name, (self._next_at, self._next_at))

    def _bridge(self, message):
        if "re" in message:
            message = {**message, "re": self._request_ids.get(message["re"], "unasked")}
        if message.get("type") == "hello":
            self._link = self.rig.connect(message)
        else:
            self._link.note_received(json.dumps(message).encode() + b"\n")

    def _request(self, path, recorded_id):
        def new_ids():
            sent = map(json.loads, self._link.outgoing.splitlines())
            ids = [each["id"] for each in sent if "id" in each and each.get("path") == path]
            return [each for each in ids if each not in self._request_ids.values()]

        if ids := self._await(new_ids):
            self._request_ids[recorded_id] = ids[0]

    def _ask(self, *arguments):
        self._rows = []
        self._asking = Ask(self._world, self._listener, self.rig, arguments)

    def _ctl(self, action, *keys):
        self.rig.connect(as_message(ControlRequest(action, keys=keys)))

    def _wait(self):
        self.rig.wait(LONG_S)
        self._is_early = self._asking.has_a_reply()

    def _collect(self):
        self._await(self._asking.has_a_reply)
        changes = [row for row, _ in itertools.groupby(self._rows)][1:]
        printed = self._asking.finish()
        self.results.append(Result(*printed, self.rig.banner(), self._is_early, changes))
