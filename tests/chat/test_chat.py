"""The side chat around real Pi, in tmux, while the main run streams."""

import base64
import json
import os
import signal

import pytest

from harness import hands_off, is_alive, until
from harness.model import Call, Fail, Hold, Think, text_of
from harness.pi import ALT_W, GATE, SETUPS, TITLE, ask, opened, pis, saved, working
from harness.processes import start
from harness.terminals import TOGGLE, pasted
from harness.world import write


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_a_question_leaves_the_run_the_screen_and_the_session_alone(world, setup):
    hold = Hold("line {}\n\n", every=0.03)
    world.model.on("long task", [hold, "FINISHED"])
    world.model.on(
        "what now",
        [Think("SECRET THOUGHT"), "# Heading\nIt is **busy** 你好 \x1b[2J\x1b]0;evil\x07"],
    )
    pane = world.pi(*setup[1:], version=setup[0])
    pane.submit("long task")
    pane.shows("line 2")
    assert len(pis(pane)) == 1
    pane.press("/btw what now\r")
    pane.shows(
        TITLE, "› what now", "▸ thinking", "It is busy 你好 ␛[2J␛]0;evil␇", "Working", "🔒 WATCH"
    )
    assert "SECRET" not in pane.text() and pane["pane_title"] != "evil"
    until(lambda: hold.ticks > 60)
    hold.release()
    pane.lacks("Working")
    pane.send("\x1b[27u\x1b[27u\x1b[<0;5;5M")
    pane.lacks(TITLE)
    pane.shows("FINISHED")
    lines = [line.strip() for line in pane.history() if line.strip().startswith("line ")]
    first = 1 if pane["alternate_on"] == "0" else int(lines[0].split()[1])
    assert lines == [f"line {number}" for number in range(first, hold.ticks + 1)]
    assert not [line for line in pane.history() if "side chat" in line or "WATCH" in line]
    assert pane["mouse_any_flag"] == pane["alternate_on"]
    assert "what now" not in saved(world) and len(list(world.pi_folder.glob("sessions/*/*"))) == 1
    pane.press(ALT_W)
    (side,) = until(lambda: pis(pane)[1:])
    world.run("kill", pis(pane)[0])
    pane.shows("[exit")
    until(lambda: not is_alive(side) and not world.leftovers())
    assert len(world.model.requests) == 2


@pytest.mark.parametrize("adds_tools", [False, True])
def test_the_request_begins_as_the_main_one_does(world, adds_tools):
    compat = {"supportsMidConvoSystemMessages": True, "supportsMidConvoToolAdditions": True}
    world.set_up_pi(model={"reasoning": True, "compat": compat if adds_tools else {}})
    world.model.on("long task", Call("bash", {"command": "echo begun; sleep 1000"}))
    world.model.on(
        "side question",
        Call("peek_main", {"lines": 1}),
        Call("peek_main", {"since_fork": True}),
        "ANSWERED",
    )
    pane = world.pi("--thinking", "high", "--api-key", "the-key", "--model", "p/m")
    pane.submit("long task")
    pane.shows("begun", "WATCH")
    pane.send(ALT_W)
    ask(pane, "side question", "ANSWERED")
    main, side = world.model.requests[:2]
    assert side["messages"][: len(main["messages"])] == main["messages"]
    assert side["tools"][: len(main["tools"])] == main["tools"]
    assert (side["tools"] == main["tools"]) == adds_tools
    assert (side["model"], side["reasoning_effort"]) == ("m", "high")
    assert set(world.model.keys) == {"Bearer the-key"}
    stand_in, latest, since = world.model.tool_results()
    assert "still running" in stand_in
    assert latest == "The main agent is working.\n[tool] bash echo begun; sleep 1000"
    assert since.endswith("Nothing new.")
    said = [text_of(message) for message in side["messages"] if message["role"] == "user"]
    assert said[1].startswith("Everything above") and str(world.project) in said[1]
    assert said[2] == "side question" and "read-only" in said[3]
    assert "Everything above" not in pane.text()


def test_the_read_only_lane(world):
    write(world.project / "notes.txt", "the needle")
    write(world.config, {"readOnlyExtensionAllowlist": ["bash"]})
    touch = Call("bash", {"command": "touch made"})
    world.model.on(
        "look", Call("grep", {"pattern": "needle"}), Call("read", {"path": "gone"}), touch, "SEEN"
    )
    world.model.on(
        "insist", [touch, Call("ls", {}), Call("write", {"path": "made", "content": ""})], [Hold()]
    )
    pane, _ = opened(world)
    ask(pane, "look", "SEEN")
    found, failed, blocked = world.model.tool_results()
    assert "the needle" in found and "Do not repair" in failed and "bash is blocked" in blocked
    pane.shows("✓ grep needle", "✗ read gone · failed", "⊘ bash touch made · blocked")
    assert pane.text().count("Ctrl+T allows this") == 1
    ask(pane, "insist", "🚧 The answer was ended after two blocked calls.")
    world.model.on("once more", "CALM")
    ask(pane, "once more", "CALM")
    assert "this turn ends here" in world.model.tool_results()[-1]
    assert not (world.project / "made").exists()


def test_edit_mode_asks_before_touching_what_the_main_agent_wrote(world):
    def writing(path, content):
        return Call("write", {"path": path, "content": content})

    world.model.on("long task", writing("main.txt", "main"), [Hold("word{} ")])
    overwrite = Call("bash", {"command": "echo side > main.txt"})
    world.model.on(
        "change", writing("own.txt", "side"), overwrite, writing("main.txt", "agreed"), "CHANGED"
    )
    pane = world.pi()
    pane.submit("long task")
    pane.shows("word2")
    pane.send(ALT_W + "\x14")
    pane.shows("side chat · edit")
    ask(pane, "change")
    pane.shows("The main agent wrote main.txt")
    pane.press("\r\x1b[B\r")
    pane.shows("main.txt · declined", "The main agent wrote main.txt")
    assert (world.project / "main.txt").read_text() == "main"
    pane.press("y")
    pane.shows("CHANGED")
    assert [(world.project / name).read_text() for name in ("own.txt", "main.txt")] == [
        "side",
        "agreed",
    ]
    ask(pane, "/edit", "read-only")


def test_ctrl_o_shows_the_diff_of_an_edit(world):
    write(world.project / "own.txt", "before\n")
    edits = [{"oldText": "before", "newText": "after"}]
    world.model.on("change", Call("edit", {"path": "own.txt", "edits": edits}), "CHANGED")
    pane, _ = opened(world)
    pane.send("\x14")
    ask(pane, "change", "CHANGED")
    assert "after" not in pane.text()
    pane.send("\x0f")
    pane.shows("-1 before", "+1 after")


def test_dialogs_on_both_sides(world):
    world.extension(
        "gate",
        GATE + ';pi.on("tool_result", async (_, ctx) => '
        'ctx.ui.notify(await ctx.ui.input("Why?"), "warning"))',
    )
    hold = Hold("word{} ")
    world.model.on("long task", [hold, Call("bash", {"command": "touch ran"})])
    world.model.on("list", Call("ls", {}), "LISTED")
    pane = world.pi()
    pane.submit("long task")
    pane.shows("word2")
    pane.send(ALT_W)
    ask(pane, "list")
    pane.shows("Allow it?", "Esc cancels")
    pane.press("\x1b[B\r")
    pane.shows("Why?")
    pane.press("because\r")
    pane.shows("LISTED", " because")
    hold.release()
    pane.shows("main agent has a dialog open")
    pane.press("another\r")
    pane.shows(" ok", "Esc closes")
    pane.send("\x1b[27u\r")
    pane.banner_shows("Enter ignored")
    assert not (world.project / "ran").exists()
    pane.press("\r")
    until((world.project / "ran").exists)


def test_esc_stops_the_answer_and_hands_back_the_queue(world):
    world.model.on("slow one", [Hold("side{} ")])
    pane, _ = opened(world)
    ask(pane, "slow one\rqueued")
    pane.shows("side3", "1 queued")
    pane.send("\x1b")
    pane.shows("stopped", "› queued", "Esc closes")
    pane.send("\x15another\r")
    pane.shows(" ok", "Esc closes")
    pane.send("\x1b[A\x1b[A\x1b[A\x1b[B\r")
    until(lambda: world.model.asked("queued"), pane.text)


def test_a_long_answer_finishes_while_hidden_and_then_scrolls(world):
    answer = Hold()
    world.model.on("long one", [answer, "".join(f"row {number}\n" for number in range(60))])
    pane, _ = opened(world)
    pane.send("long one\r" + ALT_W)
    pane.lacks(TITLE)
    answer.release()
    pane.banner_shows("side chat finished")
    pane.send(ALT_W)
    pane.shows("row 59")
    pane.send("\x1b[5~\x1b[1;2A\x1b[<64;5;5M\x1b[<64;5;27M")
    pane.shows("[↑20]", "↑20 · PgDn/Wheel ↓")
    pane.send("next one\r")
    pane.shows("› next one", " ok")
    assert "[↑" not in pane.text()


def test_the_chat_follows_resizes(world):
    pane, _ = opened(world)
    ask(pane, "question", " ok")
    for rows, columns in [(12, 40), (4, 20), (40, 120)]:
        pane.resize(rows, columns)
        until(lambda: TITLE in pane.lines()[0], pane.text)
        pane.banner_shows("WATCH")
        pane.shows("›")
    pane.send("\x1b[27u\x1b[27u")
    pane.lacks(TITLE)
    pane.shows("Working", "long task")


@pytest.mark.parametrize("way", ["xclip", "ssh"])
def test_select_and_copy(world, way):
    write(world.root / "bin/xclip", f"#!/bin/sh\ncat >{world.root}/clipboard").chmod(0o755)
    world.env.update(PATH=f"{world.root}/bin:{world.env['PATH']}", DISPLAY=":none")
    world.env.update({"SSH_CONNECTION": "1"} if way == "ssh" else {})
    world.tmux("set", "-g", "set-clipboard", "on")
    world.model.on("speak", "alpha beta gamma")
    pane, _ = opened(world)
    ask(pane, "speak", "gamma")
    pane.send("\x03")
    pane.shows("nothing is selected")
    pane.send("\x1b[<0;9;4M\x1b[<32;12;4M\x1b[<0;12;4m\x03")
    pane.shows("copied")
    assert "\x1b[7mbeta" in "".join(pane.lines("-e"))
    copied = world.tmux("show-buffer") if way == "ssh" else (world.root / "clipboard").read_text()
    assert copied == "beta"
    assert "Working" in pane.text()


def test_an_export_holds_the_fork_and_the_unfinished_answer(world):
    world.model.on("first side", "ONE")
    world.model.on("second side", ["half an ", Hold()])
    pane, _ = opened(world)
    ask(pane, "first side", "ONE")
    ask(pane, "second side")
    pane.shows("half an")
    pane.send("\x1be/export\r")
    pane.shows("exported to .agents/eval/pi-better-btw-")
    exports = until(lambda: (found := [*world.project.glob(".agents/eval/*.md")])[1:] and found)
    text = exports[0].read_text()
    parts = [
        "## Fork context",
        "long task",
        "## Framing",
        "Everything above",
        "first side",
        "ONE",
        "half an",
    ]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)


def test_refork_new_and_back(world):
    world.model.on("first side", "ONE")
    world.model.on("second side", ["half an ", Hold()])
    pane, hold = opened(world)
    ask(pane, "first side", "ONE")
    ask(pane, "second side")
    pane.shows("half an")
    hold.release()
    pane.unlocks()
    pane.send("\x1br")
    ask(pane, "third side", " ok")
    assert "FINISHED" in json.dumps(world.model.requests[-1]) and "ONE" not in pane.text()
    pane.send("/new\r")
    pane.shows("A blank chat")
    ask(pane, "/usr/bin is what", " ok")
    assert "long task" not in json.dumps(world.model.requests[-1])
    assert world.model.asked("/usr/bin is what")
    until(lambda: len(pis(pane)) == 2)
    ask(pane, "/back", "third side")
    ask(pane, "fourth side")
    assert "third side" in json.dumps(until(lambda: world.model.asked("fourth side")))


def test_a_mistyped_command_a_cleared_draft_and_help(world):
    pane, _ = opened(world)
    ask(pane, "/mrege")
    pane.shows("/mrege is no command")
    pane.send("a draft\x03")
    pane.shows("cleared; Up brings it back")
    ask(pane, "/help")
    pane.shows("/merge [PROMPT]", "/refork")


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_a_merge_waits_for_the_run_and_arrives_once(world, version):
    world.model.on("side question", [Think("THOUGHT"), Call("ls", {})], "SIDE ANSWER")
    world.model.on("act on it", "ACTED")
    pane, hold = opened(world, version=version)
    ask(pane, "/merge", "no new answer")
    ask(pane, "side question", "SIDE ANSWER")
    ask(pane, "/btw merge")
    pane.shows("What should the main agent do")
    pane.send("act on it\r" + ALT_W)
    pane.banner_shows("merge waits")
    assert not world.model.asked("act on it")
    hold.release()
    pane.shows("FINISHED", "ACTED")
    (request,) = world.model.asked("act on it")
    merged, prompt = (text_of(message) for message in request["messages"][-2:])
    assert (
        merged.endswith("User: side question\n\nAssistant: SIDE ANSWER") and prompt == "act on it"
    )
    pane.submit("/btw merge again")
    pane.shows("no new answer")
    assert saved(world).count("SIDE ANSWER") == 1


def test_a_merge_takes_the_whole_answer_and_does_not_restart_a_stopped_run(world):
    answer, second = Hold(), Hold()
    world.model.on("side question", [answer, "SIDE ANSWER"], "AGAIN")
    world.model.on("act on it", [second, "ACTED"])
    pane, _ = opened(world)
    ask(pane, "side question\r/merge act on it")
    pane.shows("merge waits (/unmerge) · working")
    answer.release()
    pane.banner_shows("merge waits")
    pane.send(ALT_W)
    pane.press(TOGGLE + "\x1b")
    pane.shows("aborted", "the merge is withdrawn")
    assert not world.model.asked("act on it") and not list(world.state.glob("merges/*/*"))
    pane.submit("/merge act on it")
    assert "SIDE ANSWER" in json.dumps(until(lambda: world.model.asked("act on it")))
    pane.send(ALT_W)
    ask(pane, "side question", "AGAIN")
    pane.send("/merge once more\r" + ALT_W)
    pane.press("a dropped follow-up")
    second.release()
    until(lambda: world.model.asked("once more"))
    pane.unlocks()
    pane.banner_shows("a dropped follow-up")
    assert not world.model.asked("follow-up")


def test_a_merge_goes_only_to_the_conversation_it_came_from(world):
    world.model.on("side question", "SIDE ANSWER")
    world.model.on("act on it", "ACTED")
    pane = world.pi()
    pane.submit("hello")
    pane.shows(" ok")
    pane.submit("/side ask side question")
    pane.shows("SIDE ANSWER", "Esc closes")
    pane.send(ALT_W)
    pane.press("/new\r")
    pane.shows("New session")
    pane.submit("/btw merge act on it")
    pane.shows("The merge is kept")
    assert not world.model.asked("act on it")
    pane.press("\x04")
    pane.shows("[exit 0]")
    pane = world.pi("-c")
    pane.shows('A side chat was kept, with "act on it"')
    pane.submit("/merge")
    pane.shows("ACTED")
    assert len(world.model.asked("act on it")) == 1


def test_a_model_error_and_a_crash_lose_nothing_and_can_be_retried(world):
    world.model.on("first side", Fail(400), "ONE")
    world.model.on("second side", ["partly ", Hold()], "TWO")
    pane, _ = opened(world)
    ask(pane, "first side", "scripted failure")
    ask(pane, "", "ONE")
    ask(pane, "second side")
    pane.shows("partly")
    pane.send("typed meanwhile")
    pane.shows("typed meanwhile")
    os.kill(pis(pane)[1], signal.SIGKILL)
    pane.shows("The side Pi ended with status 137", "ONE", "│› second side", "│  typed meanwhile")
    ask(pane, "", "TWO")
    assert "ONE" in json.dumps(world.model.requests[-1])


def test_esc_frees_the_chat_from_a_stalled_side_pi(world):
    pane, _ = opened(world)
    ask(pane, "question", " ok")
    os.kill(pis(pane)[1], signal.SIGSTOP)
    ask(pane, "stalled")
    pane.shows("Esc stops")
    pane.send("\x1b")
    pane.shows("stopped", "Esc closes")
    world.model.on("after that", "RECOVERED")
    pane.shows("stopped", "│› stalled")
    ask(pane, "\x15after that", "RECOVERED")
    assert "Working" in pane.text()


def test_a_project_layer_counts_only_once_agreed(world):
    config = {"readOnlyExtensionAllowlist": ["extra"], "promptPack": {"focusAnchor": "anchor.md"}}
    write(world.project / ".pi/pi-better-btw/config.json", config)
    anchor = write(world.project / ".pi/pi-better-btw/anchor.md", "PROJECT ANCHOR")
    pane, _ = opened(world)

    def is_anchored(answer):
        if answer:
            pane.shows("Use this project's", "would allow extra")
            pane.press(answer)
        ask(pane, "question", " ok")
        anchored = "PROJECT ANCHOR" in json.dumps(world.model.requests[-1])
        pane.send("\x1br")
        pane.lacks("› question")
        return anchored

    assert [is_anchored(answer) for answer in ("\r", "\x1b[B\r", "")] == [False, True, True]
    anchor.write_text("PROJECT ANCHOR, changed")
    pane.press("\x1br")
    pane.shows("Use this project's")


def test_another_owner_of_btw_and_a_replaced_extension(world):
    package = world.root / "pi-better-btw"
    write(package / "package.json", {"name": "pi-better-btw", "pi": {"extensions": ["index.js"]}})
    handler = '{ handler: async (_, ctx) => ctx.ui.notify("THEIRS") }'
    write(package / "index.js", f'export default (pi) => pi.registerCommand("btw", {handler});')
    world.set_up_pi(packages=[str(package)])
    pane = world.pi()
    pane.shows("inputlock replaces pi-better-btw", "pi remove", str(package))
    pane.submit("/btw x")
    pane.shows("THEIRS")
    world.model.on("long task", [Hold()])
    pane.press("long task\r")
    pane.banner_shows("WATCH")
    pane.press("/btw help\r")
    pane.shows(TITLE, "Ask about the run")


def test_the_chats_key_can_be_changed_and_the_toggle_works_inside_it(world):
    write(world.config, {"sideChatKey": "f6"})
    pane, _ = working(world)
    pane.send("\x1b[17~")
    pane.shows(TITLE, "F6 hides")
    pane.send("\x1b[17~")
    pane.lacks(TITLE)
    pane.press("\x1b[17~")
    pane.shows(TITLE)
    pane.send(TOGGLE)
    pane.banner_shows("OVERRIDE")


def test_the_toggle_and_esc_stop_the_run_under_the_chat(world):
    pane, _ = opened(world)
    pane.press(TOGGLE + "\x1b")
    pane.shows("aborted")
    pane.lacks(TITLE)


@pytest.mark.parametrize("has_a_commit", [False, True])
def test_diff_attaches_the_working_trees_changes(world, has_a_commit):
    world.git("init")
    write(world.project / "old.txt", "as it was\n")
    world.git("add", ".")
    if has_a_commit:
        world.git("commit", "-m", "first")
    write(world.project / "old.txt", "as it is\n")
    write(world.project / "new.txt", "not read")
    pane, _ = opened(world)
    ask(pane, "/diff is it right?", "changes are attached")
    (request,) = until(lambda: world.model.asked("is it right?"))
    assert all(text in str(request) for text in ("+as it is", "new.txt"))
    assert "not read" not in str(request)
    write(world.project / "old.txt", "a long line\n" * 100_000)
    ask(pane, "/diff", "only the first 64 KB")
    assert len(str(until(lambda: world.model.asked("changed so far")))) < 150_000


@pytest.mark.parametrize("flags", [[], ["--no-session"]])
def test_after_a_restart_the_chat_is_there_if_the_conversation_is(world, flags):
    world.model.on("side question", "SIDE ANSWER")
    pane = world.pi(*flags)
    world.ctl("ask", "the main task")
    pane.press(ALT_W)
    ask(pane, "side question", "SIDE ANSWER")
    world.run("kill", world.status()["id"])
    pane.shows("[exit")
    assert len(list(world.state.glob("chats/*"))) == (not flags)
    if not flags:
        pane = world.pi("-c")
        pane.press(ALT_W)
        pane.shows("SIDE ANSWER", "from earlier")
        ask(pane, "a later question")
        assert "SIDE ANSWER" in str(until(lambda: world.model.asked("a later question")))


def test_a_steer_names_the_files_that_edit_mode_really_changed(world):
    for name in ("a.txt", "failed.txt", "same.txt", "one.log", "two.log", "gone.txt", "run.sh"):
        write(world.project / name, "kept" if name in ("same.txt", "two.log") else "old")
    edits = [{"oldText": "not there", "newText": "new"}]
    write(world.project / "[id]/page.js", "old")
    write(world.project / "part1.md", "old")
    script = "sed -i.bak s/old/new/ a.txt same.txt *.log; chmod +x run.sh; rm gone.txt never.txt"
    script += "; rm '[id]'/*.js part[12].md"
    world.model.on(
        "side question",
        Call("write", {"path": "made.txt", "content": "x"}),
        Call("edit", {"path": "failed.txt", "edits": edits}),
        Call("bash", {"command": f"{script}; find . -name '*.bak' -delete"}),
        "WRITTEN",
    )
    pane, hold = opened(world)
    pane.send("\x14")
    ask(pane, "side question", "WRITTEN")
    ask(pane, "/steer go on")
    pane.lacks(TITLE)
    hold.release()
    pane.shows("Steered")
    (request,) = until(lambda: world.model.asked("has changed these files"))
    merged = text_of(request["messages"][-1])
    files = "[id]/page.js, a.txt, gone.txt, made.txt, one.log, part1.md, run.sh"
    assert f"these files: {files}\n" in merged


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_merge_and_steer_work_in_pis_editor(world, version):
    world.model.on("side question", "SIDE ANSWER")
    pane = world.pi(version=version)
    pane.press(ALT_W)
    ask(pane, "side question", "SIDE ANSWER")
    pane.send(ALT_W)
    pane.submit("/merge")
    pane.shows("What should the main agent do")
    pane.press("act on it\r")
    assert "SIDE ANSWER" in str(until(lambda: world.model.asked("act on it"), pane.text))
    pane.shows("Merged")
    pane.unlocks()
    pane.press(ALT_W)
    pane.lacks(TITLE)
    pane.submit("/steer use tabs")
    (request,) = until(lambda: world.model.asked("use tabs"), pane.text)
    assert text_of(request["messages"][-1]) == "use tabs"


def test_the_users_own_merge_and_steer_keep_pis_editor_and_ours_the_row(world):
    world.extension(
        "own", 'pi.registerCommand("merge", { handler: async (_, ctx) => ctx.ui.notify("THEIRS") })'
    )
    write(world.pi_folder / "prompts/steer.md", "THE TEMPLATE $1")
    hold = Hold()
    world.model.on("THE TEMPLATE", [hold])
    pane = world.pi()
    pane.submit("/merge now")
    pane.shows("THEIRS")
    pane.submit("/steer left")
    hold.wait()
    assert world.model.asked("THE TEMPLATE left")
    pane.banner_shows("WATCH")
    pane.press("/steer use tabs\r")
    pane.lacks("/steer use tabs")
    hold.release()
    (request,) = until(lambda: world.model.asked("use tabs"), pane.text)
    assert text_of(request["messages"][-1]) == "use tabs"


# One red pixel.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


@pytest.mark.parametrize("version", ["pi", "pi-oldest"])
def test_the_read_tool_opens_an_image_that_was_dropped_on_the_chat(world, version):
    world.set_up_pi(model={"input": ["text", "image"]})
    image = world.home / "Screen Shot.png"  # It lies outside the project, as most do.
    image.write_bytes(base64.b64decode(PNG))
    world.model.on("what is", Call("read", {"path": str(image)}), "A RED DOT")
    pane, _ = opened(world, version=version)
    pane.send(b"what is " + pasted(f"'{image}' "))
    ask(pane, "", "A RED DOT")
    assert world.model.asked(f"what is '{image}'")
    assert f"data:image/png;base64,{PNG}" in json.dumps(world.model.requests[-1])
    assert "✓ read" in pane.text() and PNG[:20] not in pane.text()


def test_a_stored_chat_survives_new_and_back_and_is_merged_unopened(world):
    world.model.on("side question", "SIDE ANSWER")
    pane = world.pi()
    world.ctl("ask", "the main task")
    pane.press(ALT_W)
    ask(pane, "side question", "SIDE ANSWER")
    ask(pane, "/new", "A blank chat")
    ask(pane, "/back", "SIDE ANSWER")
    world.run("kill", world.status()["id"])
    pane.shows("[exit")
    world.pi("-c").submit("/side merge apply it")
    assert "SIDE ANSWER" in str(until(lambda: world.model.asked("apply it")))


def test_a_steer_with_no_news_goes_to_the_present_conversation(world):
    pane = world.pi()
    pane.press(ALT_W)
    until(lambda: len(pis(pane)) == 2)
    pane.press(ALT_W)
    pane.lacks(TITLE)
    hands_off(0.5)
    pane.submit("/new")
    pane.shows("New session")
    pane.submit("/side steer use tabs")
    until(lambda: world.model.asked("use tabs"), pane.text)


@pytest.mark.parametrize(
    ("way", "version"), [("hang-up", "pi"), ("/quit", "pi"), ("/new", "pi"), ("/new", "pi-oldest")]
)
def test_a_merge_is_kept_though_pi_aborts_its_run_as_it_leaves(world, way, version):
    slow_to_stop = start("trap '' TERM HUP; echo up; sleep 1000", readyMatch="up")
    world.model.on("long task", slow_to_stop, [Hold("word{} ")])
    pane = world.pi(version=version, rows=50)
    pane.submit("long task")
    pane.shows("word2")
    pane.send(ALT_W)
    ask(pane, "side question", " ok")
    pane.send("/merge act on it\r" + ALT_W)
    pane.banner_shows("merge waits")
    if way == "hang-up":
        world.run("kill", "-HUP", world.status()["id"])
    else:
        pane.press(TOGGLE)
        pane.submit(way)
    pane.shows("New session" if way == "/new" else "[exit")
    until(lambda: "merge waits" not in pane.banner())
    (kept,) = world.state.glob("merges/*/*.json")
    assert "act on it" in kept.read_text()


def test_a_bare_merge_during_an_answer_survives_a_hang_up(world):
    world.model.on("side question", ["HALF AN ANSWER", Hold()])
    pane, _ = opened(world)
    ask(pane, "side question")
    pane.shows("HALF AN ANSWER")
    ask(pane, "/merge")
    pane.shows("merge waits")
    world.run("kill", "-HUP", world.status()["id"])
    pane.shows("[exit")
    (kept,) = world.state.glob("merges/*/*.json")
    assert "HALF AN ANSWER" in kept.read_text()
