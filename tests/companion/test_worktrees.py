"""/herdr-worktree, with real git."""

import pytest

from harness import until
from harness.herdr import Herdr
from harness.model import Fail, Hold, text_of
from harness.world import write


@pytest.fixture
def repo(world):
    write(world.project / ".gitignore", ".env\n")
    world.git("init", "-b", "main")
    world.git("add", ".")
    world.git("commit", "-m", "first")
    return world


def discussed(world, *plans):
    pane = world.pi(rows=40)
    world.model.on("private discussion", "AGREED")
    pane.submit("private discussion")
    pane.shows("AGREED")
    world.model.on("Assistant: AGREED", *plans, needs_tools=False)
    return pane


def says(pane, command, words):
    pane.submit(f"/herdr-worktree {command}")
    until(lambda: words in " ".join(pane.text().split()), pane.text)


def test_start_hands_over_the_edited_plan_alone(repo):
    pane = discussed(repo, "Branch: feat/a;b#c\n\nBuild the thing.")
    repo.model.on("Build the thing", [Hold()])
    says(pane, "start", "Review the plan")
    pane.press(" Edited.\r")
    pane.shows("Pi has the plan")
    child = repo.tmux.panes()[1]
    child.banner_shows("WATCH")
    (request,) = until(lambda: repo.model.asked("Build the thing"))
    assert [text_of(m) for m in request["messages"][1:]] == ["Build the thing. Edited."]
    path = repo.status(child)["directory"]
    assert repo.git("branch", "--show-current", cwd=path) == "feat/a;b#c" == child["window_name"]
    assert "Build the thing" not in "".join(
        p.read_text() for p in repo.pi_folder.glob("sessions/*project--/*")
    )
    until(lambda: not list(repo.home.glob(".local/state/inputlock/plans/*")))
    says(pane, "start feat/a;b#c", "already has a worktree")


def test_commands_that_are_refused_at_once(repo):
    pane = repo.pi(rows=40)
    says(pane, "start master", "cannot be started on master")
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


def test_the_edited_plan_is_kept_when_git_refuses_the_branch(repo):
    repo.git("branch", "feat/x")
    pane = discussed(repo, "Branch: feat\nThe plan.")
    says(pane, "start", "Review the plan")
    pane.press(" Mine.\r")
    pane.shows("plans/")
    (kept,) = repo.home.glob(".local/state/inputlock/plans/*")
    assert kept.read_text() == "Branch: feat\n\nThe plan. Mine."
    assert len(repo.git("worktree", "list").splitlines()) == 1


def test_esc_cancels_the_plan_and_a_failing_hook_leaves_no_worktree(repo):
    hook = "#!/bin/sh\necho the hook says no >/dev/stderr; exit 1"
    write(repo.project / ".git/hooks/post-checkout", hook).chmod(0o755)
    pane = discussed(repo, [Hold()], "Branch: feature\nThe plan.")
    says(pane, "start", "Writing the plan")
    until(lambda: len(repo.model.requests) == 2)
    pane.press("\x1b")
    pane.shows("cancelled")
    says(pane, "start", "Review the plan")
    pane.press("\r")
    pane.shows("the hook says no")
    assert repo.git("branch", "--format=%(refname:short)") == "main"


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


def test_cleanup_refuses_to_lose_anything(repo):
    repo.git("config", "status.showUntrackedFiles", "no")
    path, pane = linked(repo)
    stray = write(path / "notes.txt", "unsaved")
    says(pane, "cleanup", "untracked files: notes.txt")
    stray.unlink()
    repo.git("worktree", "lock", path)
    says(pane, "cleanup", "is locked")
    repo.git("worktree", "unlock", path)
    (path / "cache").mkdir(0o500)
    says(pane, "cleanup", "folders are read-only")
    (path / "cache").rmdir()
    repo.git("checkout", "-b", "master", cwd=path)
    says(pane, "cleanup", "this worktree is on master")
    repo.git("checkout", "--detach", cwd=path)
    repo.git("commit", "--allow-empty", "-m", "loose", cwd=path)
    says(pane, "cleanup --keep-branch", "1 commit(s) on no branch")
    assert path.exists()


def test_cleanup_asks_first_and_looks_again_after_the_answer(repo):
    path, pane = linked(repo)
    write(path / ".env", "KEY=1")
    says(pane, "cleanup", "These ignored files go with it: .env")
    pane.press("\x1b")
    pane.lacks("Remove this worktree?")
    says(pane, "cleanup", "Remove this worktree?")
    repo.git("commit", "--allow-empty", "-m", "meanwhile", cwd=path)
    pane.press("\r")
    pane.shows("changed meanwhile")
    assert (path / ".env").exists()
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
