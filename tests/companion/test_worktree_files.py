"""Which files .worktreeinclude brings into a new worktree, judged on real git and without Pi."""

import signal

import pytest

from harness.world import write
from inputlock import Git, Loop

IGNORED = ".env\nnode_modules/\nsecrets/\n*.key\n"
FILES = [
    ".env",
    "api/.env",
    "api/own.key",
    "api/node_modules/x/.env",
    "api/secrets/token",
    "untracked/.env",
    "untracked/node_modules/x/.env",
    "node_modules/x/.env",
    "node_modules/y/.env",
]
PLAIN = {".env", "api/.env", "untracked/.env"}
CASES = {
    ".env": PLAIN,
    "**/.env": PLAIN,
    "/.env": {".env"},
    "secrets/": {"api/secrets/token"},
    "api/secrets/token": {"api/secrets/token"},
    "node_modules/x/.env": {"node_modules/x/.env"},
    "api/": {"api/.env", "api/own.key", "api/node_modules/x/.env", "api/secrets/token"},
    ".env\napi/own.key": {*PLAIN, "api/own.key"},
    ".env\n# node_modules\n!node_modules": PLAIN,
}


@pytest.fixture
def loop(world):
    loop = Loop(world.env)
    loop.places.claim("wrapper")
    yield loop
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    loop.places.release()


@pytest.mark.parametrize("patterns", CASES)
def test_a_wholly_ignored_folder_is_entered_only_if_a_pattern_names_it(world, loop, patterns):
    write(world.project / ".gitignore", IGNORED)
    write(world.project / ".worktreeinclude", patterns)
    write(world.project / "api/tracked.py", "")
    world.git("init")
    world.git("add", ".")
    for name in FILES:
        write(world.project / name, name)
    target = world.root / "target"
    target.mkdir()
    loop.run(Git(loop, str(world.project)).copy_included(str(target)))
    assert {path.read_text() for path in target.rglob("*") if path.is_file()} == CASES[patterns]
