"""Steps that tests of `inputlock ctl` share."""

import subprocess

from harness import INPUTLOCK
from harness.puppet import Puppet


def wrapped(world, name="puppet", *options):
    puppet = Puppet(world, name)
    pane = world.pane(*INPUTLOCK, *options, *puppet.argv)
    puppet.say("\x1b[?2004hready")
    pane.shows("ready")
    return puppet, pane


def background(world, *argv, **options):
    """A command that is ended with the test, if it still runs then."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    process = subprocess.Popen(argv, env=world.env, cwd=world.project, text=True, **options)
    world.enter_context(process)
    world.callback(process.terminate)
    return process


def in_background(world, *arguments):
    return background(world, *world.ctl_command(*arguments))
