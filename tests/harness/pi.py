"""Steps that tests of real Pi and its side chat share."""

from harness.model import Hold

ALT_W = "\x1bw"
TITLE = "╭─ side chat ·"
SETUPS = {
    "fullscreen": ("pi", "--tui-mode", "fullscreen"),
    "regular": ("pi", "--tui-mode", "regular"),
    "oldest": ("pi-oldest",),
}
GATE = """pi.on("tool_call", async (event, ctx) => {
    if (!(await ctx.ui.confirm("Allow it?", event.toolName)))
        return { block: true, reason: "denied" };
})"""


def working(world, *arguments, then="FINISHED", **options):
    hold = Hold("word{} ")
    world.model.on("long task", [hold, then])
    pane = world.pi(*arguments, **options)
    pane.submit("long task")
    pane.shows("word2")
    return pane, hold


def ask(pane, question, answer=None):
    pane.shows(TITLE)
    pane.send(question + "\r")
    if answer:
        pane.shows(answer, "Esc closes")


def opened(world, *arguments, **options):
    pane, hold = working(world, *arguments, **options)
    pane.send(ALT_W)
    pane.shows(TITLE)
    return pane, hold


def pis(pane):
    """The main Pi, then the side one."""
    commands = {pid: line for pid, line in pane.processes().items() if "(inputlock)" not in line}
    pids = [pid for pid, command in commands.items() if command.split()[0] in ("pi", "pi-rpc")]
    first = pane.pid()
    return sorted(pids, key=lambda pid: (pid < first, pid))  # Pids start again at their limit.


def saved(world):
    """The text of all of Pi's session files."""
    return "".join(path.read_text() for path in world.pi_folder.glob("sessions/*/*"))
