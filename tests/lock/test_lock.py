"""The lock's rules, on a clock that the test moves."""

import random

import pytest

from harness.keys import KEYS, PASTE, REPLIES, TEXT
from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE
from harness.world import write
from inputlock import KEPT_LIMIT, Dialog, Reading

TOGGLES = [TOGGLE, "\x1b[105;7u", "\x1b[105;71u", "\x1b[27;7;105~", "\x1b[9;3u", "\x1b[27;3;9~"]


@pytest.fixture
def idle(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def rig(idle):
    idle.say("\x1b[?2004h" + WORKING)
    idle.wait(1)
    return idle


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        ("", "IDLE"),
        ("toggle", "IDLE"),
        ("start", "WATCH"),
        ("start start", "WATCH"),
        ("start settle", "IDLE"),
        ("start toggle", "OVERRIDE"),
        ("start toggle start", "OVERRIDE"),
        ("start toggle toggle", "WATCH"),
        ("start toggle settle", "IDLE"),
        ("start toggle settle start", "WATCH"),
        ("manual start settle", "WATCH"),
        ("manual start settle toggle", "IDLE"),
        ("manual start toggle settle", "IDLE"),
        ("hold", "WATCH"),
        ("hold start settle", "WATCH"),
        ("hold toggle", "IDLE"),
        ("hold start toggle toggle settle", "IDLE"),
        ("disable start", "IDLE"),
        ("disable start enable", "WATCH"),
        ("start disable", "IDLE"),
    ],
)
def test_the_table(idle, steps, state):
    lock = idle.wrapper.keyboard.lock
    actions = {
        "start": lambda: idle.say(WORKING),
        "settle": lambda: idle.say(DONE),
        "toggle": lambda: idle.press(TOGGLE),
        "manual": lambda: setattr(lock, "manual", True),
        "hold": lock.hold,
        "enable": lambda: lock.enable(True),
        "disable": lambda: lock.enable(False),
    }
    for step in steps.split():
        actions[step]()
    assert idle.state == state


def test_a_run_that_ends_or_begins_between_two_reads_is_not_missed(rig):
    rig.press(TOGGLE)
    rig.say(DONE + WORKING)
    assert rig.state == "WATCH"
    rig.say(DONE)
    rig.say(WORKING + DONE)
    assert (rig.state, rig.wrapper.keyboard.lock.runs) == ("IDLE", 3)


def test_idle_passes_every_key_but_the_toggle(idle):
    keys = b"".join(
        raw for raw in [*KEYS, *TEXT, PASTE] if KEYS.get(raw) not in ("alt+tab", "ctrl+alt+i")
    )
    assert idle.press(keys + TOGGLE.encode() + b"\xff\x1b") == keys + b"\xff\x1b"


@pytest.mark.parametrize("seed", range(60))
def test_nothing_forbidden_passes_in_watch(rig, seed):
    rng = random.Random(seed)
    allowed = [r for r in REPLIES if r != b"\x1b[12;40R"] + [
        b"\x1b[<64;3;4M",
        b"\x1bOA",
        b"\x1b[5~",
    ]
    forbidden = [
        raw for raw, name in KEYS.items() if name not in ("alt+tab", "ctrl+alt+i", "up", "pageup")
    ]
    forbidden += [*TEXT, PASTE, b"\x03", b"\x1a", b"\x1b[1;2R", b"\x1b[99;5:3u", b"\x1b[<2;3;4M"]
    forbidden += [b"\x1b]x", b"\x1bPx", b"\x1b]11;x\r"]
    pieces = rng.choices(allowed + forbidden, k=60)
    stream, passed = b"".join(pieces), b""
    while stream:
        size = rng.randint(1, 12)
        passed, stream = passed + rig.type(stream[:size]), stream[size:]
    assert passed == b"".join(piece for piece in pieces if piece in allowed)
    assert rig.state == "WATCH"


@pytest.mark.parametrize("toggle", TOGGLES)
def test_toggle_then_esc_in_one_read_stops_a_runaway(rig, toggle):
    assert rig.press("junk" + toggle + "\x1b") == b"\x1b"
    assert "OVERRIDE" in rig.banner()


def test_the_toggle_acts_once_a_press(rig):
    assert rig.press("\x1b[105;7:1u\x1b[105;7:2u\x1b[105;7:2u\x1b[105;7:3u") == b""
    assert rig.state == "OVERRIDE"


def test_a_release_goes_where_its_press_went(idle):
    assert idle.type("\x1b[13u") == b"\x1b[13u"
    idle.say(WORKING)
    assert idle.press("\x1b[13;1:3u\x1b[27u") == b"\x1b[13;1:3u"
    idle.say(DONE)
    assert idle.press("\x1b[27;1:3u") == b""


def test_a_paste_across_a_change_of_state_is_whole_or_nothing(idle):
    passed = idle.type("\x1b[200~one ")
    idle.say(WORKING)
    assert passed + idle.type("two\x1b[201~") == b"\x1b[200~one two\x1b[201~"
    idle.type("\x1b[200~three ")
    idle.say(DONE)
    idle.wait(1)
    assert idle.type("four\x1b[201~") == b""


def test_a_paste_that_stalls_is_still_a_paste(rig):
    rig.type("\x1b[200~start")
    rig.wait(5)
    assert rig.press("/lock\rrm x\r\x1b[201~") == b""
    assert rig.state == "WATCH"


def test_a_drag_selects_but_a_click_is_dropped(rig):
    press, drag, release = "\x1b[<0;3;4M", "\x1b[<32;9;4M", "\x1b[<0;9;4m"
    assert rig.press(press + "\x1b[<0;3;4m" + "\x1b[<1;3;4M\x1b[<1;3;4m") == b""
    assert rig.press(press + drag + release) == (press + drag + release).encode()


# ---- The command line


@pytest.mark.parametrize("keys", [["/lock\r"], [*"/input-lock\r"], [*"/loc\x7fck x\x17\r"]])
def test_a_typed_command_toggles(rig, keys):
    for key in keys:
        assert rig.press(key) == b""
    assert rig.state == "OVERRIDE"


@pytest.mark.parametrize(
    "keys",
    [["a/lock\r"], ["\x1b[200~/lock\x1b[201~", "\r"], ["/", "\x1b[200~lock\x1b[201~", "\r"]]
    + [["/lo", "\x1b", "ck\r"], ["/lox", "\x7f", "ck\r"], ["/lo\r"], ["/btw hello\r"]],
)
def test_what_is_not_a_typed_command(rig, keys):
    for key in keys:
        assert rig.press(key) == b""
    assert rig.state == "WATCH"
    assert "WATCH" in rig.banner()


def test_a_slash_inside_a_burst_opens_nothing(rig):
    for key in "see /lock\r":
        rig.type(key)
        rig.wait(0.2)
    assert rig.state == "WATCH"


def test_the_mouse_and_focus_do_not_count_as_typing(rig):
    rig.press("\x1b[<35;3;4M\x1b[I\x1b[<64;3;4M/lock\r")
    assert rig.state == "OVERRIDE"


def test_the_command_line_closes_after_ten_quiet_seconds(rig):
    rig.type("/lo")
    rig.wait(9.5)
    assert rig.banner() == "🔒 /lo"
    rig.wait(0.5)
    assert "WATCH" in rig.banner()


def test_lock_arguments(rig):
    rig.press("/lock status\r")
    assert "enabled: WATCH" in rig.banner()
    rig.press("/lock the door\r")
    assert (rig.state, rig.wrapper.keyboard.kept.take()) == ("WATCH", "/lock the door")
    rig.press("/lock half" + TOGGLE + TOGGLE)
    assert rig.wrapper.keyboard.kept.take() == "/lock half"
    rig.press("/lock disable\r")
    assert rig.state == "IDLE"


def test_dropped_text_is_restored_only_when_asked(rig):
    for keys in ["/hunter22", "\x7f\r", "\x1b[200~pasted\r\n\x1b[2J\x1b[201~", "\r"]:
        rig.press(keys)
    assert b"hunter" not in rig.written()
    assert rig.press("/restore\r") == "\x1b[200~/hunter2\npasted\n␛[2J\x1b[201~".encode()
    assert rig.state == "OVERRIDE"


def test_dropped_text_is_bounded_and_forgotten_at_the_next_run(rig):
    rig.press("x" * (KEPT_LIMIT + 500))
    assert len(rig.wrapper.keyboard.kept.take()) == KEPT_LIMIT
    rig.press("secret")
    rig.say(DONE)
    rig.say(WORKING)
    assert rig.press("/restore\r") == b""
    assert "No dropped text" in rig.banner()


# ---- The edges of a dialog


def test_a_new_dialog_takes_no_key_for_400_ms(rig):
    rig.say(BLOCKED)
    rig.wait(0.39)
    assert rig.type("\r") == b""
    assert "press it again" in rig.banner()
    assert rig.press("\r") == b"\r"
    assert "DIALOG" in (rig.wait(3) or rig.banner())


@pytest.mark.parametrize("unlocked", [False, True])
def test_a_burst_from_before_the_dialog_cannot_answer_it(rig, unlocked):
    rig.press(TOGGLE * unlocked)
    rig.type("a")
    rig.say(BLOCKED)
    for key in "nd then yes\r":
        rig.wait(0.2)
        assert rig.type(key) == b""
    assert rig.press("y") == b"y"


@pytest.mark.parametrize("answer", ["\r", "y"])
@pytest.mark.parametrize("then", [WORKING, DONE, WORKING + BLOCKED])
def test_a_key_right_after_the_answer_reaches_nothing(rig, answer, then):
    rig.say(BLOCKED)
    rig.wait(1)
    assert rig.type(answer + "\x1b[27u\r") == answer.encode()
    rig.wait(0.05)
    rig.say(then)
    rig.wait(2)
    assert rig.passed() == b""


def test_a_dialog_of_several_steps_loses_no_key(idle):
    keyboard, passed = idle.wrapper.keyboard, []
    step, between = Reading("bridge", True, Dialog.ASKED, 7), Reading("bridge", True)
    keyboard.follow(step, 0.0)
    for event in idle.wrapper._decoder.feed(b"\rname\r", 1.0):
        keyboard.gate.note_typing(1.0)
        keyboard.offer(event, 1.0, False)
    keyboard.follow(between, 1.01)
    keyboard.follow(step, 1.02)
    while keyboard.deadline:
        passed.append(idle.passed())
        keyboard.tick(keyboard.deadline)
    assert [*passed, idle.passed()] == [b"\r", b"name", b"\r"]


@pytest.mark.parametrize("key", ["\x0e", "\r"])
def test_a_key_held_down_in_a_dialog_builds_no_backlog(rig, key):
    rig.say(BLOCKED)
    rig.wait(1)
    for _ in range(60):
        rig.type(key)
        rig.wait(0.03)
    rig.wait(0.6)
    rig.passed()
    rig.wait(10)
    assert rig.passed() == b""


def test_a_burst_from_watch_does_not_spill_into_idle(rig):
    rig.type("a")
    rig.say(DONE)
    rig.wait(0.1)
    assert rig.type("b\r") == b""
    assert rig.press("c") == b"c"


def test_typing_goes_on_across_a_run_that_dropped_nothing(idle):
    idle.type("\r")
    idle.say(WORKING)
    idle.say(DONE)
    assert idle.type("next") == b"next"


# ---- The banner


def test_the_banner_is_centred_by_left_padding_alone(idle):
    idle.say(WORKING)
    written = idle.written().decode()
    assert " " * 35 + "\x1b[1m\x1b[33m🔒 WATCH · Ctrl+Alt+I unlocks\x1b(B\x1b[m\x1b8" in written


def test_a_dropped_key_gets_a_brief_hint(rig):
    rig.type("x")
    assert "Ctrl+Alt+I or /lock unlocks" in rig.banner()
    rig.wait(3)
    assert rig.banner() == "🔒 WATCH · Ctrl+Alt+I unlocks"


@pytest.mark.parametrize(
    ("options", "banner"),
    [
        ({"LANG": "C"}, "## WATCH - Ctrl+Alt+I unlocks"),
        ({"columns": 12}, "🔒 WATCH"),
        ({"columns": 6}, "WATCH"),
    ],
)
def test_the_banner_fits_its_terminal(tmp_path, options, banner):
    assert Rig(tmp_path, watch=True, **options).banner() == banner


def test_no_color(tmp_path):
    rig = Rig(tmp_path, NO_COLOR="1")
    rig.say(WORKING)
    assert "  🔒 WATCH · Ctrl+Alt+I unlocks\x1b8" in rig.written().decode()


def test_without_a_banner_the_typed_command_still_works(tmp_path):
    rig = Rig(tmp_path, watch=True, banner=False)
    assert rig.wrapper.agent_size.rows == 30
    assert rig.press("x") + rig.press("/lock\ry") == b"y"
    assert b"WATCH" not in rig.written()


def test_settings_reach_the_lock(tmp_path):
    write(tmp_path / "inputlock/config.json", {"toggleKey": "F9", "unlockPolicy": "manual"})
    rig = Rig(tmp_path)
    rig.say(WORKING)
    rig.say(DONE)
    assert (rig.press(TOGGLE), rig.state) == (b"", "WATCH")
    assert (rig.press("\x1b[20~"), rig.state) == (b"", "IDLE")


def test_an_idle_wrapper_sets_no_timer(rig):
    rig.press("x")
    rig.say("output\r\n")
    rig.wait(5)
    assert rig.wrapper.refresh() is None
