#!/usr/bin/env python3
"""Lock the keyboard while a coding agent works.

    python inputlock.py pi

The agent runs on a pty one row shorter than the terminal. Its output passes through as it came,
and the bottom row shows the lock. Keys pass unless the agent is working. A small extension, the
bridge, tells us what Pi is doing, and carries the side chat and the companion.

Read each section as a file. It has one job, and uses only the sections above it.

    Text       cell widths, wrapping, making foreign text safe to show
    Sequences  cutting a byte stream between escape sequences
    Keys       naming keys, pastes, mouse reports and replies, in every encoding
    Screen     what the agent's screen holds, and the bytes that redraw it
    Display    what reaches the terminal: the reserved row, overlays, putting modes back
    Jobs       waiting in straight-line code, and JSON lines between processes
    Files      where our files live, and how they are written
    Settings   one schema, its layers, its errors
    Agents     from signals to working, blocked or idle; the table of agents
    Bridge     the extension inside Pi, and Pi as seen through it
    Lock       IDLE, WATCH, OVERRIDE, and what may pass
    Chat       the side chat: fork, read-only lane, prompts, merge, export
    Panes      Herdr and tmux, behind one small interface
    Companion  managed processes, blocked reports, worktrees
    Views      banner, chat overlay, process list, settings form
    Wrapper    routes events among the above
    System     pty, tty modes, signals, sockets, the loop
    Main       the command line

Only System and Main touch a descriptor or the clock. The others take bytes and the time, and
leave bytes in a buffer. If one of them raises, System falls back to a plain relay.

MIT licence. The text is in LICENSE, beside this file in its repository.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import functools
import itertools
import json
import os
import re
import select
import signal
import socket
import stat
import struct
import sys
import termios
import time
import unicodedata
import zlib
from binascii import a2b_base64, b2a_base64
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

__version__ = "0.1.0"


# ==== Text ========================================================================================
# In: any string. Out: its width in cells, its rows at a width, a copy that is safe to show.

Span = tuple[str, str]  # style names, separated by spaces; text
Row = list[Span]

TAB_CELLS = 4
SOFT_HYPHEN = "\xad"

# Controls become their pictures, so that the reader sees that they were there.
STAND_INS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},
    0x7F: 0x2421,
    **dict.fromkeys([*range(0x80, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)], 0xFFFD),
}


@functools.lru_cache(maxsize=16384)
def cells(char: str) -> int:
    category = unicodedata.category(char)
    if category == "Cn":
        # wcwidth is slow to import, so it is asked only about characters newer than this Python.
        with contextlib.suppress(ImportError):
            from wcwidth import wcwidth

            return max(0, int(wcwidth(char)))
        return 2 if char >= "\U0001f000" else 1
    if category in ("Mn", "Me", "Cf") or "\u1160" <= char <= "\u11ff":
        return int(char == SOFT_HYPHEN)
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(cells, text))


def clip(text: str, room: int) -> str:
    """The longest start of text that fits in room cells."""
    if text.isascii():
        return text[: max(0, room)]
    for index, char in enumerate(text):
        room -= cells(char)
        if room < 0:
            return text[:index]
    return text


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Text in which only newline and tab are left of all that a terminal would obey."""
    return unix_lines(text).translate(STAND_INS)


def one_line(text: str, room: int = 200) -> str:
    line = " ".join(printable(text[: room * 8]).split())
    return line if width(line) <= room else clip(line, room - 1) + "…"


def row_text(row: Row) -> str:
    return "".join(text for _, text in row)


def slice_row(row: Row, start: int, end: int) -> Row:
    """The spans that hold characters start to end."""
    spans = []
    for style, text in row:
        if piece := text[max(0, start) : max(0, end)]:
            spans.append((style, piece))
        start -= len(text)
        end -= len(text)
    return spans


def breaks(text: str, room: int) -> Iterator[tuple[int, int]]:
    """Where each row of a wrapped line starts and ends. No character is left out."""
    start = 0
    while True:
        end = start + max(1, len(clip(text[start : start + room * 4], room)))
        if end >= len(text):
            yield start, len(text)
            return
        space = text.rfind(" ", start + (end - start) // 2, end)
        end = end if space < 0 else space + 1
        yield start, end
        start = end


def wrap(row: Row, room: int) -> list[Row]:
    return [slice_row(row, start, end) for start, end in breaks(row_text(row), room)]


# ==== Sequences ===================================================================================
# In: a program's output, cut anywhere. Out: the same bytes, cut only between sequences and
# characters.

ESC = b"\x1b"
ST = b"\x1b\\"
PARAMETER_LIMIT = 65535
UNFINISHED_LIMIT = 64 * 1024

STRING_BODY = r"[^\x07\x18\x1a\x1b]*"
SEQUENCE = (
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]"
    rf"|[\]P_^X]{STRING_BODY}(?:\x07|\x1b\\)?"
    r"|[ -/]*[0-~])"
)
UNFINISHED = re.compile(rf"\x1b(?:\[[0-?]*[ -/]*|[\]P_^X]{STRING_BODY}\x1b?|[ -/]*)".encode())
HALF_CHARACTER = re.compile(
    rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z"
)
REST_OF_STRING = re.compile(rf"{STRING_BODY}(\x07|\x1b\\|(?=[\x18\x1a]|\x1b[^\\]))?".encode())


def complete_length(data: bytes) -> int:
    """How much of data is left once an unfinished sequence or character is taken off its end."""
    last = data.rfind(ESC)
    if last >= 0 and UNFINISHED.fullmatch(data, last):
        opener = data.rfind(ESC, 0, last)
        ends_a_string = opener >= 0 and UNFINISHED.fullmatch(data, opener)
        return opener if ends_a_string else last
    half = HALF_CHARACTER.search(data, max(0, len(data) - 3))
    return half.start() if half else len(data)


def parameters(text: str, count: int = 0, separator: str = ";") -> list[int]:
    """At least count numbers. A missing or malformed one is 0."""
    numbers = [
        min(int(part.lstrip("0")[:6] or 0), PARAMETER_LIMIT) if part.isdecimal() else 0
        for part in text.split(separator)[:32]
    ]
    return numbers + [0] * (count - len(numbers))


def without_sequences(text: str) -> str:
    return re.sub(SEQUENCE, "", text)


class Cutter:
    """Holds back an unfinished sequence until the rest of it comes."""

    def __init__(self) -> None:
        self.held = b""
        self.in_long_string = False

    def feed(self, data: bytes) -> tuple[bytes, bytes, bytes]:
        """The end of a string too long to hold (an image); whole sequences; the start of one."""
        data = self.held + data
        string_end = string_start = b""
        if self.in_long_string and (rest := REST_OF_STRING.match(data)):
            string_end, data = rest[0], data[rest.end() :]
            self.in_long_string = rest[1] is None
        length = complete_length(data)
        self.held = data[length:]
        if len(self.held) > UNFINISHED_LIMIT:
            self.in_long_string = self.held[1] in b"]P_^X"
            string_start = self.held.removesuffix(ESC)
            self.held = self.held[len(string_start) :]
        return string_end, data[:length], string_start


# ==== Keys ========================================================================================
# In: the terminal's input, cut anywhere, and the time. Out: named events that keep their bytes.

PASTE_START = b"\x1b[200~"
PASTE_END = b"\x1b[201~"
REPLY_LIMIT = 1024 * 1024

# Only silence tells a key from the start of a sequence. The longer the start, the less like a key.
ESC_WAIT_S = 0.025
ALT_WAIT_S = 0.1
SEQUENCE_WAIT_S = 0.5
PASTE_WAIT_S = 2.0

MODIFIERS = {"ctrl": 4, "alt": 2, "shift": 1, "super": 8}
SHIFT, ALT, CTRL, CAPS_LOCK = 1, 2, 4, 64
ARROWS = ("up", "down", "right", "left")
FUNCTION_KEYS = [f"f{number}" for number in range(1, 13)]
LETTER_KEYS = dict(zip("ABCDHFPQRSM", [*ARROWS, "home", "end", *FUNCTION_KEYS[:4], "enter"]))
TILDE_KEYS = {
    **dict(enumerate(["home", "insert", "delete", "end", "pageup", "pagedown", "home", "end"], 1)),
    **dict(zip([11, 12, 13, 14, 15, 17, 18, 19, 20, 21, 23, 24], FUNCTION_KEYS)),
}
KEYPAD = "left right up down pageup pagedown home end insert delete".split()
CODE_KEYS = {
    **{8: "backspace", 9: "tab", 13: "enter", 27: "escape", 32: "space", 127: "backspace"},
    **dict(enumerate([*"0123456789./*-+", "enter", "=", ",", *KEYPAD], 57399)),
    **dict.fromkeys([*range(57358, 57361), *range(57441, 57455)], "modifier"),
}
KEY_SPELLINGS = {
    **{"control": "ctrl", "option": "alt", "meta": "alt", "cmd": "super"},
    **{"esc": "escape", "return": "enter", "pgup": "pageup", "pgdn": "pagedown"},
}
# A legacy terminal has one code for each of these pairs, and tmux passes the confusion on.
CONTROL_TWINS = {"i": "tab", "m": "enter", "[": "escape"}

TYPED_TEXT = re.compile(rb"[^\x00-\x1f\x7f]+")
INPUT_CSI = re.compile(rb"\x1b\[([0-?]{0,200})([ -/]{0,2}[@-~])")
CSI_REPLY = re.compile(
    rb"\x1b\[(?:\?[\d;]*[cnuRS]|>[\d;]*[cm]|=[\d;]*c|\??[\d;]+\$y|[03]n|[\d;]+t|[IO])"
)
STRING_OPENER = rb"\x1b(?:\](?:\d{1,5};|[lL])|P(?:[>!]\||[01][+$]r)|_G)[^\x00-\x1f\x7f]*"
STRING_REPLY = re.compile(STRING_OPENER + rb"(?:\x1b\\|\x07)")
UNFINISHED_INPUT = re.compile(
    rb"\x1b(?:\[[0-?]{0,200}[ -/]{0,2}|\[M[ -\xff]{0,2}|O|\]\d{0,5}|P(?:[>!]|[01][+$]?)?|_)?|"
    + STRING_OPENER
    + rb"\x1b?"
)
LEGACY_MOUSE = re.compile(rb"\x1b\[M[ -\xff]{3}")
SS3_KEY = re.compile(rb"\x1bO[A-DHFMP-S]")
ALT_KEY = re.compile(rb"\x1b(?:[\xc2-\xf4][\x80-\xbf]{1,3}|[^\x1b])")


class Kind(enum.Enum):
    KEY = "key"
    RELEASE = "release"
    PASTE = "paste"
    MOUSE = "mouse"
    REPLY = "reply"


class Event(NamedTuple):
    kind: Kind
    raw: bytes
    name: str = ""  # "ctrl+alt+i", "wheelup"; empty for plain text
    text: str = ""  # what it types
    repeat: bool = False
    continues: bool = False  # a later piece of a paste
    x: int = 0
    y: int = 0

    @property
    def base_key(self) -> str:
        """What a press and its release have in common."""
        return self.text[-1:].lower() or self.name.rpartition("+")[2]


def key_name(key: str, modifiers: int) -> str:
    return "+".join([*(name for name, bit in MODIFIERS.items() if modifiers & bit), key])


def parse_key(spelling: str) -> str | None:
    """The name of a key as a person wrote it, or None if there is no such key."""
    *held, key = (KEY_SPELLINGS.get(word, word) for word in re.split(r"\s*\+\s*", spelling.lower()))
    is_key = len(key) == 1 or key in TILDE_KEYS.values() or key in CODE_KEYS.values()
    if not is_key or not key.isprintable() or not set(held) <= set(MODIFIERS):
        return None
    return key_name(key, sum(MODIFIERS[name] for name in set(held)))


def key_aliases(name: str) -> set[str]:
    """The names under which a key can arrive."""
    held, _, key = name.rpartition("+")
    if held == "ctrl+alt" and key in CONTROL_TWINS:
        return {name, f"alt+{CONTROL_TWINS[key]}"}
    return {name}


def key_label(name: str) -> str:
    return name.title()


def as_paste(text: str, bracketed: bool) -> bytes:
    """Input that inserts text and can do nothing else."""
    if bracketed:
        return PASTE_START + printable(text).encode(errors="replace") + PASTE_END
    return re.sub("[\n\t]", " ", printable(text)).encode(errors="replace")


def legacy_key(raw: bytes, char: str, modifiers: int) -> Event:
    code = ord(char)
    if code in CODE_KEYS:
        char = CODE_KEYS[code]
    elif code < 0x20:
        char, modifiers = chr(code + 0x40).lower() if code else "space", modifiers | CTRL
    elif char.isupper():
        char, modifiers = char.lower(), modifiers | SHIFT
    return Event(Kind.KEY, raw, key_name(char, modifiers))


def coded_key(codes: list[str], modifiers: int) -> tuple[str, str]:
    """The name and the text of a key in kitty's or modifyOtherKeys' encoding."""
    code, shifted, base = (int(part) if part.isdecimal() else 0 for part in [*codes, "", ""][:3])
    key = CODE_KEYS.get(code) or (chr(code) if 0x20 < code <= sys.maxunicode else "unknown")
    if not modifiers & ~(SHIFT | 0xC0) and (key == "space" or (len(key) == 1 and key.isprintable())):
        if modifiers & SHIFT and 0x20 < shifted <= sys.maxunicode:
            return "", chr(shifted)
        capital = bool(modifiers & SHIFT) != bool(modifiers & CAPS_LOCK)
        return "", " " if key == "space" else key.upper() if capital else key
    # On a Latin layout such as Dvorak, the base key is not the one that the user means.
    if not key.isascii() and 0x20 < base < 0x7F:
        key = chr(base)
    return key_name(key.lower(), modifiers), ""


def mouse_event(raw: bytes, button: int, x: int, y: int, released: bool) -> Event:
    if button & 64:
        name = ("wheelup", "wheeldown", "wheelleft", "wheelright")[button & 3]
    elif button & 32:
        name = "move" if button & 3 else "drag"
    elif button & 0x83 and not (released and button & 3 == 3):
        name = "button"
    else:
        name = "release" if released else "press"
    return Event(Kind.MOUSE, raw, name, x=x - 1, y=y - 1)


def csi_event(raw: bytes, fields: str, final: str) -> Event:
    if CSI_REPLY.fullmatch(raw):
        return Event(Kind.REPLY, raw)
    if final == "R" and re.fullmatch(r"\d+;\d+", fields):
        y, x = parameters(fields)
        return Event(Kind.REPLY, raw, "position", x=x - 1, y=y - 1)
    if fields.startswith("<") and final in "Mm":
        button, x, y = parameters(fields[1:], 3)[:3]
        return mouse_event(raw, button, x, y, released=final == "m")
    first, second, third = [*fields.split(";"), "", ""][:3]
    modifiers, phase = parameters(second, 2, ":")[:2]
    modifiers, text = max(0, modifiers - 1), ""
    if final == "u" or (final, first) == ("~", "27"):
        name, text = coded_key((first if final == "u" else third).split(":"), modifiers)
    elif final == "~":
        name = key_name(TILDE_KEYS.get(parameters(first)[0], "unknown"), modifiers)
    elif final in "abcd":
        name = key_name(LETTER_KEYS[final.upper()], SHIFT)
    elif final == "Z":
        name = "shift+tab"
    else:
        name = key_name(LETTER_KEYS.get(final, "unknown"), modifiers)
    # A modifier on its own types nothing, so it is treated as a release is.
    kind = Kind.RELEASE if phase == 3 or name.endswith("modifier") else Kind.KEY
    return Event(kind, raw, name, text, repeat=phase == 2)


def next_event(data: bytes, start: int) -> Event:
    if found := TYPED_TEXT.match(data, start):
        return Event(Kind.KEY, found[0], text=found[0].decode(errors="replace"))
    if found := LEGACY_MOUSE.match(data, start):
        button, x, y = (byte - 32 for byte in found[0][3:])
        return mouse_event(found[0], button, x, y, released=button & 3 == 3)
    if found := INPUT_CSI.match(data, start):
        return csi_event(found[0], found[1].decode(), found[2].decode())
    if found := STRING_REPLY.match(data, start):
        return Event(Kind.REPLY, found[0])
    if found := SS3_KEY.match(data, start):
        return Event(Kind.KEY, found[0], LETTER_KEYS[chr(found[0][2])])
    if found := ALT_KEY.match(data, start):
        return legacy_key(found[0], found[0][1:].decode(errors="replace")[0], ALT)
    return legacy_key(data[start : start + 1], chr(data[start]), 0)


class InputDecoder:
    """Splits terminal input into events, wherever the reads were cut."""

    def __init__(self) -> None:
        self._held = b""
        self._pasting = False
        self.deadline: float | None = None  # call feed(b"", now) by then

    def feed(self, data: bytes, now: float) -> list[Event]:
        timed_out = not data
        if timed_out and (self.deadline is None or now < self.deadline):
            return []
        data = self._held + data
        half = None if timed_out else HALF_CHARACTER.search(data, max(0, len(data) - 3))
        end = half.start() if half else len(data)
        events, start = [], 0
        while start < end:
            if self._pasting or data.startswith(PASTE_START, start):
                event = self._paste_piece(data[start:end], timed_out)
            elif not timed_out and self._may_grow(data, start, end):
                break
            else:
                event = next_event(data[:end] if half and data[start] != ESC[0] else data, start)
            if not event.raw:
                break
            events.append(event)
            start += len(event.raw)
        self._held = data[start:]
        self._pasting &= not timed_out
        self.deadline = now + self._wait_s() if self._held or self._pasting else None
        return events

    @staticmethod
    def _may_grow(data: bytes, start: int, end: int) -> bool:
        if data[start] != ESC[0] or end - start > REPLY_LIMIT or LEGACY_MOUSE.match(data, start):
            return False
        return UNFINISHED_INPUT.fullmatch(data, start, end) is not None

    def _paste_piece(self, data: bytes, timed_out: bool) -> Event:
        continues = self._pasting
        body, marker, _ = data.partition(PASTE_END)
        self._pasting = not marker
        if self._pasting and not timed_out:
            # The end marker, or a CR LF pair, may have been cut in two.
            tail = body.rfind(ESC, max(1 - continues, len(body) - len(PASTE_END)))
            cut_marker = tail >= 0 and PASTE_END.startswith(body[tail:])
            body = body[:tail] if cut_marker else body.removesuffix(b"\r")
        text = (body if continues else body[len(PASTE_START) :]).decode(errors="replace")
        return Event(Kind.PASTE, body + marker, text=unix_lines(text), continues=continues)

    def _wait_s(self) -> float:
        if self._pasting:
            return PASTE_WAIT_S
        if self._held == ESC:
            return ESC_WAIT_S
        return ALT_WAIT_S if len(self._held) == 2 else SEQUENCE_WAIT_S


# ==== Screen ======================================================================================
# In: the agent's output, in whole sequences. Out: its cells and cursor, and text that redraws them.
# Where terminals differ, this follows tmux. A pen is SGR parameters, then the open link, if any.

TOKEN = re.compile(rf"({SEQUENCE}|\r\n|[\x00-\x1f\x7f-\x9f])")
NARROW_TEXT = re.compile("[ -\u02ff\u2010-\u2027\u2190-\u2319\u2500-\u25fc\u2800-\u28ff]*")
LINE_DRAWING = str.maketrans("`afgjklmnopqrstuvwxyz{|}~", "◆▒°±┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·")
ALTERNATE_MODES = (47, 1047, 1049)
ORIGIN_MODE, AUTOWRAP_MODE = 6, 7
LINK_END = "\x1b]8;;\x1b\\"
CELL_LIMIT = 32  # characters in one cell, combining marks included
CACHED_TOKENS = 8192
CACHED_TOKEN_LENGTH = 64
LINK_LIMIT = 2100

SGR_SLOTS = {
    **{code: code for code in (1, 2, 3, 4, 5, 7, 8, 9, 53, 58)},
    **{6: 5, 21: 4},
    **dict.fromkeys([*range(30, 39), *range(90, 98)], 38),
    **dict.fromkeys([*range(40, 49), *range(100, 108)], 48),
}
SGR_ENDS = {22: (1, 2), 23: (3,), 24: (4,), 25: (5,), 27: (7,), 28: (8,), 29: (9,)}
SGR_ENDS.update({39: (38,), 49: (48,), 55: (53,), 59: (58,)})
SGR_ITEM = re.compile(r"(?:^|;)([345]8;5;\d*|[345]8;2;\d*;\d*;\d*|[\d:]*)")


@functools.lru_cache(maxsize=CACHED_TOKENS)
def restyle(style: str, change: str) -> tuple[str, str]:
    """The style after an SGR sequence, and its background alone, with which erasing paints."""
    slots: dict[int, str] = {}
    for item in SGR_ITEM.findall(f"{style or 0};{change}"):
        code = 24 if item == "4:0" else parameters(item.replace(":", ";"))[0]
        if code == 0:
            slots.clear()
        elif code in SGR_SLOTS and item not in ("38", "48", "58"):
            slots[SGR_SLOTS[code]] = item
        for slot in SGR_ENDS.get(code, ()):
            slots.pop(slot, None)
    return ";".join(slots[slot] for slot in sorted(slots)), slots.get(48, "")


def change_pen(old: str, new: str) -> str:
    style, escape, link = new.partition("\x1b")
    return f"{LINK_END if chr(27) in old else ''}\x1b[0{';' if style else ''}{style}m{escape}{link}"


class Saved(NamedTuple):
    y: int = 0
    x: int = 0
    style: str = ""
    charsets: str = "BB"
    shift: int = 0
    origin: bool = False


class Screen:
    """A grid of cells. A wide character's second cell is empty; x == columns is a pending wrap."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self._actions: dict[str, Callable[[], None]] = {}
        self._reset()
        self.stale = True  # some cells may not be what the terminal shows

    def _reset(self) -> None:
        self.y = self.x = 0
        self._link = ""
        self._soft_reset()
        self._main: tuple[list[list[str]], list[list[str]], bool] | None = None
        self._saved_for_alternate = Saved()
        self._tabs = set(range(8, self.columns, 8))
        self._clear()

    def _soft_reset(self) -> None:
        self.top, self.bottom = 0, self.rows - 1
        self.origin = self.insert = False
        self._autowrap = True
        self._charsets, self._shift = "BB", 0
        self._saved = Saved()
        self._style = self._background = ""
        self.pen = self._link

    def _clear(self) -> None:
        self._chars = [[" "] * self.columns for _ in range(self.rows)]
        self._pens = [[self._background] * self.columns for _ in range(self.rows)]
        self.stale = False

    def resize(self, rows: int, columns: int) -> None:
        """Terminals reflow in their own ways, so the cells are stale until the agent repaints."""
        lost = max(0, self.y + 1 - rows)

        def fit(grid: list[list[str]], blank: str) -> list[list[str]]:
            lines = [*grid[lost:], *([] for _ in range(rows))][:rows]
            return [(line + [blank] * columns)[:columns] for line in lines]

        self._chars, self._pens = fit(self._chars, " "), fit(self._pens, "")
        if self._main:
            self._main = fit(self._main[0], " "), fit(self._main[1], ""), True
        self.rows, self.columns = rows, columns
        self.top, self.bottom = 0, rows - 1
        self._tabs = set(range(8, columns, 8))
        self.place(self.y, self.x)
        self.stale = True

    def place(self, y: int, x: int) -> None:
        self.y, self.x = max(0, min(y, self.rows - 1)), max(0, min(x, self.columns - 1))

    def skip_to(self, alternate: bool, top: int, bottom: int) -> None:
        """Carries on after output that was never fed."""
        self._switch_screen(alternate)
        self.top, self.bottom = top, bottom
        self.stale = True

    # ---- Reading

    def line(self, y: int, end: int | None = None) -> str:
        return "".join(self._chars[y][:end])

    def used_rows(self) -> int:
        """The rows down to the last that holds text or the cursor."""
        return next(y for y in range(self.rows, 0, -1) if y == self.y + 1 or self.line(y - 1).strip())

    def styled(self, y: int) -> str:
        """Row y, to be written on an erased row with the default pen."""
        chars, pens = self._chars[y], self._pens[y]
        end = self.columns
        while end and chars[end - 1] == " " and not pens[end - 1]:
            end -= 1
        parts, x, last = [], 0, ""
        for pen, run in itertools.groupby(pens[:end]):
            start, x = x, x + len(list(run))
            parts.append(change_pen(last, pen) + "".join(chars[start:x]))
            last = pen
        return "".join(parts) + change_pen(last, "")

    def redraw(self) -> str:
        return "".join(f"\x1b[{y + 1}H\x1b[2K{self.styled(y)}" for y in range(self.rows))

    def position(self) -> tuple[int, int]:
        """The cursor's row and column, as the agent counts them."""
        return self.y + 1 - (self.top if self.origin else 0), min(self.x + 1, self.columns)

    def cursor(self) -> str:
        """Puts the cursor, the pen and the character sets as they are here."""
        move = "\x1b[?6{}\x1b[{};{}H".format("h" if self.origin else "l", *self.position())
        return move + self.rewrap() + change_pen("", self.pen) + self.charsets()

    def charsets(self) -> str:
        return "\x1b({}\x1b){}".format(*self._charsets) + "\x0f\x0e"[self._shift]

    def rewrap(self) -> str:
        """Any move loses a pending wrap. Printing the last cell again brings it back."""
        if self.x < self.columns:
            return ""
        chars = self._chars[self.y]
        x = self.columns - (1 if chars[-1] else 2)
        pen = self._pens[self.y][x]
        return f"\x1b[{x + 1}G{change_pen(self.pen, pen)}{chars[x]}{change_pen(pen, self.pen)}"

    # ---- Parsing

    def feed(self, data: bytes) -> None:
        parts = TOKEN.split(data.decode(errors="replace"))
        parts.append("")
        actions, write = self._actions, self._write
        pairs = iter(parts)
        for text, token in zip(pairs, pairs):
            if text:
                write(text)
            (actions.get(token) or self._learn(token))()

    def _learn(self, token: str) -> Callable[[], None]:
        action = self._parse(token)
        if len(self._actions) >= CACHED_TOKENS:
            self._actions.clear()
        if len(token) <= CACHED_TOKEN_LENGTH:
            self._actions[token] = action
        return action

    def _parse(self, token: str) -> Callable[[], None]:
        bind = functools.partial
        if token in self.CONTROLS:
            return bind(self.CONTROLS[token], self)
        if token.startswith("\x1b]8;"):
            return bind(self._set_link, token)
        if len(token) == 3 and token[1] in "()":
            return bind(self._designate, "()".index(token[1]), token[2])
        fields, final = token[2:-1], token[-1:]
        if token.startswith("\x1b[?") and final in "hl":
            return bind(self._set_private_modes, parameters(fields[1:]), final == "h")
        if token.startswith("\x1b[") and not fields.strip("0123456789;:"):
            if final == "m":
                return bind(self._set_style, fields[:256])
            first, second = parameters(fields, 2)[:2]
            if final in self.COUNTED:
                return bind(self.COUNTED[final], self, first or 1)
            if final in self.SELECTED:
                return bind(self.SELECTED[final], self, first)
            if final in "Hfr":
                return bind(self._set_region if final == "r" else self._move, first, second)
        return lambda: None

    # ---- Text

    def _write(self, text: str) -> None:
        if self._charsets[self._shift] == "0":
            text = text.translate(LINE_DRAWING)
        run = text if text.isascii() or NARROW_TEXT.fullmatch(text) else self._spread(text)
        x = self.x
        end = x + len(run)
        if end >= self.columns or self.insert:
            self._write_to_the_edge(run)
            return
        chars = self._chars[self.y]
        if not (chars[x] and chars[end]):
            self._split_wide(x, end)
        chars[x:end] = run
        self._pens[self.y][x:end] = [self.pen] * (end - x)
        self.x = end

    def _spread(self, text: str) -> list[str]:
        run: list[str] = []
        for char in text:
            size = cells(char)
            if size == 2:
                run += (char, "")
            elif size:
                run.append(char)
            elif run or self.x:
                line, x = (run, len(run) - 1) if run else (self._chars[self.y], self.x - 1)
                x -= not line[x]
                line[x] = (line[x] + char)[:CELL_LIMIT]
        return run

    def _write_to_the_edge(self, run: Sequence[str]) -> None:
        start, columns = 0, self.columns
        while start < len(run):
            size = 2 if start + 1 < len(run) and not run[start + 1] else 1
            if self.x + size > columns:
                if not self._autowrap or size > columns:
                    start += size
                    continue
                self._new_line()
            stop = min(len(run), start + columns - self.x)
            stop -= stop < len(run) and not run[stop]
            if self.insert:
                self._insert_cells(stop - start)
            x, end = self.x, self.x + stop - start
            self._split_wide(x, end)
            self._chars[self.y][x:end] = run[start:stop]
            self._pens[self.y][x:end] = [self.pen] * (end - x)
            self.x = end if self._autowrap else min(end, columns - 1)
            start = stop

    def _split_wide(self, *edges: int) -> None:
        """Blanks a wide character that lies across an edge of what is about to change."""
        chars = self._chars[self.y]
        for x in edges:
            if 0 < x < self.columns and not chars[x]:
                chars[x - 1] = chars[x] = " "

    def _repeat(self, count: int) -> None:
        if self.x and (char := self._chars[self.y][self.x - 1]):
            self._write(char * min(count, self.columns - self.x))

    def _set_style(self, change: str) -> None:
        self._style, self._background = restyle(self._style, change)
        self.pen = self._style + self._link

    def _set_link(self, token: str) -> None:
        target = token[4:].partition(";")[2].removesuffix("\x1b\\").removesuffix("\x07")
        whole = token.endswith(("\x07", "\x1b\\")) and len(token) <= LINK_LIMIT
        self._link = token if target and whole else ""
        self.pen = self._style + self._link

    def _designate(self, index: int, charset: str) -> None:
        self._charsets = self._charsets[:index] + charset + self._charsets[index + 1 :]

    def _shift_to(self, index: int) -> None:
        self._shift = index

    # ---- Moving

    def _move(self, row: int, column: int) -> None:
        y = row - 1 if row else 0
        if self.origin:
            y = min(y + self.top, self.bottom)
        self.y = y if y < self.rows else self.rows - 1
        self.x = (column - 1 if column <= self.columns else self.columns - 1) if column else 0

    def _to_row(self, row: int) -> None:
        x = self.x
        self._move(row, 1)
        self.x = x

    def _to_column(self, column: int) -> None:
        self.x = min(column, self.columns) - 1

    def _up(self, count: int) -> None:
        self.place(max(self.y - count, self.top if self.y >= self.top else 0), self.x)

    def _down(self, count: int) -> None:
        self.place(min(self.y + count, self.bottom if self.y <= self.bottom else self.rows), self.x)

    def _right(self, count: int) -> None:
        self.x = min(self.x + count, self.columns - 1)

    def _left(self, count: int = 1) -> None:
        self.x = max(0, self.x - count)

    def _next_line(self, count: int) -> None:
        self._down(count)
        self.x = 0

    def _previous_line(self, count: int) -> None:
        self._up(count)
        self.x = 0

    def _return(self) -> None:
        self.x = 0

    def _tab(self) -> None:
        if self.x < self.columns:
            self.x = min((stop for stop in self._tabs if stop > self.x), default=self.columns - 1)

    def _back_tab(self, count: int) -> None:
        self.x = sorted({0, *(stop for stop in self._tabs if stop < self.x)})[-count:][0]

    def _set_tab(self) -> None:
        self._tabs.add(min(self.x, self.columns - 1))

    def _clear_tabs(self, which: int) -> None:
        self._tabs -= {0: {self.x}, 3: self._tabs}.get(which, set())

    def _snapshot(self) -> Saved:
        return Saved(self.y, self.x, self._style, self._charsets, self._shift, self.origin)

    def _save(self) -> None:
        self._saved = self._snapshot()

    def _restore(self, saved: Saved | None = None) -> None:
        y, x, style, self._charsets, self._shift, self.origin = saved or self._saved
        self.place(y, x)
        self._set_style(f"0;{style}")

    # ---- Scrolling and erasing

    def _line_feed(self) -> None:
        if self.y == self.bottom:
            self._remove_row(self.top, self.bottom)
        elif self.y < self.rows - 1:
            self.y += 1

    def _new_line(self) -> None:
        self.x = 0
        self._line_feed()

    def _reverse_feed(self) -> None:
        if self.y == self.top:
            self._scroll_down(1)
        elif self.y:
            self.y -= 1

    def _remove_row(self, y: int, blank_y: int) -> None:
        del self._chars[y], self._pens[y]
        self._chars.insert(blank_y, [" "] * self.columns)
        self._pens.insert(blank_y, [self._background] * self.columns)

    def _remove_rows(self, y: int, blank_y: int, count: int) -> None:
        for _ in range(min(count, abs(blank_y - y) + 1)):
            self._remove_row(y, blank_y)

    def _scroll_up(self, count: int) -> None:
        self._remove_rows(self.top, self.bottom, count)

    def _scroll_down(self, count: int) -> None:
        self._remove_rows(self.bottom, self.top, count)

    def _last_moving_row(self) -> int:
        return self.bottom if self.top <= self.y <= self.bottom else self.rows - 1

    def _insert_rows(self, count: int) -> None:
        self._remove_rows(self._last_moving_row(), self.y, count)

    def _delete_rows(self, count: int) -> None:
        self._remove_rows(self.y, self._last_moving_row(), count)

    def _shift_cells(self, cut: int, gap: int, count: int) -> None:
        for line, blank in (self._chars[self.y], " "), (self._pens[self.y], self._background):
            del line[cut : cut + count]
            line[gap:gap] = [blank] * count

    def _insert_cells(self, count: int) -> None:
        count = min(count, self.columns - self.x)
        self._split_wide(self.x, self.columns - count)
        self._shift_cells(self.columns - count, self.x, count)

    def _delete_cells(self, count: int) -> None:
        count = min(count, self.columns - self.x)
        self._split_wide(self.x, self.x + count)
        self._shift_cells(self.x, self.columns - count, count)

    def _erase_cells(self, count: int) -> None:
        self._erase(self.x, min(self.x + count, self.columns))

    def _erase(self, start: int, end: int) -> None:
        self._split_wide(start, end)
        self._chars[self.y][start:end] = [" "] * (end - start)
        self._pens[self.y][start:end] = [self._background] * (end - start)

    def _erase_in_line(self, which: int) -> None:
        if which <= 2:
            end = min(self.x + 1, self.columns) if which == 1 else self.columns
            self._erase(0 if which else self.x, end)

    def _erase_in_display(self, which: int) -> None:
        if which == 2 or (which == self.y == self.x == 0):
            self._clear()
        elif which < 2:
            self._erase_in_line(which)
            for y in range(self.y) if which else range(self.y + 1, self.rows):
                self._remove_row(y, y)

    # ---- Modes

    def _set_region(self, top: int, bottom: int) -> None:
        top, bottom = top or 1, min(bottom or self.rows, self.rows)
        if top < bottom:
            self.top, self.bottom = top - 1, bottom - 1
            self._move(1, 1)

    def _set_mode(self, mode: int, on: bool) -> None:
        if mode == 4:
            self.insert = on

    def _set_private_modes(self, modes: list[int], on: bool) -> None:
        for mode in modes:
            if mode == ORIGIN_MODE:
                self.origin = on
                self._move(1, 1)
            elif mode == AUTOWRAP_MODE:
                self._autowrap = on
            elif mode in ALTERNATE_MODES and on != bool(self._main):
                if mode == 1049 and on:
                    self._saved_for_alternate = self._snapshot()
                elif mode == 1049:
                    self._restore(self._saved_for_alternate)
                self._switch_screen(on)

    def _switch_screen(self, alternate: bool) -> None:
        if alternate and not self._main:
            self._main = self._chars, self._pens, self.stale
            self._clear()
        elif self._main and not alternate:
            self._chars, self._pens, self.stale = self._main
            self._main = None

    CONTROLS: Mapping[str, Callable[[Screen], None]] = {
        **dict.fromkeys(["\n", "\v", "\f", "\x1bD"], _line_feed),
        **dict.fromkeys(["\r\n", "\x1bE"], _new_line),
        **dict.fromkeys(["\x1b7", "\x1b[s"], _save),
        **dict.fromkeys(["\x1b8", "\x1b[u"], _restore),
        "\r": _return,
        "\b": _left,
        "\t": _tab,
        "\x0e": functools.partial(_shift_to, index=1),
        "\x0f": functools.partial(_shift_to, index=0),
        "\x1bH": _set_tab,
        "\x1bM": _reverse_feed,
        "\x1bc": _reset,
        "\x1b[!p": _soft_reset,
    }
    # By the last letter of a CSI sequence: those whose number defaults to 1, then to 0.
    COUNTED: Mapping[str, Callable[[Screen, int], None]] = {
        **{"A": _up, "B": _down, "C": _right, "D": _left, "E": _next_line, "F": _previous_line},
        **{"G": _to_column, "`": _to_column, "d": _to_row, "e": _down, "Z": _back_tab},
        **{"L": _insert_rows, "M": _delete_rows, "S": _scroll_up, "T": _scroll_down},
        **{"@": _insert_cells, "P": _delete_cells, "X": _erase_cells, "b": _repeat},
    }
    SELECTED: Mapping[str, Callable[[Screen, int], None]] = {
        "J": _erase_in_display,
        "K": _erase_in_line,
        "g": _clear_tabs,
        "h": functools.partial(_set_mode, on=True),
        "l": functools.partial(_set_mode, on=False),
    }


BACKLOG_LIMIT = 256 * 1024
SLICE_BYTES = 8 * 1024
SLICE_EVERY_S = 0.02

Layout = tuple[bool, int, int]  # on the alternate screen; the region's top and bottom rows


class Mirror:
    """A Screen that is brought up to date in slices, or when someone needs it."""

    def __init__(self, rows: int, columns: int) -> None:
        self._screen = Screen(rows, columns)
        self._backlog: deque[tuple[bytes, Layout]] = deque()
        self._skipped = self._unplaced = False
        self._fed_at = 0.0
        self.behind = 0  # bytes
        self.deadline: float | None = None

    def feed(self, data: bytes, layout: Layout, now: float) -> None:
        if not data:
            return
        self._backlog.append((data, layout))
        self.behind += len(data)
        self._fed_at = now
        if self.deadline is None:
            self.deadline = now + SLICE_EVERY_S
        while self.behind > BACKLOG_LIMIT:
            self.behind -= len(self._backlog.popleft()[0])
            self._skipped = True
            # In a flood, what we interpret now would only be overwritten.
            self.deadline = now + SLICE_EVERY_S

    def await_position(self, until: float) -> None:
        """Output from here on is best interpreted once the terminal has said where it starts."""
        self.current()
        self._unplaced = True
        self.deadline = until

    def place(self, y: int, x: int) -> None:
        if self._unplaced:
            self._screen.place(y, x)
            self.deadline = 0.0

    def work(self, now: float) -> None:
        self._interpret(SLICE_BYTES)
        self.deadline = max(now, self._fed_at + SLICE_EVERY_S) if self._backlog else None

    def current(self) -> Screen:
        self._interpret(self.behind)
        self.deadline = None
        return self._screen

    def _interpret(self, budget: int) -> None:
        while self._backlog and budget > 0:
            data, layout = self._backlog.popleft()
            self._unplaced = False
            if self._skipped:
                self._screen.skip_to(*layout)
                self._skipped = False
            length = complete_length(data[:budget]) if len(data) > budget else 0
            if length:
                self._backlog.appendleft((data[length:], layout))
                data, budget = data[:length], 0
            self._screen.feed(data)
            self.behind -= len(data)
            budget -= len(data)


# ==== Display =====================================================================================
# In: the agent's output, our banner and overlay, and the time. Out: the bytes for the terminal.
# The agent's bytes pass unchanged, except those that would reach the reserved row.

FRAME_EVERY_S = 0.05
OVERLAY_FRAME_EVERY_S = 0.025
FRAME_PATIENCE_S = 0.5  # for the agent to finish its own frame
POSITION_WAIT_S = 0.25
CATCH_UP_LIMIT = 2 * SLICE_BYTES
REPLAY_LIMIT = 2 * 1024 * 1024
SMALLEST_WITH_BANNER = 3  # a scroll region needs two rows

CURSOR_MODE, PIXEL_MOUSE_MODE, PASTE_MODE, SYNC_MODE = 25, 1016, 2004, 2026
MOUSE_MODES = (9, 1000, 1002, 1003, 1005, 1006, 1015, PIXEL_MOUSE_MODE)
# The modes that a program can leave a terminal broken in, each as a shell expects to find it.
RESTING_MODES = {
    **dict.fromkeys([1, 5, ORIGIN_MODE, 66, *MOUSE_MODES, 1004, 2031, 2048], False),
    **{PASTE_MODE: False, SYNC_MODE: False, AUTOWRAP_MODE: True, CURSOR_MODE: True},
}
# Other lasting switches: how a sequence that sets one ends, and the sequence that undoes it.
SWITCHES = {b"m": b"\x1b[>4m", b"q": b"\x1b[0 q", b"=": b"\x1b>", b"u": b"\x1b[=0u"}

SAVE, RESTORE = "\x1b7", "\x1b8"
PLAIN_TEXT = "\x1b[?6l\x1b(B\x0f\x1b[m"
ASK_POSITION = b"\x1b[6n"
STATUS_QUERY = b"\x1b]7501;?"

# Sequences that draw nothing and must not wait for an overlay to close.
URGENT = re.compile(
    rb"\x1b(?:\[(?:[>=]?0?c|\?u|\??\d+n|\??\d+\$p|>0?q|\?4m|1[1345689]t|\?[\d;]+S)"
    rb"|\](?:(?:[012]|9|52|99|777|7501);[^\x07\x1b]*|[\d;]+\?[\d;?]*)(?:\x07|\x1b\\)"
    rb"|(?:P[+$]q|_G[^\x1b;]*a=q)[^\x1b]*\x1b\\)"
)
FORGETS_THE_WRAP = re.compile(rb"\r|\x1b\[[\d;]*H")


class Size(NamedTuple):
    rows: int
    columns: int
    x_pixels: int = 0
    y_pixels: int = 0


class Overlay(NamedTuple):
    rows: list[Row]
    cursor: tuple[int, int] | None


def set_mode(mode: int, on: bool) -> str:
    return f"\x1b[?{mode}{'h' if on else 'l'}"


def numbers_above(limit: int) -> str:
    """A pattern for the decimal numbers greater than limit."""
    digits = str(limit)
    same_length = [
        digits[:index] + f"[{int(digit) + 1}-9]" + r"\d" * (len(digits) - index - 1)
        for index, digit in enumerate(digits)
        if digit != "9"
    ]
    return "|".join([*same_length, rf"\d{{{len(digits) + 1},}}"])


def watched_sequences(rows: int) -> re.Pattern[bytes]:
    """All that must be seen as it passes. It is the only step that every byte of output takes."""
    return re.compile(
        (
            # Colours and erased lines are most of the traffic, so they are ruled out first.
            r"\x1b(?!\[[0-9;]*[mK])(?:\[(?:"
            rf"(?:{numbers_above(rows)})(?:;\d*)?[Hfd]"
            r"|\d*(?:;\d*)?r|[02]?J|\d*e|6n|[su]|!p|\d? q"
            r"|\?(?:[\d;]+[hl]|[02]?J)|[<>=][\d;]*u|>4(?:;\d*)?m)"
            r"|\](?:[02];|7501;|9;4;|133;A)[^\x07\x1b]*(?:\x07|\x1b\\)"
            r"|[78c=>])"
        ).encode()
    )


class Painter:
    """Turns rows of spans into text for this terminal, through curses' terminfo layer."""

    ANSI = {"cup": b"\x1b[%i%p1%d;%p2%dH", "el": b"\x1b[K", "sgr0": b"\x1b[m", "rev": b"\x1b[7m"}
    ATTRIBUTES = {"bold": "bold", "dim": "dim", "italic": "sitm", "reverse": "rev"}
    COLOURS = {"red": 1, "green": 2, "yellow": 3, "blue": 4, "cyan": 6}
    ASCII = str.maketrans(
        {
            **dict(zip("─│·•…↑↓→▸✓✗●○‹›", "-|-*~^v>>+x*o<>")),
            **{"🔒": "##", "🔓": "  ", "💬": "??", "🚧": "!!"},
        }
    )

    def __init__(self, environment: Mapping[str, str]) -> None:
        import curses

        self._curses = curses
        self._has_terminfo = False
        for term in (environment.get("TERM") or "dumb", "xterm-256color"):
            with contextlib.suppress(curses.error):
                curses.setupterm(term, 1)
                self._has_terminfo = True
                break
        locale = next(filter(None, map(environment.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "")
        self._utf8 = "utf8" in locale.lower().replace("-", "")
        self._styles = {name: self._string(code) for name, code in self.ATTRIBUTES.items()}
        self._styles.update({name: self._string("setaf", n) for name, n in self.COLOURS.items()})
        if environment.get("NO_COLOR"):
            self._styles = {}
        self._styles["selected"] = self._string("rev")
        self._plain, self._erase = self._string("sgr0"), self._string("el")
        # GNU screen lists an alternate screen, but ignores it unless `altscreen` is on.
        self.has_alternate = bool(self._string("smcup")) and "STY" not in environment

    def _string(self, name: str, *numbers: int) -> str:
        code = (self._has_terminfo and self._curses.tigetstr(name)) or self.ANSI.get(name, b"")
        if code and numbers and self._has_terminfo:
            code = self._curses.tparm(code, *numbers)
        return re.sub(rb"\$<[\d.*/]+>", b"", code).decode("latin-1")

    def move(self, y: int, x: int = 0) -> str:
        return self._string("cup", y, x) if self._has_terminfo else f"\x1b[{y + 1};{x + 1}H"

    def fresh_row(self, y: int) -> str:
        return self.move(y) + self._plain + self._erase

    def render(self, row: Row, room: int) -> str:
        """The one way by which our text reaches the terminal, so it is made safe here."""
        parts = []
        for style, text in row:
            if not text.isprintable():
                text = re.sub("[\n\t]", " ", printable(text))
            text = clip(text, room)
            room -= width(text)
            if not self._utf8:
                text = "".join(c if c.isascii() else "?" * cells(c) for c in text.translate(self.ASCII))
            codes = "".join(self._styles.get(name, "") for name in style.split())
            parts.append(codes + text + self._plain if codes else text)
        return "".join(parts)


class Modes:
    """What the agent has switched on in the terminal. Unlike the Mirror, it never lags."""

    def __init__(self) -> None:
        self.private = dict(RESTING_MODES)
        self.alternate = 0  # the mode that switched to it
        self._switches: dict[bytes, bytes] = {}
        self._key_flags: tuple[deque[bytes], deque[bytes]] = deque(maxlen=64), deque(maxlen=64)

    def note(self, sequence: bytes) -> None:
        stack = self._key_flags[bool(self.alternate)]
        if sequence.startswith(b"\x1b[>") and sequence.endswith(b"u"):
            stack.append(sequence)
        elif sequence.startswith(b"\x1b[<"):
            for _ in range(min(len(stack), parameters(sequence[3:-1].decode())[0] or 1)):
                stack.pop()
        elif sequence in (*SWITCHES.values(), b"\x1b[>4;0m"):
            self._switches.pop(b"=" if sequence == b"\x1b>" else sequence[-1:], None)
        else:
            self._switches[sequence[-1:]] = sequence

    def _changed(self) -> list[int]:
        return [mode for mode, on in self.private.items() if on != RESTING_MODES[mode]]

    def undo(self) -> str:
        main, alternate = (f"\x1b[<{len(stack)}u" if stack else "" for stack in self._key_flags)
        leave = alternate + set_mode(self.alternate, False) if self.alternate else ""
        modes = "".join(set_mode(mode, RESTING_MODES[mode]) for mode in self._changed())
        return leave + main + modes + b"".join(SWITCHES[key] for key in self._switches).decode()

    def redo(self) -> str:
        main, alternate = (b"".join(stack).decode() for stack in self._key_flags)
        enter = set_mode(self.alternate, True) + alternate if self.alternate else ""
        modes = "".join(set_mode(mode, self.private[mode]) for mode in self._changed())
        return main + enter + modes + b"".join(self._switches.values()).decode()


class Display:
    """Shares the terminal between the agent, the banner and an overlay.

    We draw between ESC 7 and ESC 8, which needs no model and so works in a flood. That takes the
    terminal's one slot for a saved cursor, so the agent's next restore is served from the model.
    """

    def __init__(
        self, size: Size, painter: Painter, banner: bool, on_report: Callable[[bytes], None]
    ) -> None:
        self.to_terminal = bytearray()
        self.to_agent = bytearray()
        self.modes = Modes()
        self.wants_banner = banner
        self.needs_repaint = False  # only the agent can put its screen right
        self._painter = painter
        self._on_report = on_report
        self._cutter = Cutter()
        self._measure(size)
        self.mirror = Mirror(self.agent_size.rows, self.agent_size.columns)
        self._askers: deque[bool] = deque(maxlen=256)  # of the cursor's position; True for us
        self._position_due = 0.0
        self._slot_taken = False
        self._paste_forced = False
        self._wanted_banner = self._shown_banner = ""
        self._next_frame = 0.0
        self._waiting_since: float | None = None
        self._replay: bytearray | None = None  # the agent's output, while an overlay shows
        self._painted: list[str] = []
        self._painted_cursor = ""
        self._way_back = ""
        self._way_back_is_stale = False

    def _measure(self, size: Size) -> None:
        self.size = size
        self._reserved = self.wants_banner and size.rows >= SMALLEST_WITH_BANNER
        rows = size.rows - self._reserved
        self.agent_size = size._replace(rows=rows, y_pixels=size.y_pixels * rows // size.rows)
        self._region = 0, rows - 1
        self._watched = watched_sequences(rows)

    def write(self, text: str) -> None:
        self.to_terminal += text.encode(errors="replace")

    # ---- Taking the terminal, and giving it back

    def enter(self, now: float) -> None:
        self.write(self.modes.redo())
        self._make_room("", now)

    def resize(self, size: Size, now: float) -> None:
        self._uncover()
        screen = self.mirror.current()
        # Wherever the terminal moved the old banner, it is still this far below the cursor.
        below = f"\x1b[{screen.rows - screen.y}B\r\x1b[m\x1b[J" if self._shown_banner else ""
        if self._reserved:
            self.write(f"{SAVE}\x1b[r{RESTORE}")
        self._measure(size)
        screen.resize(self.agent_size.rows, self.agent_size.columns)
        self._make_room(below, now)

    def _make_room(self, erase_old_banner: str, now: float) -> None:
        if self._reserved:
            self.write("\x1bD\x1b[A")  # scrolls only if the cursor is on the last row
        if self._reserved or erase_old_banner:
            self.write(self._aside(erase_old_banner + self._set_region()))
        self._shown_banner = ""
        self.to_terminal += ASK_POSITION
        self._askers.append(True)
        self._position_due = now + POSITION_WAIT_S
        self.mirror.await_position(self._position_due)

    def awaits_position(self, now: float) -> bool:
        return now < self._position_due

    def release(self) -> None:
        """Gives up all that is ours, and leaves the agent's modes as they are."""
        self._uncover()
        self.force_paste_mode(False)
        self.write(self._blank_banner() + (f"{SAVE}\x1b[r{RESTORE}" if self._reserved else ""))

    def leave(self) -> None:
        """Puts the terminal as a shell expects it."""
        self.release()
        self.write(self.modes.undo())
        unreserve = f"{SAVE}\x1b[r{RESTORE}" if self.modes.alternate or not self._reserved else ""
        self.write(f"{unreserve}\x1b[4l\x1b(B\x0f\x1b[m")

    def unsent(self) -> bytes:
        return self._cutter.held

    def force_paste_mode(self, forced: bool) -> None:
        """Without it, a paste cannot be told from typing."""
        forced = forced and not self.modes.private[PASTE_MODE]
        if forced != self._paste_forced and self._replay is None:
            if not self._cutter.in_long_string:
                self.write(set_mode(PASTE_MODE, forced or self.modes.private[PASTE_MODE]))
                self._paste_forced = forced

    # ---- The agent's output

    def feed(self, data: bytes, now: float) -> None:
        string_end, data, string_start = self._cutter.feed(data)
        layout = self._layout()
        parts, sent, mirrored = [string_end], 0, 0
        if self._waiting_since is not None and now >= self._next_frame:
            sent = self._slip_banner_in(data, parts, now)
        for found in self._watched.finditer(data) if ESC in data else ():
            sequence = found[0]
            if self._needs_the_model(sequence):
                self.mirror.feed(data[mirrored : found.end()], layout, now)
                mirrored, layout = found.end(), self._layout()
            replacement = self._handle(sequence)
            if replacement is not None:
                parts += data[sent : found.start()], replacement
                sent = found.end()
        self.mirror.feed(data[mirrored:], layout, now)
        parts += data[sent:], string_start
        if self._replay is None:
            self.to_terminal += b"".join(parts)
        else:
            self._hold_back(b"".join(parts))

    def _layout(self) -> Layout:
        return bool(self.modes.alternate), *self._region

    def _needs_the_model(self, sequence: bytes) -> bool:
        if sequence == ASK_POSITION:
            return self._replay is not None
        return self._slot_taken and sequence in (b"\x1b8", b"\x1b[u")

    def _handle(self, sequence: bytes) -> bytes | None:
        """What to send in place of a watched sequence, if it cannot go as it is."""
        if sequence[1:2] == b"]":
            if sequence.startswith(STATUS_QUERY):
                self.to_agent += sequence
            else:
                self._on_report(sequence)
            return None
        text = sequence.decode()
        replacement = self._rewrite(text, text[2:-1], text[-1])
        return None if replacement == text else replacement.encode()

    def _rewrite(self, sequence: str, fields: str, final: str) -> str:
        rows = self.agent_size.rows
        if final in "hl":
            return self._set_modes(sequence, parameters(fields[1:]), final == "h")
        if final == "J":
            return self._blank_banner() + sequence
        if final in "Hfd":
            clamp = self._reserved and parameters(fields)[0] > rows
            return f"\x1b[{rows}{sequence[2:].lstrip('0123456789')}" if clamp else sequence
        if final == "e":
            return f"\x1b[{fields}B" if self._reserved else sequence
        if final == "r":
            top, bottom = parameters(fields, 2)
            top, last = top or 1, min(bottom or rows, rows)
            if top < last:
                self._region = top - 1, last - 1
            return f"\x1b[{top};{last}r" if self._reserved and last != bottom else sequence
        if final in "7s":
            self._slot_taken = False
        elif final == "8" or sequence == "\x1b[u":
            if self._slot_taken:
                self._slot_taken = False
                return self.mirror.current().cursor() + SAVE
        elif final == "n":
            if self._replay is not None:
                self.to_agent += b"\x1b[%d;%dR" % self.mirror.current().position()
                return ""
            self._askers.append(False)
        elif final in "cp":
            return self._reset(sequence, full=final == "c")
        else:
            self.modes.note(sequence.encode())
        return sequence

    def _set_modes(self, sequence: str, modes: list[int], on: bool) -> str:
        for mode in modes:
            if mode in RESTING_MODES:
                self.modes.private[mode] = on
                self._paste_forced &= mode != PASTE_MODE
            elif mode in ALTERNATE_MODES:
                self.modes.alternate = mode if on else 0
                if self._reserved:
                    sequence = self._blank_banner() + sequence + self._aside(self._set_region())
        # A replay is one frame, whatever frames it holds.
        return "" if modes == [SYNC_MODE] and self._replay is not None else sequence

    def _reset(self, sequence: str, full: bool) -> str:
        self._region = 0, self.agent_size.rows - 1
        if full:
            self.modes, self._paste_forced = Modes(), False
            self._on_report(sequence.encode())
        if not self._reserved:
            return sequence
        if full:
            return self._blank_banner() + sequence + self._set_region()
        return sequence + self._aside(self._set_region())

    def _set_region(self) -> str:
        top, bottom = self._region
        return f"\x1b[{top + 1};{bottom + 1}r"

    # ---- The terminal's input

    def adapt(self, event: Event) -> Event | None:
        """A reply or a mouse report as the agent should see it, or None if it should not."""
        rows, columns = self.agent_size[:2]
        if event.kind is Kind.MOUSE:
            if event.y < rows or self.modes.private[PIXEL_MOUSE_MODE]:
                return event
            if event.name in ("press", "button"):
                return None
            if event.raw[2:3] == b"M":
                return event._replace(raw=event.raw[:5] + bytes([rows + 32]))
            return event._replace(raw=re.sub(rb"\d+(?=[Mm])", b"%d" % rows, event.raw))
        if event.name == "position":
            return self._take_position(event)
        if event.raw.startswith(STATUS_QUERY):
            return None  # the agent has had our answer
        if self._reserved and (found := re.fullmatch(rb"\x1b\[(48|[489]);([\d;]+)t", event.raw)):
            numbers = parameters(found[2].decode(), 2)
            if found[1] != b"4":
                numbers[:2] = rows, columns
            if found[1] == b"4" or len(numbers) > 2:
                numbers[-2] = numbers[-2] * rows // self.size.rows
            fields = ";".join(map(str, numbers)).encode()
            return event._replace(raw=b"\x1b[%s;%st" % (found[1], fields))
        return event

    def _take_position(self, event: Event) -> Event | None:
        if not self._askers:
            return Event(Kind.KEY, event.raw, key_name("f3", event.x))  # F3 has the same bytes
        if not self._askers.popleft():
            return event
        if True not in self._askers:
            self.mirror.place(event.y, event.x)
            self._position_due = 0.0
        return None

    # ---- The banner

    def draw(self, banner: Row, overlay: Overlay | None, now: float) -> None:
        """Brings the terminal up to date, or sets the deadline at which to try again."""
        room = self.size.columns - 1  # the last cell would leave a wrap pending
        self._wanted_banner = self._painter.render(banner, room) if self._reserved else ""
        if overlay is None:
            self._uncover()
            if self._wanted_banner == self._shown_banner:
                self._waiting_since = None
                return
        if self._waiting_since is None:
            self._waiting_since = now
        if self._may_draw(now):
            if overlay:
                self._paint(overlay)
            else:
                self.write(self._banner_frame(self.mirror.current()))
            self._drawn(now)

    def _drawn(self, now: float) -> None:
        self._waiting_since = None
        self._next_frame = now + (FRAME_EVERY_S if self._replay is None else OVERLAY_FRAME_EVERY_S)

    def _may_draw(self, now: float) -> bool:
        if now < self._next_frame or self.awaits_position(now):
            return False
        busy = self._cutter.in_long_string or self.mirror.behind > CATCH_UP_LIMIT
        busy = busy or (self.modes.private[SYNC_MODE] and self._replay is None)
        return not busy or now >= (self._waiting_since or 0.0) + FRAME_PATIENCE_S

    def deadline(self, now: float) -> float | None:
        """When to call draw again."""
        if self._waiting_since is None:
            return None
        earliest = max(self._next_frame, self._position_due)
        return earliest if earliest > now else self._waiting_since + FRAME_PATIENCE_S

    def _slip_banner_in(self, data: bytes, parts: list[bytes], now: float) -> int:
        """In a flood the model lags, so the banner goes where no wrap can be pending."""
        if self._replay is not None or self.modes.private[SYNC_MODE] or not self._reserved:
            return 0
        found = FORGETS_THE_WRAP.search(data, 0, 4096)
        if not found or self._watched.search(data, 0, found.end()):
            return 0
        if complete_length(data[: found.start()]) < found.start():
            return 0
        parts += data[: found.start()], self._banner_frame(None).encode(errors="replace")
        self._drawn(now)
        return found.start()

    def _aside(self, text: str) -> str:
        self._slot_taken = True
        return SAVE + text + RESTORE

    def _banner_row(self, text: str) -> str:
        self._shown_banner = text
        return self._painter.fresh_row(self.size.rows - 1) + text

    def _blank_banner(self) -> str:
        """Erasing the screen can copy it to scrollback, so the banner goes first."""
        if not self._shown_banner or self._replay is not None:
            return ""
        return self._aside(PLAIN_TEXT + self._banner_row(""))

    def _banner_frame(self, screen: Screen | None) -> str:
        unlink = change_pen(screen.pen, "") if screen else ""
        frame = self._aside(PLAIN_TEXT + unlink + self._banner_row(self._wanted_banner))
        if screen:
            frame += screen.rewrap() + (change_pen("", screen.pen) if LINK_END in unlink else "")
        if self.modes.private[CURSOR_MODE]:
            frame = set_mode(CURSOR_MODE, False) + frame + set_mode(CURSOR_MODE, True)
        return frame

    # ---- Overlays

    @property
    def covered(self) -> bool:
        return self._replay is not None

    def _cover(self) -> None:
        """Notes how to get back to this moment. From there, a replay makes everything exact."""
        screen, private = self.mirror.current(), self.modes.private
        self.force_paste_mode(False)
        self.write(self._blank_banner())
        borrows = self._painter.has_alternate and not self.modes.alternate
        if borrows:
            self.write(set_mode(1049, True))
            self._slot_taken = True
            back = set_mode(1049, False)
            back += screen.cursor() if screen.origin else screen.rewrap() + screen.charsets()
        else:
            blank = self._banner_row("") if self._reserved else ""
            back = blank + screen.redraw() + screen.cursor()
        self._way_back_is_stale = screen.stale and not borrows
        ours = (1002, 1006, PASTE_MODE)
        theirs = [mode for mode in (*MOUSE_MODES, PASTE_MODE) if private[mode]]

        def swap(old: Iterable[int], new: Iterable[int]) -> str:
            return "".join([*(set_mode(m, False) for m in old), *(set_mode(m, True) for m in new)])

        # Kitty's first flag tells Shift+Enter from Enter.
        self.write(f"{PLAIN_TEXT}{change_pen(screen.pen, '')}\x1b[4l\x1b[>1u{swap(theirs, ours)}")
        self._way_back = (
            f"\x1b[<u{swap(ours, theirs)}{back}{set_mode(CURSOR_MODE, private[CURSOR_MODE])}"
            + ("\x1b[4h" if screen.insert else "")
        )
        self._replay = bytearray()
        self._painted, self._painted_cursor = [], ""

    def _uncover(self) -> None:
        if self._replay is not None:
            self.write(set_mode(SYNC_MODE, True) + self._way_back)
            self.to_terminal += self._replay
            if not self._cutter.in_long_string:
                self.write(set_mode(SYNC_MODE, self.modes.private[SYNC_MODE]))
            self._replay = None
            self._shown_banner = ""
            self._next_frame = 0.0
            self.needs_repaint |= self._way_back_is_stale

    def _hold_back(self, data: bytes) -> None:
        assert self._replay is not None
        self.to_terminal += b"".join(URGENT.findall(data))
        self._replay += URGENT.sub(b"", data)
        if len(self._replay) > REPLAY_LIMIT:
            self._uncover()  # the next frame covers it again

    def _paint(self, overlay: Overlay) -> None:
        self.write(set_mode(SYNC_MODE, True))
        if self._replay is None:
            self._cover()
        screen, painter = self.mirror.current(), self._painter
        rows = [painter.render(row, self.size.columns) for row in overlay.rows[: screen.rows]]
        # The agent's editor is at the end of its output, which may be high on the screen.
        below = screen.rows - len(rows)
        first = max(0, screen.used_rows() - below)
        rows += map(screen.styled, range(first, first + below))
        if self._reserved:
            rows.append(self._wanted_banner)
        frame = "".join(
            painter.fresh_row(y) + row
            for y, (row, old) in enumerate(itertools.zip_longest(rows, self._painted))
            if row != old
        )
        cursor = painter.move(*overlay.cursor) + set_mode(CURSOR_MODE, True) if overlay.cursor else ""
        if frame or cursor != self._painted_cursor:
            self.write(set_mode(CURSOR_MODE, False) + frame + cursor)
        self.write(set_mode(SYNC_MODE, False))
        self._painted, self._painted_cursor = rows, cursor
