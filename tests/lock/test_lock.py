"""The lock's states, and what passes in each. The test moves the clock."""

import random
import re

import pytest

from harness.keys import KEYS, PASTE, REPLIES, TEXT
from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig, configured
from harness.terminals import TOGGLE, pasted
from harness.world import write

TOGGLES = [
    TOGGLE,
    "\x1d",
    "\x1b[93;5u",
    "\x1b[105;7u",
    "\x1b[105;71u",
    "\x1b[27;7;105~",
    "\x1b[9;3u",
    "\x1b[27;3;9~",
]
TOGGLE_NAMES = ("alt+tab", "ctrl+alt+i")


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
        ("start toggle quiet", "WATCH"),
        ("start toggle settle", "IDLE"),
        ("start toggle settle start", "WATCH"),
        ("manual start settle", "WATCH"),
        ("manual start settle toggle", "IDLE"),
        ("manual start toggle settle", "IDLE"),
        ("pin", "WATCH"),
        ("pin start settle", "WATCH"),
        ("pin toggle", "IDLE"),
        ("pin start toggle toggle settle", "IDLE"),
        ("disable start", "IDLE"),
        ("disable start enable", "WATCH"),
        ("start disable", "IDLE"),
    ],
)
def test_the_table(idle, steps, state):
    lock = idle.wrapper.context.lock
    actions = {
        "start": lambda: idle.say(WORKING),
        "settle": lambda: idle.say(DONE),
        "toggle": lambda: idle.press(TOGGLE),
        "quiet": lambda: idle.wait(61),
        "manual": lambda: idle.settings.save({"unlockPolicy": "manual"}),
        "pin": lambda: idle.ctl("lock"),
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
    assert (rig.state, rig.wrapper.context.lock.runs) == ("IDLE", 3)


def test_a_lock_by_ctl_outlasts_a_nested_wrapper(idle):
    idle.ctl("lock")
    inner = idle.connect({"type": "StepAside"})
    assert idle.press("x\x03") == b"x\x03"
    inner.note_received(b"")
    assert idle.press("\x03") == b""
    assert "WATCH" in idle.banner()


# ---- What passes


def test_idle_passes_every_key_but_the_toggle(idle):
    keys = b"".join(raw for raw in [*KEYS, *TEXT, PASTE] if KEYS.get(raw) not in TOGGLE_NAMES)
    assert idle.press(keys + TOGGLE.encode() + b"\xff\x1b") == keys + b"\xff\x1b"


@pytest.mark.parametrize("seed", range(60))
def test_nothing_forbidden_passes_in_watch(rig, seed):
    rng = random.Random(seed)
    allowed = [reply for reply in REPLIES if reply != b"\x1b[12;40R"]
    allowed += [b"\x1b[<64;3;4M", b"\x1bOA", b"\x1b[5~"]
    forbidden = [raw for raw, name in KEYS.items() if name not in (*TOGGLE_NAMES, "up", "pageup")]
    forbidden += [*TEXT, PASTE, b"\x03", b"\x1a", b"\x1b[1;2R", b"\x1b[99;5:3u", b"\x1b[<2;3;4M"]
    forbidden += [b"\x1b]x", b"\x1bPx", b"\x1b]11;x\r"]
    pieces = rng.choices(allowed + forbidden, k=60)
    stream = b"".join(pieces)
    passed = b""
    while stream:
        size = rng.randint(1, 12)
        passed += rig.type(stream[:size])
        stream = stream[size:]
    assert passed == b"".join(piece for piece in pieces if piece in allowed)
    assert rig.state == "WATCH"


@pytest.mark.parametrize("toggle", TOGGLES)
def test_toggle_then_esc_in_one_read_stops_a_runaway(rig, toggle):
    assert rig.press(toggle + "\x1b") == b"\x1b"
    assert "OVERRIDE" in rig.banner()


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
    idle.press("\r")
    idle.type("\x1b[200~three ")
    idle.say(DONE)
    idle.wait(1)
    assert idle.type("four\x1b[201~") == b""


def test_a_paste_that_stalls_is_still_a_paste(rig):
    rig.type("\x1b[200~start")
    rig.wait(5)
    assert rig.press("/lock\rrm x\r\x1b[201~") == b""
    assert rig.state == "WATCH"


@pytest.mark.parametrize("every_s", [0.3, 1.0])
def test_a_paste_that_never_ends_does_not_keep_the_toggle_out(rig, every_s):
    rig.type("\x1b[200~never ends")
    rig.wait(every_s)
    rig.type(TOGGLE)
    assert rig.state == "OVERRIDE"


def test_a_drag_selects_but_a_click_is_dropped(rig):
    drag = "\x1b[<0;3;4M\x1b[<32;9;4M\x1b[<0;9;4m"
    assert rig.press("\x1b[<0;3;4M\x1b[<0;3;4m\x1b[<1;3;4M\x1b[<1;3;4m") == b""
    assert rig.press(drag) == drag.encode()


# ---- An unlock lapses


@pytest.mark.parametrize("keys", ["\r", "\x1b\r", "\r\x1b[5~", "\r\x0f"])
def test_five_seconds_after_a_key_that_submits(rig, keys):
    rig.press(TOGGLE)
    assert rig.spell("go on") + rig.type(keys) == f"go on{keys}".encode()
    rig.wait(4.5)
    assert rig.state == "OVERRIDE"
    rig.wait(1)
    assert rig.press("\x1b") == b""


def test_keys_that_only_look_extend_nothing(rig):
    rig.press(TOGGLE)
    rig.wait(50)
    rig.press("\x1b[5~")
    rig.wait(10)
    assert rig.state == "WATCH"


def test_one_brushed_key_after_a_send_does_not_keep_it_open(rig):
    rig.press(TOGGLE)
    assert rig.spell("go on\rj") == b"go on\rj"
    rig.wait(8)
    assert (rig.press("\x1b"), rig.state) == (b"", "WATCH")


def test_not_while_a_sentence_follows_that_enter(rig):
    rig.press(TOGGLE)
    rig.spell("one\rand t")
    rig.wait(59)
    assert rig.state == "OVERRIDE"
    rig.wait(1.5)
    assert rig.state == "WATCH"


def test_not_five_seconds_after_the_enter_of_a_typed_unlock(rig):
    rig.spell("/lock\r")
    rig.wait(50)
    assert rig.state == "OVERRIDE"


def test_not_during_a_dialog(rig):
    rig.press(TOGGLE)
    rig.say(BLOCKED)
    rig.wait(600)
    rig.say(WORKING)
    rig.wait(59)
    assert rig.state == "OVERRIDE"
    rig.wait(2)
    assert rig.state == "WATCH"


@pytest.mark.parametrize("action", ["unlock", "toggle"])
def test_never_after_ctl(rig, action):
    rig.ctl(action)
    rig.spell("go\r")
    rig.wait(3600)
    assert rig.state == "OVERRIDE"


@pytest.mark.parametrize(("after_ms", "state"), [(0, "OVERRIDE"), (2000, "WATCH")])
def test_as_the_setting_says(tmp_path, after_ms, state):
    rig = configured(tmp_path, relockAfterMs=after_ms)
    rig.press(TOGGLE)
    rig.press("\r" if after_ms == 0 else "a")
    rig.wait(10)
    assert rig.state == state


# ---- lockMode: interrupts


@pytest.fixture
def guard(tmp_path):
    return configured(tmp_path, lockMode="interrupts")


def test_a_guard_passes_typing_enter_and_shortcuts(guard):
    assert guard.spell("/model x\r\x0f\t") == b"/model x\r\x0f\t"
    assert (guard.state, guard.banner()) == ("WATCH", "🔒 GUARD · Ctrl+] unlocks")


@pytest.mark.parametrize("key", ["\x1b", "\x1b[27u", "\x03", "\x04", "\x1a", "\x1c", "\x1b[99;5u"])
def test_a_guard_drops_an_interrupt_and_offers_a_way_out(guard, key):
    assert guard.press(key) == b""
    assert re.search(r"ignored · (to stop the run, type /stop|Ctrl\+] unlocks)", guard.banner())
    assert guard.spell("/lock\r") == b""
    assert guard.state == "OVERRIDE"


def test_a_path_typed_after_a_dropped_interrupt_still_reaches_the_editor(guard):
    guard.press("\x03")
    assert guard.spell("/etc\r") == pasted("/e") + b"tc\r"  # No command begins with "/e".


def test_a_run_that_ends_in_guard_is_no_change_of_hands(guard):
    passed = guard.spell("abcdef\x7f\x7f")
    guard.say(DONE)
    assert passed + guard.spell("\x7f" * 4) == b"abcdef" + b"\x7f" * 6


def test_esc_passes_once_to_a_menu_until_the_agent_has_drawn_again(tmp_path):
    rig = configured(tmp_path, "claude", lockMode="interrupts")
    rule = "─" * 20
    rig.say(f"{rule}\r\n❯\r\n{rule}\r\n  -- INSERT --")
    assert rig.press("\x03") + rig.press("\x1b") + rig.press("\x1b") == b"\x1b"
    rig.say("\r\x1b[K  normal")
    assert rig.press("\x1b") == b""
    rig.say("\r  -- INSERT --")
    assert rig.press("\x1b") == b"\x1b"


def test_an_agents_row_says_which_keys_stop_it(tmp_path):
    rows = {"mine": {"stopKeys": ["ctrl+q"]}}
    write(tmp_path / "inputlock/config.json", {"lockMode": "interrupts", "agents": rows})
    rig = Rig(tmp_path, "mine")
    rig.say(WORKING)
    assert rig.press("\x11") + rig.press("\x03") == b"\x03"


# ---- Keys that are ours only at times, and the settings


def test_the_second_toggle_is_the_agents_own_again_two_seconds_after_a_run(rig):
    rig.say(DONE)
    assert rig.press("\x1d") == b""
    assert rig.press("\x1d") == b"\x1d"


def test_unless_the_row_holds_text(rig):
    rig.spell("my words")
    rig.say(DONE)
    rig.wait(50)
    assert rig.press("\x1d") == pasted("my words")


@pytest.mark.parametrize("is_allowed", [False, True])
def test_claudes_key_for_tool_output_passes_only_if_allowed(tmp_path, is_allowed):
    rig = configured(tmp_path, "claude", allowToolExpandInWatch=is_allowed)
    assert rig.press("\x0f") == b"\x0f" * is_allowed


def test_settings_reach_the_lock(tmp_path):
    rig = configured(tmp_path, toggleKey="F9", unlockPolicy="manual")
    rig.say(DONE)
    assert (rig.press(TOGGLE) + rig.press("\x1d"), rig.state) == (b"", "WATCH")
    assert (rig.press("\x1b[20~"), rig.state) == (b"", "IDLE")


def test_an_idle_wrapper_sets_no_timer(rig):
    rig.press("\x03")
    rig.say("output\r\n")
    rig.wait(15)
    assert rig.wrapper.refresh() is None
