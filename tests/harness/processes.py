"""Calls of the herdr_process tool, for the scripted model to make."""

import itertools

from harness.model import Call
from inputlock import Feature, Keeper, Loop, ProcessPlan, ProcessState

numbers = itertools.count(1)


def start(command, **more):
    return Call("herdr_process", {"action": "start", "command": command, **more})


def action(name, **more):
    return Call("herdr_process", {"action": name, **more})


def server(name, **more):
    return start(
        f"echo $$ >{name}.pid; echo up; exec sleep 1000", label=name, readyMatch="up", **more
    )


def pid_of(world, name):
    return int((world.project / f"{name}.pid").read_text())


def drive(world, pane, *calls):
    """Has the model make these calls in turn, and gives their results."""
    number = next(numbers)
    world.model.on(f"job {number}.", *calls, f"DONE {number}.")
    pane.submit(f"job {number}.")
    pane.shows(f"DONE {number}.")
    pane.unlocks()
    return world.model.tool_results()[-len(calls) :]


def keeper_for(ready_pattern):
    state = ProcessState(ProcessPlan(ready_pattern=ready_pattern))
    return Keeper(Feature("The log", Loop({}), print), state)
