"""Herdr for a test: the fake, or the real one that `tests/run --herdr PATH` names.

Tests reach either through its socket alone. A relay in front of it records what the product asks,
checks both sides against Herdr's schema, and refuses the requests that a test wants to fail.
"""

import functools
import json
import os
import shlex
import socket
import time

import jsonschema

from harness import INPUTLOCK, PATIENCE_S, PROJECT, installed, until
from harness.fake_herdr import COLUMNS, ROWS, SIGNAL_GRACE_S, FakeServer, LineServer
from harness.terminals import Pane, Pty
from harness.world import write

SCHEMA_FILE = PROJECT.parent / "shared/facts/herdr-api.schema.json"
REAL_CONFIG = f"""
onboarding = false
[update]
version_check = false
manifest_check = false
[server]
headless_cols = {COLUMNS}
headless_rows = {ROWS}
"""


@functools.cache
def validator(kind):
    """The schema is Herdr's own file, so it is used where it lies beside the project."""
    if not SCHEMA_FILE.exists():
        return jsonschema.Draft202012Validator({"type": "object", "required": ["id"]})
    schemas = json.loads(SCHEMA_FILE.read_text())["schemas"]
    return jsonschema.Draft202012Validator({"schemas": schemas, "$ref": f"#/schemas/{kind}"})


class RealServer:
    """Herdr's binary, started as Herdr's own tests/api_ping.rs starts it, in the test's home."""

    def __init__(self, world, path, binary):
        self._world = world
        self._binary = binary
        write(world.home / ".config/herdr/config.toml", REAL_CONFIG)
        env = {**world.env, "HERDR_SOCKET_PATH": str(path)}
        self._terminal = Pty([binary, "server"], env, world.project)

        def listens():
            self._terminal.read()
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(path)) == 0

        try:
            until(listens, lambda: f"Herdr's socket\n{bytes(self._terminal.output)}")
        except AssertionError:
            self.close()
            raise

    def install_pi_integration(self):
        (self._world.pi_folder / "extensions").mkdir(exist_ok=True)
        done = self._world.run(self._binary, "integration", "install", "pi")
        assert done.returncode == 0, done.stderr

    def close(self):
        self._terminal.process.terminate()
        self._terminal.close()


class Herdr:
    """A server with one pane, `own`. What the world starts later believes that it runs there."""

    def __init__(self, world):
        self.env = world.env
        self.requests = []
        self.failing = set()  # the methods that are refused
        self.freezes = []  # the panes whose closing held Herdr up until it sent SIGKILL
        self._world = world
        self._violations = []
        public = world.root / "herdr.sock"
        if binary := os.environ.get("REAL_HERDR"):
            self._server = RealServer(world, public, binary)
        else:
            self._server = FakeServer(world, public)
        # Herdr tells each pane the path that it listens on, so the relay takes that path over.
        self._socket = public.rename(world.root / "herdr-behind.sock")
        self._relay = LineServer(public, self._pass_on)
        world.callback(self._close)
        created = self.call("workspace.create", cwd=str(world.project), focus=True)
        self.own = HerdrPane(self, created["root_pane"]["pane_id"])
        world.env.update(HERDR_ENV="1", HERDR_SOCKET_PATH=str(public), HERDR_PANE_ID=self.own.id)

    def install_pi_integration(self):
        self._server.install_pi_integration()

    def call(self, method, **params):
        """A request of the test's own, which is not recorded."""
        reply = self.ask(method, **params)
        assert "result" in reply, reply
        return reply["result"]

    def ask(self, method, **params):
        """The same, where an error is an answer too."""
        return self._exchange({"id": "test", "method": method, "params": params})

    def calls(self, method):
        return [request["params"] for request in list(self.requests) if request["method"] == method]

    def reported(self):
        return [params["state"] for params in self.calls("pane.report_agent")]

    def panes(self):
        return [HerdrPane(self, pane["pane_id"]) for pane in self.call("pane.list")["panes"]]

    def others(self):
        return [pane for pane in self.panes() if pane.id != self.own.id]

    def split(self, cwd=None):
        cwd = str(cwd or self._world.project)
        opened = self.call("pane.split", target_pane_id=self.own.id, direction="down", cwd=cwd)
        return HerdrPane(self, opened["pane"]["pane_id"])

    def pi(self, pane=None):
        """Wrapped Pi, started from the pane's shell and ready for a prompt."""
        pane = pane or self.own
        pane.run(*INPUTLOCK, installed("pi", "pi"))
        pane.shows("0.0%/")
        until(lambda: self._world.has_bridge(pane), pane.text)
        pane.becomes("idle")
        return pane

    def _exchange(self, request):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2 * PATIENCE_S)
            connection.connect(str(self._socket))
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as stream:
                return json.loads(stream.readline())

    def _pass_on(self, request):
        self._check("request", request)
        began = time.monotonic()
        if request["method"] in self.failing:
            reply = {"id": request["id"], "error": {"code": "internal_error", "message": "refused"}}
        else:
            reply = self._exchange(request)
        if request["method"] == "pane.close" and time.monotonic() - began >= 2 * SIGNAL_GRACE_S:
            self.freezes.append(request["params"]["pane_id"])
        self._check("error_response" if "error" in reply else "success_response", reply)
        if reply.get("error", {}).get("code") == "not_in_the_fake":
            self._violations.append(f"the fake does not know {request['method']}")
        self.requests.append(request)
        return reply

    def _check(self, kind, message):
        self._violations += [error.message[:300] for error in validator(kind).iter_errors(message)]

    def _close(self):
        try:
            for pane in self.panes():
                self.ask("pane.close", pane_id=pane.id)
        finally:
            self._relay.close()
            self._server.close()
        assert self._violations == []


class HerdrPane(Pane):
    """A pane that is read and typed into through Herdr's socket."""

    def __init__(self, herdr, pane_id):
        self.id = pane_id
        self.env = herdr.env
        self._herdr = herdr
        self._last_sent = b"", 0.0

    def lines(self):
        reply = self._herdr.ask("pane.read", pane_id=self.id, source="visible")
        return reply["result"]["read"]["text"].split("\n") if "result" in reply else []

    def send(self, data):
        data = data.encode() if isinstance(data, str) else data
        self._herdr.call("pane.send_text", pane_id=self.id, text=data.decode())
        self._last_sent = data, time.monotonic()

    def pid(self):
        return self._herdr.call("pane.process_info", pane_id=self.id)["process_info"]["shell_pid"]

    def run(self, *argv):
        """Types a command at the pane's shell."""
        line = shlex.join(map(str, argv))
        self._herdr.call("pane.send_input", pane_id=self.id, text=line, keys=["Enter"])

    def close(self):
        self._herdr.call("pane.close", pane_id=self.id)

    def info(self):
        return self._herdr.call("pane.get", pane_id=self.id)["pane"]

    def status(self):
        return plain_status(self.info())

    def becomes(self, status):
        until(lambda: self.status() == status, lambda: f"{status}: {self.info()}\n{self.text()}")

    def prompt(self, text):
        """Sends a prompt as a script does, waits for the agent, and gives its status."""
        wait = {"timeout_ms": PATIENCE_S * 1000}
        prompted = self._herdr.call("agent.prompt", target=self.id, text=text, wait=wait)
        return plain_status(prompted["agent"])


def plain_status(info):
    """Herdr says "done" for an idle agent that nobody has looked at yet."""
    return "idle" if info["agent_status"] == "done" else info["agent_status"]
