"""A fake Herdr. Its panes are shells on ptys, and it checks the protocol against Herdr's schema."""

import functools
import json
import socketserver
import threading

import jsonschema

from harness import PROJECT
from harness.terminals import Pty

SCHEMA_FILE = PROJECT.parent / "shared/facts/herdr-api.schema.json"


@functools.cache
def validator(kind):
    """The schema is Herdr's own file, so it is used where it lies beside the project."""
    if not SCHEMA_FILE.exists():
        return jsonschema.Draft202012Validator({"type": "object", "required": ["id"]})
    schemas = json.loads(SCHEMA_FILE.read_text())["schemas"]
    return jsonschema.Draft202012Validator({"schemas": schemas, "$ref": f"#/schemas/{kind}"})


class Refused(Exception):
    pass


class Herdr:
    def __init__(self, world, own="w1:p1"):
        self._world = world
        self.requests, self.violations, self.failing = [], [], set()
        self.panes = {"w1:p1": None}
        self._count = 1
        self._base = dict(world.env)
        path, herdr = str(world.root / "herdr.sock"), self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                if line := self.rfile.readline():
                    self.wfile.write(json.dumps(herdr._answer(json.loads(line))).encode() + b"\n")

        self._server = socketserver.ThreadingUnixStreamServer(path, Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self._variables = {"HERDR_ENV": "1", "HERDR_SOCKET_PATH": path}
        world.env.update(self._variables, HERDR_PANE_ID=own)
        world.callback(self._close)

    def calls(self, method):
        return [request["params"] for request in list(self.requests) if request["method"] == method]

    def reported(self):
        return [params["state"] for params in self.calls("pane.report_agent")]

    def _answer(self, request):
        method, params = request["method"], request["params"]
        try:
            pane = (
                params.get("pane_id")
                or params.get("target_pane_id")
                or params.get("caller_pane_id")
            )
            if method in self.failing or (method.startswith("pane.") and pane not in self.panes):
                raise Refused
            kind, reply = "success_response", {"result": self._perform(method, pane, params)}
        except Refused:
            kind, reply = (
                "error_response",
                {"error": {"code": "pane_not_found", "message": "refused"}},
            )
        reply["id"] = request["id"]
        for name, message in ("request", request), (kind, reply):
            self.violations += [
                error.message[:300] for error in validator(name).iter_errors(message)
            ]
        self.requests.append(request)
        return reply

    def _perform(self, method, pane, params):
        if method == "pane.current":
            return {"type": "pane_current", "pane": self._describe(pane)}
        if method == "pane.rename":
            return {"type": "pane_info", "pane": self._describe(pane)}
        if method == "pane.split":
            return {"type": "pane_info", "pane": self._open(params["cwd"])}
        if method == "worktree.open":
            shared = {"workspace_id": "w2", "number": 2, "label": params["label"], "focused": True}
            shared.update(pane_count=1, agent_status="unknown")
            flags = dict.fromkeys(["is_bare", "is_detached", "is_prunable"], False)
            return {
                "type": "worktree_opened",
                "workspace": {**shared, "tab_count": 1, "active_tab_id": "w2:t1"},
                "tab": {**shared, "tab_id": "w2:t1"},
                "root_pane": self._open(params["path"]),
                "worktree": {
                    "path": params["path"],
                    "label": "x",
                    "is_linked_worktree": True,
                    **flags,
                },
                "already_open": False,
            }
        if method == "pane.send_input":
            self.panes[pane].send(params["text"] + "\r" * (params["keys"] == ["Enter"]))
        elif method == "pane.close" and (terminal := self.panes.pop(pane)):
            terminal.process.send_signal(1)
        return {"type": "ok"}

    @staticmethod
    def _describe(pane):
        ids = {"pane_id": pane, "terminal_id": f"t-{pane}", "workspace_id": "w1", "tab_id": "w1:t1"}
        return {**ids, "focused": False, "agent_status": "unknown", "revision": 1}

    def _open(self, cwd):
        self._count += 1
        pane = f"w1:p{self._count}"
        env = {**self._base, **self._variables, "HERDR_PANE_ID": pane}
        self.panes[pane] = Pty(["sh"], env, cwd)
        self._world.callback(self.panes[pane].close)
        return self._describe(pane)

    def _close(self):
        self._server.shutdown()
        self._server.server_close()
        assert self.violations == []
