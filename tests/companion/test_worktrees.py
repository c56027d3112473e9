"""/herdr-worktree, with real git."""

import re

import pytest

from harness import PROJECT, is_alive, until
from harness.herdr import Herdr
from harness.model import Call, Fail, Hold, text_of
from harness.processes import drive, pid_of, server
from harness.world import write

FROM_FILES = "-c", "protocol.file.allow=always"
UP = "\x1b[A"
CTRL_E = "\x05"


@pytest.fixture
def repo(world):
    write(world.project / ".gitignore", ".env\n")
    world.git("init", "-b", "main")
    world.git("add", ".")
    world.git("commit", "-m", "first")
    return world


def add_submodule(world):
    library = world.root / "library"
    world.git("clone", world.project, library)
    world.git(*FROM_FILES, "submodule", "add", library, "lib")
    world.git("commit", "-m", "submodule")
    return world.project / "lib"


def discussed(world, *plans, work=(), cwd=None):
    pane = world.pi(rows=40, cwd=cwd)
    world.model.on("private discussion", *work, "AGREED")
    pane.submit("private discussion")
    pane.shows("AGREED")
    world.model.on("Assistant: AGREED", *plans, needs_tools=False)
    return pane


def says(pane, command, words):
    pane.submit(f"/herdr-worktree {command}")
    until(lambda: words in " ".join(pane.text().split()), pane.text)


def test_start_hands_over_the_edited_plan_alone(repo):
    pane = discussed(repo, "Branch: feat/a;b#1.2\n\nBuild the thing.")
    repo.model.on("Build the thing", [Hold()])
    says(pane, "start", "Review the plan")
    pane.press(" Edited.\r")
    pane.shows("Pi has the plan")
    child = repo.tmux.panes()[1]
    child.banner_shows("WATCH")
    (request,) = until(lambda: repo.model.asked("Build the thing"))
    assert [text_of(m) for m in request["messages"][1:]] == ["Build the thing. Edited."]
    path = repo.status(child)["directory"]
    assert repo.git("branch", "--show-current", cwd=path) == "feat/a;b#1.2"
    assert child["window_name"] == "feat/a;b#1-2"  # tmux 3.7 refuses a dot.
    assert "Build the thing" not in "".join(
        p.read_text() for p in repo.pi_folder.glob("sessions/*project--/*")
    )
    until(lambda: not list(repo.state.glob("plans/*")))
    says(pane, "start feat/a;b#1.2", "already has a worktree")


def test_start_inside_a_submodule_and_after_many_large_reads(repo):
    repo.set_up_pi(model={"contextWindow": 100_000_000})
    large = write(repo.root / "large.txt", ("filler " * 14 + "\n") * 500)
    reads = [Call("read", {"path": str(large)})] * 100
    pane = discussed(repo, "Branch: feature\nThe plan.", work=[reads], cwd=add_submodule(repo))
    says(pane, "start", "Review the plan")
    assert "filler" not in str(repo.model.requests[-1])
    pane.press("\r")
    pane.shows("Pi has the plan")
    path = repo.root / "project-worktrees/lib/feature"
    assert repo.git("branch", "--show-current", cwd=path) == "feature"
    child = repo.tmux.panes()[1]
    child.shows(" ok")
    child.unlocks()
    says(child, "cleanup", "Branch feature is deleted")
    child.press("\r")
    until(lambda: len(repo.tmux.panes()) == 1, child.text)
    assert not path.exists()


def test_commands_that_are_refused_at_once(repo):
    pane = repo.pi(rows=40)
    says(pane, "start master", "cannot be started on master")
    says(pane, "start Main", "cannot be started on Main")
    repo.git("branch", "fix-login")
    repo.git("branch", "caf\u00e9")
    says(pane, "start Fix-login", "would be the same branch as fix-login")
    says(pane, "start cafe\u0301", "would be the same branch as caf\u00e9")
    says(pane, "start fix-login/again", "since there is a branch fix-login")
    says(pane, "start a..b", "'a..b' is not a valid branch name")
    says(pane, "begin", "use start [BRANCH]")
    says(pane, "cleanup", "this is the main checkout")


def test_start_needs_a_plan(repo):
    pane = discussed(repo, "NOT_READY: no goal", Fail(400), "Branch: x")
    says(pane, "start", "no plan yet: no goal")
    says(pane, "start", "the model failed")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("the plan is empty")
    assert len(repo.git("worktree", "list").splitlines()) == 1


def test_a_refused_branch_opens_the_edited_plan_again_until_it_is_mended(repo):
    repo.git("branch", "feat/x")
    pane = discussed(repo, "Branch: feat\nThe plan.")
    says(pane, "start", "Review the plan")
    pane.press(" Mine.\r")
    pane.shows("there is a branch feat/x", "Change the first line", "The plan. Mine.")
    pane.press(f"{UP}{UP}{CTRL_E}/y")
    pane.shows("Branch: feat/y")
    pane.press("\r")
    until(lambda: repo.model.asked("The plan. Mine."), pane.text)
    assert "[feat/y]" in repo.git("worktree", "list")


def test_the_edited_plan_is_kept_if_the_user_gives_up_on_a_refused_branch(repo):
    pane = discussed(repo, "Branch: main\nThe plan.")
    says(pane, "start", "Review the plan")
    pane.press(" Mine.\r")
    pane.shows("cannot be started on main", "Change the first line")
    pane.press("\x1b")
    pane.shows("plans/")
    (kept,) = repo.state.glob("plans/*")
    assert kept.read_text() == "Branch: main\n\nThe plan. Mine."
    assert len(repo.git("worktree", "list").splitlines()) == 1


def test_a_branch_that_is_only_on_a_remote_is_tracked(repo):
    remote = repo.root / "remote"
    repo.git("clone", repo.project, remote)
    repo.git("switch", "-c", "feat/cart", cwd=remote)
    repo.git("commit", "--allow-empty", "-m", "a colleague's work", cwd=remote)
    for name in ("origin", "fork"):
        repo.git("remote", "add", "-f", name, remote)
    pane = discussed(repo, "Branch: other\nThe plan.")
    says(pane, "start feat/cart", "feat/cart is on several remotes: fork, origin")
    repo.git("config", "checkout.defaultRemote", "origin")
    says(pane, "start feat/cart", "Review the plan")
    pane.press("\r")
    pane.shows("Pi has the plan")
    path = repo.root / "project-worktrees/feat-cart"
    assert repo.git("log", "-1", "--format=%s", cwd=path) == "a colleague's work"
    assert repo.git("rev-parse", "--abbrev-ref", "@{upstream}", cwd=path) == "origin/feat/cart"


def test_the_manuals_hook_sets_up_a_new_worktree_and_nothing_else(repo):
    manual = (PROJECT / "docs/companion.md").read_text()
    (hook,) = re.findall(r"(?s)```sh\n(#!.*?)```", manual)
    write(repo.project / ".git/hooks/post-checkout", hook).chmod(0o755)
    write(repo.home / ".npmrc", "offline=true\naudit=false\nupdate-notifier=false\n")
    waits = f"until [ -e {repo.root}/go-on ]; do sleep 0.1; done"
    write(repo.project / "package.json", {"scripts": {"postinstall": f"touch set-up; {waits}"}})
    write(repo.project / "package-lock.json", {"lockfileVersion": 3, "packages": {"": {}}})
    repo.git("add", ".")
    repo.git("commit", "-m", "a package")
    pane = discussed(repo, "Branch: feature\nThe plan.")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    until((repo.root / "project-worktrees/feature/set-up").exists, pane.text)
    pane.shows("Making the worktree")
    assert len(repo.tmux.panes()) == 1
    write(repo.root / "go-on", "")
    pane.shows("Pi has the plan")
    assert "hook failed" not in pane.text()
    repo.git("switch", "-c", "another")
    assert not (repo.project / "set-up").exists()


def test_esc_cancels_the_plan_and_a_hook_can_write_to_its_stderr(repo):
    hook = "#!/bin/sh\necho the hook says no >/dev/stderr; exit 1"
    write(repo.project / ".git/hooks/post-checkout", hook).chmod(0o755)
    pane = discussed(repo, [Hold()], "Branch: feature\nThe plan.")
    says(pane, "start", "Writing the plan")
    until(lambda: len(repo.model.requests) == 2)
    pane.press("\x1b")
    pane.shows("cancelled")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("the hook says no", "Pi has the plan")


def test_start_in_herdr_and_the_way_back_from_a_failure(repo):
    herdr = Herdr(repo)
    write(repo.config, {"process": {"backend": "herdr"}})
    pane = discussed(repo, *["Branch: feature\nBuild the thing."] * 2)
    herdr.failing.add("worktree.open")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("refused")
    assert repo.git("branch", "--format=%(refname:short)") == "main"
    herdr.failing.clear()
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("Pi has the plan")
    until(lambda: repo.model.asked("Build the thing"))
    assert herdr.calls("worktree.open")[-1]["cwd"] == str(repo.project)


def linked(world):
    path = world.root / "linked"
    world.git("worktree", "add", "-b", "feature", path)
    return path, world.pi(cwd=path, rows=40)


def confirm(world, pane, path):
    pane.press("\r")
    until(lambda: not world.tmux.panes(), pane.text)
    assert not path.exists()
    return world.git("branch", "--format=%(refname:short)").split()


def test_cleanup_refuses_before_it_asks_or_stops_anything(repo):
    add_submodule(repo)
    path, pane = linked(repo)
    repo.git(*FROM_FILES, "submodule", "update", "--init", cwd=path)
    drive(repo, pane, server("dev", cwd=str(repo.project)))
    says(pane, "cleanup", "the repository of a submodule")
    assert "Remove this worktree?" not in pane.text()
    assert is_alive(pid_of(repo, "dev"))


def test_cleanup_asks_first_and_looks_again_after_the_answer(repo):
    path, pane = linked(repo)
    write(path / ".env", "KEY=1")
    write(repo.project / ".git/info/exclude", "*.pyc\n")
    for number in range(500):
        write(path / f"module{number}.pyc", "")
    export = write(path / ".agents/eval/pi-better-btw-20260101-000000.md", "a side chat")
    says(pane, "cleanup", "These ignored files go with it: .env")
    pane.shows("These exported side chats go with it", export.name, "500 *.pyc", "→ Yes")
    pane.press("\x1b")
    pane.lacks("Remove this worktree?")
    says(pane, "cleanup", "Remove this worktree?")
    repo.git("commit", "--allow-empty", "-m", "meanwhile", cwd=path)
    pane.press("\r")
    pane.shows("changed meanwhile")
    assert (path / ".env").exists()
    assert export.exists()
    says(pane, "cleanup", "Branch feature is kept: no other ref holds 1 of its commits")
    assert confirm(repo, pane, path) == ["feature", "main"]


@pytest.mark.parametrize(
    ("flag", "branches"), [("", ["main"]), ("--keep-branch", ["feature", "main"])]
)
def test_cleanup_deletes_a_branch_whose_commits_are_held_elsewhere(repo, flag, branches):
    path, pane = linked(repo)
    repo.git("commit", "--allow-empty", "-m", "pushed", cwd=path)
    repo.git("update-ref", "refs/remotes/origin/feature", "feature")
    says(pane, f"cleanup {flag}", "Remove this worktree?")
    assert confirm(repo, pane, path) == branches
    assert "pushed" in repo.git("log", "origin/feature")


def test_cleanup_says_how_to_get_a_stray_commit_back(repo):
    path, pane = linked(repo)
    repo.git("commit", "--allow-empty", "-m", "precious", cwd=path)
    repo.git("reset", "--hard", "main", cwd=path)
    says(pane, "cleanup", "git reflog refs/inputlock/removed")
    assert confirm(repo, pane, path) == ["main"]
    assert "precious" in repo.git("log", "--walk-reflogs", "refs/inputlock/removed")


def test_a_new_worktree_gets_the_included_files_though_its_hook_fails(repo):
    write(repo.project / ".git/info/exclude", "secrets/\ncache\n")
    write(repo.project / ".worktreeinclude", "\ufeff.env\r\nsecrets/\r\nnotes\r\n")
    for name in (".env", "secrets/-a b", "cache", "notes"):
        write(repo.project / name, name).chmod(0o600)
    write(repo.project / ".git/hooks/post-checkout", "echo no-lfs >&2; exit 3").chmod(0o755)
    pane = discussed(repo, "Branch: feature\nThe plan.")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("Pi has the plan", "post-checkout hook failed", "no-lfs")
    path = repo.root / "project-worktrees/feature"
    assert {each.name for each in path.iterdir()} == {".git", ".gitignore", ".env", "secrets"}
    assert (path / "secrets/-a b").read_text() == "secrets/-a b"
    assert (path / ".env").stat().st_mode & 0o777 == 0o600
