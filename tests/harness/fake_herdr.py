"""A stand-in for Herdr's server, written from the source of Herdr 0.8.2 and 0.9.5.

It keeps the habits that a client can get wrong. One thread serves every pane, so a slow request
freezes them all. A report is answered "ok" whether or not it counts. What runs in a pane is
noticed a moment late. A private tmux plays the part of Herdr's terminal emulator.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import socketserver
import threading
import time
from pathlib import Path
from typing import NamedTuple

from harness.terminals import Pane, Tmux

ROWS = 50
COLUMNS = 160
DETECTION_TICK_S = 0.3
SIGNAL_GRACE_S = 0.25
ENTER_DELAY_S = 0.3
PROMPT_EFFECT_WAIT_S = 5.0
POLL_S = 0.02
KNOWN_AGENTS = {"pi", "claude", "codex", "opencode", "gemini"}
SETTLED = ["idle", "done", "blocked"]
PI_SOURCE = "herdr:pi"

# It behaves as Herdr's Pi integration does: it claims the session, in the TUI only, and it learns
# of a dialog only from the event herdr:blocked, which it counts.
PI_INTEGRATION = """
const net = process.getBuiltinModule("node:net");
let seq = Date.now() * 1000;
let queue = Promise.resolve();
let session;
let running = false;
let blocks = 0;

function send(method, fields) {
  if (!session) return;
  const params = { pane_id: process.env.HERDR_PANE_ID, source: "herdr:pi", agent: "pi" };
  Object.assign(params, { seq: ++seq, agent_session_id: session }, fields);
  const line = JSON.stringify({ id: `pi-${seq}`, method, params }) + "\\n";
  queue = queue.then(() => new Promise((resolve) => {
    const socket = net.createConnection(process.env.HERDR_SOCKET_PATH);
    socket.on("error", resolve).on("close", resolve).resume().write(line);
  }));
}

function report() {
  const unblocked = running ? "working" : "idle";
  send("pane.report_agent", { state: blocks > 0 ? "blocked" : unblocked });
}

pi.events.on("herdr:blocked", (data) => {
  if (!session) return;
  blocks = Math.max(0, blocks + (data?.active ? 1 : -1));
  report();
});
pi.on("session_start", (event, ctx) => {
  if (ctx.mode !== "tui") return;
  session = ctx.sessionManager.getSessionId();
  running = !ctx.isIdle();
  send("pane.report_agent_session", { session_start_source: event.reason });
  report();
});
pi.on("agent_start", () => {
  running = true;
  report();
});
pi.on("agent_settled", (_, ctx) => {
  running = !ctx.isIdle();
  report();
});
"""


class Refused(Exception):
    """An error reply. Its argument is Herdr's code for it."""


class Process(NamedTuple):
    pid: int
    name: str
    group: int
    session: int
    foreground_group: int


def process(pid):
    """None once it has ended."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    head, _, tail = stat.rpartition(") ")
    state, _, group, session, _, foreground_group = tail.split()[:6]
    if state == "Z":
        return None
    return Process(pid, head.partition("(")[2], int(group), int(session), int(foreground_group))


def session_of(leader):
    everyone = [process(int(name)) for name in os.listdir("/proc") if name.isdigit()]
    return [member for member in everyone if member and member.session == leader]


def agent_of(member):
    """Herdr goes by HERDR_AGENT as the process was started with it, and else by its name."""
    with contextlib.suppress(OSError):
        for entry in Path(f"/proc/{member.pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"HERDR_AGENT="):
                return entry.partition(b"=")[2].decode()
    return member.name


class Report(NamedTuple):
    source: str
    agent: str
    state: str


class Authority:
    """Decides whose word counts for the state of one pane, as src/terminal/state.rs does."""

    def __init__(self):
        self.detected = None
        self.guess = "unknown"
        self.labels = {}
        self._report = None
        self._exited = None
        self._session_owner = None
        self.session = None
        self._labels_agent = None
        self._numbers = {}

    @property
    def agent(self):
        return self._report.agent if self._report else self.detected

    @property
    def state(self):
        """Any report outranks the guess from the screen, a report of "unknown" too."""
        if self._report is None:
            return self.guess
        if self._report.source == PI_SOURCE:
            return self._report.state if self.detected == "pi" else self.guess
        return "blocked" if self.guess == "blocked" else self._report.state

    def see_agent(self, agent):
        self.detected = agent
        self._exited = None
        if self._report and self._report.agent in KNOWN_AGENTS - {agent}:
            self._report = None

    def see_shell(self):
        """To Herdr, an agent that was suspended has exited."""
        if self.detected is None:
            return
        if self._report and self._report.agent == self.detected:
            self._numbers.pop(self._report.source, None)
            self._report = None
        if self._labels_agent == self.detected:
            self.labels = {}
        self._exited = self.detected
        self._session_owner = None
        self.session = None
        self.detected = None
        self.guess = "unknown"

    def _is_newest(self, stream, seq):
        if seq is None:
            return stream not in self._numbers
        if seq <= self._numbers.get(stream, -1):
            return False
        self._numbers[stream] = seq
        return True

    def claim_session(self, params):
        """Later reports of others are dropped, but an earlier one stays in force."""
        if params["source"] != PI_SOURCE or params.get("session_start_source"):
            self._session_owner = params["source"]
            self.session = {"source": params["source"], "agent": params["agent"], "kind": "id"}
            self.session["value"] = params["agent_session_id"]

    def report(self, params):
        source = params["source"]
        agent = params["agent"]
        if source == PI_SOURCE:
            counts = self._session_owner == PI_SOURCE
        else:
            counts = self._session_owner is None and agent != self._exited
        if self.detected and agent in KNOWN_AGENTS - {self.detected}:
            counts = False
        if counts and self._is_newest(source, params.get("seq")):
            self._report = Report(source, agent, params["state"])

    def release(self, params):
        is_theirs = self._report and self._report[:2] == (params["source"], params["agent"])
        if is_theirs and self._is_newest(params["source"], params.get("seq")):
            self._report = None

    def label(self, params):
        if not self._is_newest(("labels", params["source"]), params.get("seq")):
            return
        if params.get("clear_state_labels"):
            self.labels = {}
        self.labels.update(params.get("state_labels", {}))
        self._labels_agent = params.get("agent")


class FakePane:
    """A shell on a terminal, and what Herdr believes about it."""

    def __init__(self, pane_id, terminal):
        self.id = pane_id
        self.workspace = pane_id.partition(":")[0]
        self.terminal = terminal
        self.pid = terminal.pid()
        self.authority = Authority()
        self.status = "unknown"
        self.changes = 0

    def foreground(self):
        leader = process(self.pid)
        group = leader.foreground_group if leader else None
        return [member for member in session_of(self.pid) if member.group == group]

    def foreground_agent(self):
        agents = [agent_of(member) for member in self.foreground()]
        return next((agent for agent in agents if agent in KNOWN_AGENTS), None)

    def detect(self):
        if agent := self.foreground_agent():
            self.authority.see_agent(agent)
            self.authority.guess = self._guess(agent)
        elif self.pid in [member.pid for member in self.foreground()]:
            self.authority.see_shell()
        self.settle()

    def _guess(self, agent):
        """A few of the rules in src/detect/manifests."""
        screen = self.terminal.text()
        if agent == "pi" and "Working..." in screen:
            return "working"
        if agent == "claude" and re.match("[\u2800-\u28ff◐-◓] ", self.terminal["pane_title"]):
            return "working"
        if agent == "claude" and "Do you want to proceed?" in screen:
            return "blocked"
        if agent == "claude" and screen.rstrip().endswith("Esc to cancel"):
            return "blocked"
        return "idle"

    def settle(self):
        """The end of a run that nobody has looked at is "done", not "idle"."""
        status = self.authority.state
        if status == "idle" and self.status in ("working", "blocked", "done"):
            status = "done"
        if status != self.status:
            self.status = status
            self.changes += 1

    def paste(self, text):
        """The text is bracketed if the program has asked for that."""
        paste = ["paste-buffer", "-d", "-r", "-p", "-b", "paste", "-t", self.terminal.id]
        self.terminal.tmux("load-buffer", "-b", "paste", "-", ";", *paste, input=text.encode())

    def close(self):
        """Returns only when the pane's Unix session has ended. Other sessions are not touched."""
        members = [member.pid for member in session_of(self.pid)]
        self.terminal.tmux("kill-pane", "-t", self.terminal.id, check=False)
        for number in signal.SIGHUP, signal.SIGTERM, signal.SIGKILL:
            for pid in filter(process, members):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            deadline = time.monotonic() + SIGNAL_GRACE_S
            while any(map(process, members)) and time.monotonic() < deadline:
                time.sleep(POLL_S)

    def describe(self):
        return {
            "pane_id": self.id,
            "terminal_id": f"terminal-{self.id}",
            "workspace_id": self.workspace,
            "tab_id": f"{self.workspace}:t1",
            "focused": False,
            "revision": 1,
            "agent": self.authority.agent,
            "agent_status": self.status,
            "agent_session": self.authority.session,
            "state_labels": dict(self.authority.labels),
        }


class LineServer(socketserver.ThreadingUnixStreamServer):
    """Serves one JSON line for each connection. It acts on a request whose sender has left."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, path, answer):
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with contextlib.suppress(ConnectionError):
                    if line := self.rfile.readline():
                        self.wfile.write(json.dumps(answer(json.loads(line))).encode() + b"\n")

        super().__init__(str(path), Handler)
        threading.Thread(target=self.serve_forever, args=[POLL_S], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class FakeServer:
    """Owns the panes. The request `pane.split` is served by `_pane_split`, and so on."""

    def __init__(self, world, path):
        self._world = world
        self._path = path
        self._tmux = Tmux(world.root / "herdr-terminals", dict(world.env))
        self._panes = {}
        self._worktrees = {}
        self._busy_for = set()  # Each worktree is refused once, as while git is at work.
        self._workspace_numbers = itertools.count(1)
        self._pane_numbers = itertools.count(1)
        self._main_thread = threading.Lock()  # whoever holds it is Herdr's one thread
        self._closing = threading.Event()
        self._server = LineServer(path, self._answer)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def install_pi_integration(self):
        self._world.extension("herdr-agent-state", PI_INTEGRATION)

    def close(self):
        self._closing.set()
        self._watcher.join()
        self._server.close()
        self._tmux.close()

    def _watch(self):
        while not self._closing.wait(DETECTION_TICK_S):
            with self._main_thread:
                self._remove_ended()
                for pane in self._panes.values():
                    pane.detect()

    def _remove_ended(self):
        """What the pane's own process leaves behind gets no signal from Herdr."""
        self._panes = {pane.id: pane for pane in self._panes.values() if process(pane.pid)}

    def _answer(self, request):
        handler = getattr(self, "_" + request["method"].replace(".", "_"), None)
        try:
            if handler is None:
                raise Refused("not_in_the_fake")
            with self._main_thread:
                self._remove_ended()
                result = handler(request["params"]) or {"type": "ok"}
                for pane in self._panes.values():
                    pane.settle()
        except Refused as refusal:
            return {"id": request["id"], "error": {"code": str(refusal), "message": str(refusal)}}
        return {"id": request["id"], "result": result}

    # ---- Panes

    def _pane(self, params, key="pane_id"):
        if params.get(key) not in self._panes:
            raise Refused("pane_not_found")
        return self._panes[params[key]]

    def _open(self, workspace, cwd, env):
        pane_id = f"{workspace}:p{next(self._pane_numbers)}"
        env = {**env, "HERDR_ENV": 1, "HERDR_SOCKET_PATH": self._path, "HERDR_PANE_ID": pane_id}
        shell = ["env", "-u", "TMUX", "-u", "TMUX_PANE", "TERM=xterm-256color"]
        shell += [f"{name}={value}" for name, value in env.items()]
        shell.append("/bin/sh")
        place = ["-x", COLUMNS, "-y", ROWS, "-c", cwd]
        terminal = Pane(self._tmux, self._tmux("new", "-dPF#{pane_id}", *place, *shell).strip())
        self._panes[pane_id] = FakePane(pane_id, terminal)
        return self._panes[pane_id]

    def _pane_split(self, params):
        workspace = self._pane(params, "target_pane_id").workspace
        pane = self._open(workspace, params["cwd"], params.get("env", {}))
        return {"type": "pane_info", "pane": pane.describe()}

    def _pane_close(self, params):
        self._panes.pop(self._pane(params).id).close()

    def _pane_list(self, params):
        return {"type": "pane_list", "panes": [pane.describe() for pane in self._panes.values()]}

    def _pane_current(self, params):
        return {"type": "pane_current", "pane": self._pane(params, "caller_pane_id").describe()}

    def _pane_get(self, params):
        return {"type": "pane_info", "pane": self._pane(params).describe()}

    _pane_rename = _pane_get
    _pane_focus = _pane_get

    def _pane_process_info(self, params):
        pane = self._pane(params)
        facts = {"pane_id": pane.id, "shell_pid": pane.pid}
        return {"type": "pane_process_info", "process_info": facts}

    def _pane_read(self, params):
        pane = self._pane(params)
        read = {key: pane.describe()[key] for key in ("pane_id", "workspace_id", "tab_id")}
        read.update(source=params["source"], format="text", revision=1, truncated=False)
        return {"type": "pane_read", "read": {**read, "text": pane.terminal.text()}}

    def _pane_send_text(self, params):
        self._pane(params).terminal.send(params["text"])

    def _pane_send_input(self, params):
        pane = self._pane(params)
        if params.get("text"):
            pane.paste(params["text"])
        if params.get("keys") == ["Enter"]:
            pane.terminal.send("\r")

    # ---- Workspaces

    def _new_workspace(self, cwd, label):
        number = next(self._workspace_numbers)
        pane = self._open(f"w{number}", cwd, {})
        shared = {"workspace_id": pane.workspace, "number": number, "label": label}
        shared.update(focused=True, pane_count=1, agent_status="unknown")
        tab = f"{pane.workspace}:t1"
        return {
            "workspace": {**shared, "tab_count": 1, "active_tab_id": tab},
            "tab": {**shared, "tab_id": tab},
            "root_pane": pane.describe(),
        }

    def _workspace_create(self, params):
        return {"type": "workspace_created", **self._new_workspace(params["cwd"], "workspace")}

    def _worktree_open(self, params):
        path = params["path"]
        if Path(params["cwd"], ".git").is_file():
            raise Refused("linked_worktree_source")
        if not Path(path, ".git").exists():
            raise Refused("worktree_not_found")
        if path not in self._busy_for:
            self._busy_for.add(path)
            raise Refused("worktree_busy")
        known = self._worktrees.get(path)
        is_open = known is not None and known["root_pane"]["pane_id"] in self._panes
        if not is_open:
            self._worktrees[path] = self._new_workspace(path, params["label"])
        worktree = {"path": path, "label": params["label"], "is_linked_worktree": True}
        worktree.update(is_bare=False, is_detached=False, is_prunable=False)
        reply = {"type": "worktree_opened", "worktree": worktree, "already_open": is_open}
        return {**reply, **self._worktrees[path]}

    # ---- Reports

    def _pane_report_agent(self, params):
        self._pane(params).authority.report(params)

    def _pane_report_agent_session(self, params):
        self._pane(params).authority.claim_session(params)

    def _pane_release_agent(self, params):
        self._pane(params).authority.release(params)

    def _pane_report_metadata(self, params):
        self._pane(params).authority.label(params)

    # ---- Prompts and waits

    def _agent(self, params):
        pane = self._panes.get(params["target"])
        if pane is None or pane.authority.agent is None:
            raise Refused("agent_not_found")
        return pane

    def _agent_get(self, params):
        return {"type": "agent_info", "agent": self._agent(params).describe()}

    def _agent_prompt(self, params):
        pane = self._agent(params)
        if pane.status == "blocked":
            raise Refused("agent_blocked")
        if pane.foreground_agent() != pane.authority.agent:
            raise Refused("agent_not_ready")
        pane.paste(params["text"])
        threading.Timer(ENTER_DELAY_S, self._press_enter, [pane]).start()
        if (wait := params.get("wait")) is not None:
            changes = pane.changes
            if pane.status != "working":
                stalled = "agent_prompt_stalled"
                self._wait(pane, lambda: pane.changes > changes, PROMPT_EFFECT_WAIT_S, stalled)
            self._wait_for_status(pane, wait)
        return {"type": "agent_prompted", "agent": pane.describe()}

    def _press_enter(self, pane):
        with self._main_thread:
            if pane.id in self._panes and not self._closing.is_set():
                pane.terminal.send("\r")

    def _agent_wait(self, params):
        self._wait_for_status(self._agent(params), params)
        return self._agent_get(params)

    def _wait_for_status(self, pane, options):
        wanted = options.get("until") or SETTLED
        seconds = options.get("timeout_ms", float("inf")) / 1000
        self._wait(pane, lambda: pane.status in wanted, seconds, "timeout")

    def _wait(self, pane, condition, seconds, code):
        """Waits run beside the main thread, so they alone hold up nobody else."""
        deadline = time.monotonic() + seconds
        while not condition():
            if pane.id not in self._panes or not pane.authority.agent or self._closing.is_set():
                raise Refused("agent_not_running")
            if time.monotonic() > deadline:
                raise Refused(code)
            self._main_thread.release()
            time.sleep(POLL_S)
            self._main_thread.acquire()
