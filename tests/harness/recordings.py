"""Short recordings of the real agents. `python -m harness.recordings`, in tests/, renews them.

Each is a list of phases: what the agent was doing by the end of it, and the output until then.
"""

import gzip
import json
import shlex

from harness import INPUTLOCK, PROJECT, hands_off, installed, until
from harness.agents import RECIPES
from harness.model import Call, Hold
from harness.world import World

FOLDER = PROJECT / "tests/recordings"
# The markers of every agent, as an answer might quote them.
DECOYS = (
    "esc to interrupt\n\nesc interrupt\n\nesc to cancel\n\nDo you want to proceed?\n\n"
    "Permission required, enter confirm\n\nPress enter to confirm\n\nAllow execution of it?\n\n"
)
ANSWER = "## Plan 计划\n\n- **read** the `code`\n- keep 🔒 wide\n\n```py\nprint('x')\n```\n\n"


def recording(name):
    phases = json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
    return [(activity, text.encode("latin-1")) for activity, text in phases]


def record(name):
    with World() as world:
        recipe, log, phases = RECIPES.get(name), world.root / "output", []
        argv = recipe.command(world) if recipe else [installed("pi", "pi"), "--tui-mode", name[3:]]
        # `script` sits inside the wrapper, so that the status query is answered as in real use.
        script = ["script", "-qfO", log, "-c", shlex.join(argv)]
        pane = world.pane(*INPUTLOCK, *script)

        def mark(activity):
            hands_off(1.5)
            phases.append((activity, log.stat().st_size))

        hold = Hold("Line {} of the answer, with a few more words to wrap.\n\n")
        tool = recipe.shell("touch x") if recipe else Call("bash", {"command": "seq 30"})
        world.model.on("the task", [ANSWER, hold, DECOYS], [ANSWER, DECOYS, "FINISHED"])
        world.model.on("the tool", [DECOYS, tool], "ALL DONE")
        pane.shows(recipe.ready if recipe else "%/")
        mark("idle")
        pane.submit("the task")
        until(lambda: hold.ticks > 20)
        mark("working")
        hold.release()
        pane.shows("Allow execution of it?")
        mark("idle")
        pane.submit("the tool")
        if recipe:
            pane.shows("touch x")
            hands_off(2.5)
            mark("blocked")
            pane.send("\r")
        pane.shows("ALL DONE")
        mark("idle")
        data = log.read_bytes().replace(
            bytes(world.root), b"/tmp/".ljust(len(bytes(world.root)), b"x")
        )
        ends = [data.index(b"\n") + 1, *(size for _, size in phases)]
        parts = [(a, data[i:j].decode("latin-1")) for (a, j), i in zip(phases, ends)]
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(parts).encode(), mtime=0))


if __name__ == "__main__":
    for name in ["pi-fullscreen", "pi-regular", *RECIPES]:
        record(name)
