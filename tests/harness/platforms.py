"""Which tests run on which system, and in which kind of run. The others are deselected."""

import resource
from fnmatch import fnmatchcase

import pytest

from harness import LEFT_OUT, Policy, program, tool

DESCRIPTORS_FOR_TESTS = 1024
MACS_TMPDIR_BYTES = 49

# These count as if they had the marker `linux`.
LINUX_ONLY = [
    # The fake Herdr reads /proc.
    "tests/companion/*herdr*",
    "*/test_reports.py::test_a_failed_start_closes_its_pane",
    "*/test_reports.py::test_the_innermost_multiplexer_wins",
    # This one counts wake-ups in /proc.
    "*/test_several.py::test_events_follows_a_later_wrapper_to_its_end_and_does_not_poll",
    # Only a subreaper can find a daemon that has left our session.
    "*/test_processes.py::test_stop_ends_the_whole_tree",
    # This one opens descriptor 600, which is past a Mac's limit.
    "*/test_mac.py::test_a_command_that_runs_untouched_keeps_its_descriptors",
    # A Mac's disk refuses such a name.
    "*/test_removal.py::*a name that is not UTF-8*",
]

# What `tests/run --bsd` runs, unless it is given paths. It is a choice, to keep CI short.
BSD_RUN = [
    "tests/mac/*",
    "*/test_selection.py::test_the_harness_tells_*",
    "tests/system/test_wrapper.py::*",
    "tests/system/test_stall.py::*",
    "tests/scripting/test_ctl.py::*",
    "tests/companion/test_processes.py::*",
    "tests/companion/test_patterns.py::*",
    "tests/companion/test_reports.py::*",
    "*/test_cleaners.py::test_a_keeper_is_found_again_by_the_next_pi",
    "*/test_pane_chat.py::test_the_child_is_locked_and_its_merge_waits_for_the_parent",
    "*/test_worktrees.py::test_start_hands_over_*",
    "*/test_worktrees.py::test_cleanup_asks_first_*",
    "*/test_chat.py::test_a_question_leaves_the_run_*fullscreen*",
]

# These use a program through a shell script or the product, where the harness cannot see it.
UNDECLARED_PROGRAMS = {
    "*/test_removal.py::*": "git",
}

# `--quick` leaves these out, although they look for no program.
NOT_QUICK = [
    # pip builds the package, with tools that it fetches.
    "*/test_project.py::test_installing_gives_a_command*",
    # Each of these draws the banner for an hour of the Rig's time, which takes seconds.
    "*/test_signals.py::test_cases*-working]",
    # This one collects all the tests three times.
    "*/test_selection.py::test_each_platform_*",
]


def is_among(test, patterns):
    return any(fnmatchcase(test.nodeid, pattern) for pattern in patterns)


def is_selected(test, platform, is_bsd, has_paths):
    if test.get_closest_marker("linux") or is_among(test, LINUX_ONLY):
        return platform == "linux"
    if is_bsd:
        return has_paths or is_among(test, BSD_RUN)
    return not test.get_closest_marker("bsd")


def require_what_is_known(test):
    """Ends a test before its setup, if its marks or the tables say that it cannot run."""
    if test.get_closest_marker("agents"):
        tool("agents", "node_modules", "an agent other than Pi")
    if test.get_closest_marker("pythons"):
        tool("pythons", "3.15", "Python 3.9 to 3.15")  # tests/run links this one last.
    for pattern, name in UNDECLARED_PROGRAMS.items():
        if is_among(test, [pattern]):
            program(name)
    if Policy.is_quick and is_among(test, NOT_QUICK):
        pytest.skip(LEFT_OUT + "more time")


def allow_many_descriptors():
    """A Mac allows 256 at first, and some tests open more connections than that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, DESCRIPTORS_FOR_TESTS), hard))


def use_a_long_tmpdir(world):
    """Moves the sockets to a TMPDIR as long as a Mac's, which leaves little room for a name."""
    tmpdir = f"{world.root}/".ljust(MACS_TMPDIR_BYTES - 1, "T") + "/"
    world.runtime = world.runtime.rename(tmpdir)
    world.sockets = world.runtime / world.sockets.name
    world.env["TMPDIR"] = tmpdir
    world.env["INPUTLOCK_RUNTIME_DIR"] = str(world.sockets)
    # A Mac has no such variable, but it keeps a test out of the folder that real wrappers share.
    world.env["XDG_RUNTIME_DIR"] = str(world.runtime)
