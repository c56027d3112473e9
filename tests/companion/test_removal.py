"""Whether a linked worktree may be removed, judged on real git and without Pi."""

import signal

import pytest

from inputlock import (
    EXPORT_FOLDER,
    EXPORT_PREFIX,
    REMOVED_REF,
    Git,
    Loop,
    Refusal,
    RemovalCheck,
)

# Each case is a shell script that runs in the linked worktree, after this one.
SET_UP = """
git init -q -b main
printf '.env\\nbuild/\\n' >.gitignore
mkdir src docs
for name in a.txt b.txt src/c.txt docs/d.txt; do echo $name >$name; done
git add .
git commit -qm first
git worktree add -q -b feature ../linked
cd ../linked
own=$(git rev-parse --absolute-git-dir)
shared=$(git rev-parse --git-common-dir)
commit() { echo "$2" >"$1"; git add "$1"; git commit -qm "$2"; }
on_main() { (cd ../project; "$@"); }
diverge() { on_main commit a.txt theirs; commit a.txt ours; }
rebase_with() { GIT_EDITOR=true GIT_SEQUENCE_EDITOR="sed -i.old '$1'" git rebase -qi $2 main; }
without_reflogs() { git config core.logAllRefUpdates false; rm -r "$own/logs" "$shared/logs"; }
add_submodule() {
    git init -q ../library
    git -C ../library commit -q --allow-empty -m library
    on_main git -c protocol.file.allow=always submodule -q add ../library lib
    on_main git commit -qm submodule
    git merge -q main
}
strip_output() {
    git config filter.strip.clean "grep -v output"
    git config filter.strip.smudge cat
    commit .gitattributes '*.nb filter=strip'
    commit work.nb code
}
"""

REFUSED = {
    # Files
    "an edit": ("echo x >>a.txt", "a.txt"),
    "a staged edit": ("echo x >>a.txt; git add a.txt", "a.txt"),
    "an edit that only the index holds": (
        "echo x >>a.txt; git add a.txt; echo a.txt >a.txt",
        "a.txt",
    ),
    "a deletion": ("rm a.txt", "a.txt"),
    "an intent to add": ("echo x >new; git add -N new", "new"),
    "a staged file that is ignored": ("echo x >.env; git add -f .env", ".env"),
    "an untracked file that status hides": (
        "git config status.showUntrackedFiles no; echo x >src/new",
        "src/new",
    ),
    "skip-worktree": ("git update-index --skip-worktree a.txt; echo x >>a.txt", "a.txt"),
    "assume-unchanged": ("git update-index --assume-unchanged a.txt; echo x >>a.txt", "a.txt"),
    "core.ignoreStat": (
        "git config core.ignoreStat true; commit a.txt one; echo two >a.txt",
        "a.txt",
    ),
    "an edit with the same size and time": (
        "git config core.trustCtime false; touch -t 202001010000 a.txt; git status;"
        "echo A.TXT >a.txt; touch -t 202001010000 a.txt",
        "a.txt",
    ),
    "a monitor that reports nothing": (
        "git config core.fsmonitor \"printf 'token\\0' #\"; git status; git status; echo x >>a.txt",
        "a.txt",
    ),
    "an edit outside a sparse checkout": (
        "git sparse-checkout set src; mkdir docs; echo x >docs/d.txt",
        "docs/d.txt",
    ),
    "a new file outside a sparse index": (
        "git sparse-checkout set --sparse-index src; mkdir docs; echo x >docs/new",
        "docs/new",
    ),
    "a hidden file that became a folder": (
        "git update-index --skip-worktree a.txt; rm a.txt; mkdir a.txt; echo x >a.txt/new",
        "a.txt",
    ),
    "a hidden file that became a link": (
        "git update-index --assume-unchanged a.txt; ln -sf b.txt a.txt",
        "a.txt",
    ),
    "what a clean filter strips": ("strip_output; echo output >>work.nb; git add .", "work.nb"),
    "a mode that git is told to ignore": (
        "git config core.fileMode false; chmod +x a.txt",
        "a.txt",
    ),
    "a name that differs in case": ("git config core.ignoreCase true; echo x >A.TXT", "A.TXT"),
    "a name with a space and a quote": ("echo x >'a \"b\" 你'", 'a "b" 你'),
    "a name with a line break": ("echo x >'one\n!! two'", "!! two"),
    "a name that is not UTF-8": ("echo x >caf$(printf '\\351')", "caf"),
    "a name that is an option": ("echo x >./--force", "--force"),
    "a name that ends in a space": ("echo x >'z '", "files: z"),
    "a file of the user's beside our exports": (
        "mkdir -p .agents/eval; echo x >.agents/eval/notes.md",
        "notes.md",
    ),
    "a read-only folder": ("mkdir -p build/cache; chmod 500 build/cache", "build/cache"),
    "a folder that git sees elsewhere": (
        "cp -R . ../copy; git config extensions.worktreeConfig true;"
        'git config --worktree core.worktree "$PWD/../copy"; echo x >>a.txt',
        "core.worktree",
    ),
    # In progress
    "an autostash": (
        "commit b.txt b; echo x >>a.txt; rebase_with s/pick/edit/ --autostash",
        "rebase",
    ),
    "a rebase by patches": ("diverge; git rebase --apply main || true", "rebase"),
    "git am": ("diverge; git format-patch -1 --stdout main | git am || true", "git am"),
    "a merge with no changes": ("diverge; git merge -s ours --no-commit main", "merge"),
    "a cherry-pick": ("diverge; git cherry-pick main || git checkout HEAD a.txt", "cherry-pick"),
    "a revert": ("commit a.txt one; git revert -n HEAD; git checkout HEAD a.txt", "revert"),
    "a bisection": ("git bisect start", "bisection"),
    "another git command": ('touch "$own/index.lock"', "another git command"),
    "a lock": ("git worktree lock .", "locked"),
    # The git directory
    "a ref of its own": ("git update-ref refs/worktree/kept HEAD", "refs/worktree/kept"),
    "a ref of its own outside refs": ("git update-ref MY_HEAD HEAD", "MY_HEAD"),
    "settings of its own": (
        "git config extensions.worktreeConfig true; git config --worktree user.name me",
        "user.name",
    ),
    "a file in the git directory": ('echo x >"$own/notes.txt"', "notes.txt"),
    "a file in its info folder": ('mkdir "$own/info"; echo x >"$own/info/mine"', "info/mine"),
    "a protected branch": ("git checkout -qb master", "on master"),
    "a protected branch in another case": ("git checkout -qb Master", "on Master"),
    # Other repositories
    "a submodule in use": (
        "add_submodule; git -c protocol.file.allow=always submodule -q update --init",
        "submodule",
    ),
    "a submodule that was in use": (
        "add_submodule; git -c protocol.file.allow=always submodule -q update --init;"
        "git submodule -q deinit lib",
        "submodule",
    ),
    "a file in an unused submodule": ("add_submodule; echo x >lib/notes", "lib/notes"),
    "a repository in an ignored folder": ("git init -q build/dep", "build/dep"),
    "a bare repository in an ignored folder": ("git clone -q --bare . build/dep.git", "dep.git"),
    "a worktree in an ignored folder": ("git worktree add -q build/inner", "build/inner"),
    "a folder called .git": ("mkdir src/.git; echo x >src/.git/notes", "src"),
}

# In each, no branch holds a commit called "precious".
STRAYED = {
    "detached": "git checkout -q --detach; commit a.txt precious",
    "detached and left": "git checkout -q --detach; commit a.txt precious; git checkout -q feature",
    "left by a rebase": "git checkout -q --detach; commit a.txt precious; git rebase main feature",
    "left by --onto": "commit a.txt precious; commit b.txt b; git rebase --onto main HEAD~",
    "reset away": "commit a.txt precious; git reset -q --hard HEAD~",
    "reset away, with signatures shown": (
        "git config log.showSignature true; commit a.txt precious; git reset -q --hard HEAD~"
    ),
    "reset away with reflogs off": "without_reflogs; commit a.txt precious; git reset --hard HEAD~",
    "one of several": (
        "for name in one precious two; do commit a.txt $name; git reset -q --hard main; done"
    ),
    "under another": "commit a.txt precious; commit b.txt b; git checkout -qB feature main",
    "amended": "commit a.txt precious; git commit -q --amend -m other",
    "amended after its own entries expired": (
        "commit a.txt precious; git reflog expire --expire=now --all; git commit --amend -m other"
    ),
    "made in an aborted rebase": (
        "commit b.txt b; rebase_with s/pick/edit/; commit a.txt precious; git rebase --abort"
    ),
    "only in the branch's reflog": (
        "commit a.txt precious; git reset -q --hard main; git reset -q;"
        "git reflog expire --expire=now HEAD"
    ),
}

REMOVABLE = {
    "untouched": "",
    "committed": "commit a.txt one",
    "amended": "commit a.txt one; echo two >a.txt; git commit -qa --amend -m two",
    "rebased": "commit b.txt b; on_main commit a.txt theirs; git rebase -q main",
    "rebased through a conflict": (
        "git config rerere.enabled true; diverge; git rebase main || echo both >a.txt;"
        "git add .; GIT_EDITOR=true git rebase --continue"
    ),
    "rebased with its merges": "commit b.txt b; rebase_with s/pick/reword/ --rebase-merges",
    "after an aborted rebase": "diverge; git rebase main || git rebase --abort",
    "after a rebase that was aborted halfway": (
        "commit b.txt b; diverge; git rebase main || git rebase --abort"
    ),
    "rebased through a conflict, and later not": (
        "diverge; git rebase main || echo both >a.txt; git add .;"
        "GIT_EDITOR=true git rebase --continue; git commit -qa --amend -m solved;"
        "on_main commit a.txt again; git rebase main || git rebase --abort"
    ),
    "with reflogs off": "without_reflogs; commit a.txt one; git reset -q --hard",
    "with modes ignored and unchanged": (
        "echo x >run; chmod +x run; git add run; git commit -qm run; git config core.fileMode false"
    ),
    "after an aborted merge": "diverge; git merge main || git merge --abort",
    "squashed by a rebase": "commit a.txt one; commit a.txt two; rebase_with 2s/pick/squash/",
    "squashed by a reset": (
        "commit a.txt one; commit a.txt two; git reset --soft main; git commit -qm both"
    ),
    "squashed into main": (
        "commit a.txt one; on_main git merge --squash feature; on_main git commit -qm squashed"
    ),
    "merged with main": "commit b.txt b; on_main commit a.txt theirs; git merge --no-edit main",
    "after a cherry-pick and a revert": (
        "on_main commit a.txt theirs; git cherry-pick main; git revert --no-edit HEAD"
    ),
    "after a bisection": (
        "for n in 1 2 3; do commit a.txt $n; done;"
        "git bisect start HEAD main; git bisect run false; git bisect reset"
    ),
    "after a stash": "echo x >>a.txt; git stash -q",
    "after a fetch": "git fetch -q . main",
    "after an annotated tag": "GIT_EDITOR='echo release >' git tag -a v1",
    "after git add -e": "echo x >>a.txt; GIT_EDITOR=true git add -e; git commit -qm edited",
    "after a look at an old commit": "commit a.txt one; git checkout -q main~0; git checkout -q -",
    "after git gc": "commit a.txt one; git gc -q",
    "with a reset commit on a branch": "commit a.txt one; git branch kept; git reset --hard HEAD~",
    "with files named as refs are": "commit HEAD one; commit ORIG_HEAD two; commit feature three",
    "detached at a branch": "git checkout -q --detach main",
    "sparse": "git sparse-checkout set src",
    "sparse, with a sparse index": "git sparse-checkout set --sparse-index src",
    "sparse no longer": "git sparse-checkout set src; git sparse-checkout disable",
    "with a split index": "git config core.splitIndex true; commit a.txt one",
    "with an unedited skip-worktree file": "git update-index --skip-worktree a.txt",
    "with converted line endings": "git config core.autocrlf true; rm a.txt; git checkout a.txt",
    "with CRLF that was committed before text=auto": (
        "printf 'x\\r\\n' >dos.txt; git add .; commit .gitattributes '* text=auto'"
    ),
    "with a filter that hides nothing": "strip_output",
    "with a filtered binary file": (
        "git config filter.same.clean cat; printf '\\377\\0\\r\\n\\n' >x.bin; git add .;"
        "commit .gitattributes '*.bin filter=same'"
    ),
    "with a filtered link": "strip_output; ln -s work.nb link.nb; git add .; git commit -qm link",
    "with an unused submodule": "add_submodule",
    "with odd names": "commit ' a\n\"b\" ' one; commit caf$(printf '\\351') two",
    "with an empty folder": "mkdir empty",
    "with a link to a repository": "mkdir build; ln -s ../../project build/link",
    "with the empty .git of uv's cache": "mkdir -p build/sdists; touch build/sdists/.git",
}


@pytest.fixture
def check(world):
    """Runs a script in a new linked worktree, and then the check."""
    loop = Loop(world.env)
    loop.places.claim("wrapper")

    def check(script, folder="linked"):
        done = world.run("sh", "-ec", SET_UP + script)
        assert done.returncode == 0, done.stdout + done.stderr
        return loop.run(RemovalCheck(loop, str(world.root / folder)).run())

    yield check
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    loop.places.release()


@pytest.mark.parametrize("case", REFUSED)
def test_what_no_ref_holds_is_refused_by_name(check, case):
    script, name = REFUSED[case]
    with pytest.raises(Refusal) as refusal:
        check(script)
    assert name in str(refusal.value)


@pytest.mark.parametrize("case", REMOVABLE)
def test_an_ordinary_worktree_passes_and_git_agrees(world, check, case):
    removal = check(REMOVABLE[case])
    world.git("worktree", "remove", removal.checkout.path, cwd=removal.main)
    assert not (world.root / "linked").exists()


@pytest.mark.parametrize("case", STRAYED)
def test_a_commit_that_no_branch_holds_is_kept_until_git_lets_it_expire(world, check, case):
    removal = check(STRAYED[case])
    loop = Loop(world.env)
    loop.catch()
    loop.run(Git(loop, removal.main).keep(removal.strays, "a test"))
    world.git("worktree", "remove", removal.checkout.path)
    world.git("branch", "-D", "feature")
    world.git("gc", "--prune=now")
    kept = world.git("rev-list", "--walk-reflogs", REMOVED_REF).split()
    assert "precious" in world.git("log", "--format=%s", *kept)
    world.git("reflog", "expire", "--expire-unreachable=now", "--all")
    assert "precious" not in world.git("log", "--format=%s", "--all", "--reflog")


def test_nothing_is_kept_of_commits_that_a_branch_holds(check):
    assert check("commit a.txt one; git branch kept; git reset --hard HEAD~").strays == []


def test_a_branch_that_git_lists_in_another_spelling_is_not_the_worktrees_own(world, check):
    """The link stands for a disk that folds case, where Team/x opens the file team/x."""
    script = """
        git branch team/x
        ln -s team "$shared/refs/heads/Team"
        git symbolic-ref HEAD refs/heads/Team/x
        mkdir ../bin
        printf '#!/bin/sh\n[ "$1" = for-each-ref ] || exec %s "$@"\n%s "$@" | sed /^Team/d\n' \
            "$(command -v git)" "$(command -v git)" >../bin/git
        chmod +x ../bin/git
    """
    world.env["PATH"] = f"{world.root / 'bin'}:{world.env['PATH']}"
    removal = check(script)
    assert removal.checkout.branch == "Team/x" and not removal.is_listed


def test_80000_files(world, check):
    script = """
        blob=$(git rev-parse HEAD:a.txt)
        seq 80000 | sed "s|.*|100644 $blob\ta/rather/long/path/to/the/source/file-&.txt|" |
            git update-index --index-info
        git commit -qm many
        git sparse-checkout set src
    """
    assert check(script).commits_only_here == 1


def test_ignored_files_and_our_exports_are_left_to_the_question(check):
    export = f"{EXPORT_FOLDER}/{EXPORT_PREFIX}20260101-000000.md"
    removal = check(
        f"mkdir -p build {EXPORT_FOLDER} src/{EXPORT_FOLDER};"
        f"touch .env build/out {export} src/{export}"
    )
    assert removal.ignored == [".env", "build/"]
    assert removal.exports == [export, f"src/{export}"]


@pytest.mark.parametrize(
    ("script", "count"),
    [
        ("", 2),
        ("git branch other HEAD~", 1),
        ("git tag kept", 0),
        ("git update-ref refs/remotes/origin/feature HEAD", 0),
        ("git symbolic-ref refs/heads/alias refs/heads/feature", 2),
        ("git branch -m 'feat/a]b'", 2),
    ],
)
def test_commits_that_only_its_branch_holds_are_counted(check, script, count):
    assert check(f"commit a.txt one; commit a.txt two; {script}").commits_only_here == count


def test_the_main_checkout_is_refused(check):
    with pytest.raises(Refusal, match="main checkout"):
        check("", folder="project")


@pytest.mark.parametrize("folder", ["my tree 你", "ends in a space "])
def test_a_worktree_with_an_odd_path(world, check, folder):
    removal = check(f"git worktree move . '../{folder}'", folder)
    assert removal.checkout == (str(world.root / folder), "feature")
