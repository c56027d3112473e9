"""A temporary home, a project and a clean environment, and whatever a test starts in them."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import INPUTLOCK, PATIENCE_S, TOOLS, installed, program, until, wrapper_ids
from harness.model import Model
from harness.terminals import Pty, Tmux
from inputlock import Places, install_bridge


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


class World(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # Short, because a socket's path is limited to about 100 bytes.
        self.root = Path(tempfile.mkdtemp(prefix="il", dir="/tmp")).resolve()
        self.callback(shutil.rmtree, self.root, ignore_errors=True)
        self.home, self.project, self.runtime = (self.root / n for n in ("home", "project", "run"))
        for folder in (self.home, self.project, self.runtime):
            folder.mkdir(0o700)
        self.sockets = self.runtime / f"inputlock-{os.getuid()}"
        self.config = self.home / ".config/inputlock/config.json"
        self.pi_folder = self.home / ".pi/agent"
        self.state = self.home / ".local/state/inputlock"
        self.error_log = self.state / "error.log"
        self.env = {
            **{name: value for name, value in os.environ.items() if name.startswith("COVERAGE_")},
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "XDG_RUNTIME_DIR": str(self.runtime),
            "INPUTLOCK_RUNTIME_DIR": str(self.sockets),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "SHELL": "/bin/sh",
            "PI_OFFLINE": "1",
            "GIT_CONFIG_NOSYSTEM": "1",
            **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
        }
        self.model = Model()
        self.callback(self.model.close)
        self._server = None
        self.set_up_pi()
        self._link_the_bridge()

    def _link_the_bridge(self):
        """Pi compiles an extension once for each real path, which takes a third of its start."""
        shared = Path(install_bridge(Places({**self.env, "XDG_STATE_HOME": str(TOOLS / "state")})))
        link = self.state / shared.parent.name / shared.name
        self.state.mkdir(0o700, parents=True)
        link.parent.mkdir()
        link.symlink_to(shared)

    def set_up_pi(self, model=(), **settings):
        provider = {"baseUrl": f"{self.model.url}/v1", "api": "openai-completions", "apiKey": "x"}
        provider["models"] = [{"id": "m", **dict(model)}]
        write(self.pi_folder / "models.json", {"providers": {"p": provider}})
        defaults = {"defaultProvider": "p", "defaultModel": "m", "quietStartup": True}
        defaults.update(retry={"baseDelayMs": 1000}, compaction={"keepRecentTokens": 10})
        write(self.pi_folder / "settings.json", {**defaults, **settings})

    def extension(self, name, body):
        """It is in CommonJS, which Pi need not compile."""
        source = f"module.exports = (pi) => {{{body}}};"
        return write(self.pi_folder / f"extensions/{name}.js", source)

    @property
    def tmux(self):
        if self._server is None:
            self._server = Tmux(self.root / "tmux", self.env)
            self.callback(self._server.close)
        return self._server

    def pane(self, *argv, cwd=None, **size):
        return self.tmux.open(argv, cwd or self.project, **size)

    def pty(self, *argv, **options):
        terminal = Pty(argv, self.env, self.project, **options)
        self.callback(terminal.close)
        return terminal

    def pi(self, *arguments, options=(), version="pi", wrapped=True, **place):
        """Pi in a tmux pane, ready for a prompt."""
        wrapper = [*INPUTLOCK, *options] if wrapped else []
        pane = self.pane(*wrapper, installed(version, "pi"), *arguments, **place)
        pane.shows("0.0%/" if "-c" not in arguments and "--session" not in arguments else "%/")
        if wrapped:
            until(lambda: self.has_bridge(pane), pane.text)
        return pane

    def has_bridge(self, pane):
        wrappers = json.loads(self.ctl("list", "--json").stdout)
        return any(w["source"] == "bridge" and int(w["id"]) in pane.processes() for w in wrappers)

    def run(self, *argv, **options):
        options = {"cwd": self.project, "timeout": PATIENCE_S, "env": self.env, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)

    def ctl(self, *arguments, **options):
        return self.run(*self.ctl_command(*arguments), **options)

    def ctl_command(self, *arguments):
        """Names the target when this world has just one wrapper, so that no other is reached."""
        wrappers = wrapper_ids(self.env)
        if len(wrappers) == 1 and not {"--target", "list"} & set(arguments):
            arguments = ("--target", str(wrappers[0]), *arguments)
        return [*INPUTLOCK, "ctl", *arguments]

    def status(self, pane=None):
        target = ["--target", pane.id] if pane else []
        return json.loads(self.ctl(*target, "--json", "status").stdout)

    def git(self, *arguments, cwd=None):
        result = self.run(program("git"), *arguments, cwd=cwd or self.project)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def leftovers(self):
        return sorted(path.name for path in self.runtime.glob("inputlock-*/*"))
