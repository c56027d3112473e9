"""Linux runs every test of the product, and a Mac all but those of what only Linux has."""

import subprocess
import sys
from fnmatch import filter as matching

from harness import PROJECT
from harness.platforms import BSD_RUN, LINUX_ONLY


def collected(*options):
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", *options]
    listing = subprocess.check_output(command, cwd=PROJECT, text=True)
    return {line for line in listing.splitlines() if line.startswith("tests/")}


def test_each_platform_gets_its_tests_and_each_listed_pattern_names_one():
    on_linux = collected("--platform=linux")
    on_a_mac = collected("--platform=darwin")
    everything = collected("--noconftest")
    assert everything - on_linux == set(matching(everything, "tests/mac/test_bsd_mode.py::*"))
    assert on_a_mac < on_linux
    assert matching(on_linux - on_a_mac, "*::test_a_log_on_a_full_disk*")
    assert [pattern for pattern in LINUX_ONLY if matching(on_a_mac, pattern)] == []
    assert [pattern for pattern in LINUX_ONLY + BSD_RUN if not matching(everything, pattern)] == []
