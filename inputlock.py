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

Only System and Main wait on anything. The others take bytes and the time, and leave bytes in a
buffer. If one of them raises, System falls back to a plain relay.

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


def first_word(text: str) -> tuple[str, str]:
    """The first word, and the rest."""
    word, rest = [*text.split(None, 1), "", ""][:2]
    return word, rest


def numbered(stem: str) -> Iterator[str]:
    """stem, stem-2, stem-3 and so on."""
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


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
KEYSTROKE_BYTES = 32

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
STRING_REPLY = re.compile(rb"%s\x1b\\|(?=\x1b\]\d)%s\x07" % (STRING_OPENER, STRING_OPENER))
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
    if not modifiers & ~(SHIFT | 0xC0) and (
        key == "space" or (len(key) == 1 and key.isprintable())
    ):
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
        self._pasting = self._paste_stalled = False
        self.deadline: float | None = None  # call feed(b"", now) by then

    def feed(self, data: bytes, now: float) -> list[Event]:
        timed_out = not data
        if timed_out and (self.deadline is None or now < self.deadline):
            return []
        if self._paste_stalled and data:
            # A slow link resumes a paste in bulk. A few bytes are a person typing.
            self._pasting = len(data) > KEYSTROKE_BYTES or PASTE_END in data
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
        self._paste_stalled = self._pasting and timed_out
        self._pasting &= not timed_out
        self.deadline = now + self._wait_s() if self._held or self._pasting else None
        return events

    def postpone(self, now: float) -> None:
        """Silence means nothing while the terminal is not being read."""
        self.deadline = now + PASTE_WAIT_S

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
        self.overshot = False  # the cursor was sent down from the last row, outside the region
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

    def skip_to(self, alternate: bool, region: tuple[int, int]) -> None:
        """Carries on after output that was never fed."""
        self._switch_screen(alternate)
        self.top, self.bottom = region
        self.stale = True

    # ---- Reading

    def line(self, y: int, end: int | None = None) -> str:
        return "".join(self._chars[y][:end])

    def used_rows(self) -> int:
        """The rows down to the last that holds text or the cursor."""
        return next(
            y for y in range(self.rows, 0, -1) if y == self.y + 1 or self.line(y - 1).strip()
        )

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
        self.overshot |= self.y > self.bottom and self.y + count >= self.rows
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
        else:
            self.overshot = True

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

Layout = tuple[bool, tuple[int, int]]  # on the alternate screen; the region's top and bottom rows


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

    @property
    def overshot(self) -> bool:
        return self._screen.overshot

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
OUTPUT_QUEUE_LIMIT = 256 * 1024  # past these two, System stops reading from the other side
INPUT_QUEUE_LIMIT = 1024 * 1024
LARGEST_SIDE = 2000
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
FULL_REGION = f"{SAVE}\x1b[r{RESTORE}"
PLAIN_TEXT = "\x1b[?6l\x1b(B\x0f\x1b[m"
RESTING_PEN = "\x1b[4l\x1b(B\x0f\x1b[m"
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
    safe_row = f"[0-{min(9, (rows - 9) // 10)}]?[0-9]" if rows >= 9 else "(?!)"
    return re.compile(
        (
            # Most of the traffic is ruled out first: colours, small moves, the edges of frames.
            rf"\x1b(?!\[[0-9;]*[mKA-DG])(?!\[{safe_row};[0-9]+H)(?!\[\?(?:25|2026)[hl])"
            r"(?:\[(?:"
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
        self._has_terminfo = False
        with contextlib.suppress(ImportError):  # a Python built from source may lack it
            import curses

            self._curses = curses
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
                text = "".join(
                    c if c.isascii() else "?" * cells(c) for c in text.translate(self.ASCII)
                )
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

    def note_frames(self, data: bytes, start: int, end: int) -> None:
        """Agents switch these two in every frame, so only the last switch is looked for."""
        if data.find(b"?", start, end) < 0:  # one byte is far quicker to look for
            return
        for mode, opener in (CURSOR_MODE, b"\x1b[?25"), (SYNC_MODE, b"\x1b[?2026"):
            at = data.rfind(opener, start, end)
            while at >= 0 and not data.startswith((b"h", b"l"), at + len(opener)):
                at = data.rfind(opener, start, at)
            if at >= 0:
                self.private[mode] = data[at + len(opener)] == ord("h")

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

    def __init__(self, size: Size, painter: Painter, banner: bool) -> None:
        self.to_terminal = bytearray()
        self.to_agent = bytearray()
        self.modes = Modes()
        self.wants_banner = banner
        self.needs_repaint = False  # only the agent can put its screen right
        self._painter = painter
        self.on_report: Callable[[bytes], None] = lambda sequence: None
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
        self.terminal_size = size
        is_known = 0 < size.rows <= LARGEST_SIDE and 0 < size.columns <= LARGEST_SIDE
        self.size = size = size if is_known else Size(24, 80)
        self._reserved = self.wants_banner and is_known and size.rows >= SMALLEST_WITH_BANNER
        rows = size.rows - self._reserved
        self.agent_size = size._replace(rows=rows, y_pixels=size.y_pixels * rows // size.rows)
        self.pty_size = self.agent_size if is_known else self.terminal_size
        self._region = 0, rows - 1
        self._watched = watched_sequences(rows)
        self._banner: Row | None = None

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
            self.write(FULL_REGION)
        region = self._region
        self._measure(size)
        if self.agent_size[:2] == (screen.rows, screen.columns):
            self._region = region  # the agent hears of no change, so it will not set it again
        else:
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
        self.write(self._blank_banner() + (FULL_REGION if self._reserved else ""))

    def leave(self) -> None:
        """Puts the terminal as a shell expects it."""
        self.release()
        self.write(self.modes.undo())
        unreserve = FULL_REGION if self.modes.alternate or not self._reserved else ""
        self.write(unreserve + RESTING_PEN)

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
        layout, cutter = (bool(self.modes.alternate), self._region), self._cutter
        is_plain = data.isascii() and not (ESC in data or cutter.held or cutter.in_long_string)
        if is_plain and self._replay is None and self._waiting_since is None:
            self.to_terminal += data
            self.mirror.feed(data, layout, now)
            return
        string_end, data, string_start = cutter.feed(data)
        parts, sent, mirrored = [string_end], 0, 0
        if self._waiting_since is not None and self._cutter.in_long_string:
            self._waiting_since = now  # an image that still arrives must not be cut short
        elif self._waiting_since is not None and now >= self._next_frame:
            sent = self._slip_banner_in(data, parts, now)
        if ESC in data:
            seen = 0
            for found in self._watched.finditer(data):
                self.modes.note_frames(data, seen, found.start())
                sequence, seen = found[0], found.end()
                if self._needs_the_model(sequence):
                    self.mirror.feed(data[mirrored:seen], layout, now)
                    mirrored, layout = seen, (bool(self.modes.alternate), self._region)
                replacement = self._handle(sequence)
                if replacement is not None:
                    parts += data[sent : found.start()], replacement
                    sent = seen
            self.modes.note_frames(data, seen, len(data))
        self.mirror.feed(data[mirrored:], layout, now)
        parts += data[sent:], string_start
        if self._replay is None:
            self.to_terminal += b"".join(parts)
        else:
            self._hold_back(b"".join(parts))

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
                self.on_report(sequence)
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
                if mode == PASTE_MODE:
                    self._paste_forced = False
                    self.on_report(set_mode(mode, on).encode())
            elif mode in ALTERNATE_MODES:
                self.modes.alternate = mode if on else 0
                if self._reserved:
                    sequence = self._blank_banner() + sequence + self._aside(self._set_region())
        return sequence

    def _reset(self, sequence: str, full: bool) -> str:
        self._region = 0, self.agent_size.rows - 1
        if full:
            self.modes, self._paste_forced = Modes(), False
            self.on_report(sequence.encode())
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

    def draw(self, banner: Row, overlay: Callable[[], Overlay] | None, now: float) -> None:
        """Brings the terminal up to date, or sets the deadline at which to try again."""
        if banner is not self._banner:
            room = self.size.columns - 1  # the last cell would leave a wrap pending
            self._wanted_banner = self._painter.render(banner, room) if self._reserved else ""
            self._banner = banner
        if overlay is None:
            self._uncover()
            is_damaged = self._reserved and self.mirror.overshot
            if self._wanted_banner == self._shown_banner and not is_damaged:
                self._waiting_since = None
                return
        is_backed_up = overlay is not None and len(self.to_terminal) > OUTPUT_QUEUE_LIMIT
        if self._waiting_since is None or is_backed_up:
            self._waiting_since = now
        if self._may_draw(now) and not is_backed_up:
            if overlay:
                self._paint(overlay())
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
        soonest = max(self._next_frame, self._position_due)
        return soonest if soonest > now else self._waiting_since + FRAME_PATIENCE_S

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
        if screen and screen.overshot and self._reserved:
            # Below the agent's own region nothing stops its cursor, so it has been on our row.
            screen.overshot, last = False, screen.rows - 1
            frame += (
                PLAIN_TEXT + self._painter.fresh_row(last) + screen.styled(last) + screen.cursor()
            )
        elif screen:
            frame += screen.rewrap() + (change_pen("", screen.pen) if LINK_END in unlink else "")
        if self.modes.private[CURSOR_MODE]:
            frame = set_mode(CURSOR_MODE, False) + frame + set_mode(CURSOR_MODE, True)
        return frame

    # ---- Overlays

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
        # A replay is one frame, whatever frames it holds.
        self._replay += URGENT.sub(b"", data).replace(b"\x1b[?2026l", b"")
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
        cursor = (
            painter.move(*overlay.cursor) + set_mode(CURSOR_MODE, True) if overlay.cursor else ""
        )
        if frame or cursor != self._painted_cursor:
            self.write(set_mode(CURSOR_MODE, False) + frame + cursor)
        self.write(set_mode(SYNC_MODE, False))
        self._painted, self._painted_cursor = rows, cursor


# ==== Jobs ========================================================================================
# Work of many steps is a coroutine that awaits conditions; the loop resumes it. Other processes
# appear here as buffers, which System fills and empties.

LINE_LIMIT = 8 * 1024 * 1024  # of one JSON line, and of a program's output
REPLY_WAIT_S = 10.0
LAST_OUTPUT_WAIT_S = 0.25

Message = dict[str, Any]
Job = Coroutine[Any, Any, Any]


class Refusal(Exception):
    """An expected failure. Its text is for the user, and names the cause."""


class Silence(Refusal):
    """The other process gave no answer."""


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"{what}: {error.strerror or error}") from error


def text_in(message: Message, key: str) -> str:
    """Like the two below, it reads a field from another process, which may send anything."""
    value = message.get(key)
    return value if isinstance(value, str) else ""


def object_in(message: Message, key: str) -> Message:
    value = message.get(key)
    return value if isinstance(value, dict) else {}


def list_in(message: Message, key: str, kind: type) -> list[Any]:
    value = message.get(key)
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []


class Until:
    """Awaiting it gives True once the condition holds, or False once the timeout has passed."""

    def __init__(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        self.condition, self.timeout = condition, timeout
        self.deadline: float | None = None

    def __await__(self) -> Generator[Until, None, bool]:
        if not self.condition():
            yield self
        return bool(self.condition())


def pause(seconds: float) -> Until:
    return Until(lambda: False, seconds)


def change_in(observe: Callable[[], object]) -> Until:
    before = observe()
    return Until(lambda: observe() != before)


def earliest(*deadlines: float | None) -> float | None:
    return min([deadline for deadline in deadlines if deadline is not None], default=None)


class Jobs:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._waiting: dict[Job, Until] = {}
        self._log = log
        self.deadline: float | None = None
        self.steps = 0  # taken so far; while it stands still, no job has changed anything

    def __contains__(self, job: Job) -> bool:
        return job in self._waiting

    def start(self, job: Job) -> None:
        self._waiting[job] = Until(lambda: True)
        self.deadline = 0.0

    def run(self, now: float) -> bool:
        """Resumes jobs until all are waiting, and says whether any ran."""
        ran = False
        while ready := [
            job
            for job, wait in self._waiting.items()
            if wait.condition() or (wait.deadline is not None and now >= wait.deadline)
        ]:
            ran = True
            for job in ready:
                self._resume(job, now)
        if ran:
            self.deadline = earliest(*(wait.deadline for wait in self._waiting.values()))
        return ran

    def _resume(self, job: Job, now: float) -> None:
        del self._waiting[job]
        self.steps += 1
        try:
            wait = self._waiting[job] = job.send(None)
            wait.deadline = None if wait.timeout is None else now + wait.timeout
        except StopIteration:
            pass
        except Refusal as refusal:
            self._log(f"gave up: {refusal}")

    def abandon(self) -> None:
        while self._waiting:
            with contextlib.suppress(Exception):
                self._waiting.popitem()[0].close()
        self.deadline = None


class Turnstile:
    """Lets one job at a time through `async with`."""

    def __init__(self) -> None:
        self.is_taken = False

    async def __aenter__(self) -> None:
        while self.is_taken:
            await Until(lambda: not self.is_taken)
        self.is_taken = True

    async def __aexit__(self, *_: object) -> None:
        self.is_taken = False


class Pipe:
    """Our end of a connection."""

    def __init__(self) -> None:
        self.incoming = bytearray()
        self.outgoing = bytearray()
        self.ended = False  # nothing more will come
        self.input_done = False  # tell the peer so, once outgoing is sent
        self.closing = False  # close, once outgoing is sent
        self.has_spoken = False  # a whole line
        self.overflowed = False  # the start of incoming was dropped
        self.lasting = False  # stays open if we fall back to a plain relay


class Process:
    def __init__(self) -> None:
        self.pid = 0
        self.stdio, self.errors = Pipe(), Pipe()
        self.status: int | None = None


class Link:
    """JSON lines over a Pipe. A line that is no object, or is too long, is skipped."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self._inbox: deque[Message] = deque()
        self._replies: dict[int, Message | None] = {}
        self._numbers = itertools.count(1)
        self._line = bytearray()
        self._skipping = False

    @property
    def alive(self) -> bool:
        return not (self.pipe.ended or self.pipe.closing)

    def close(self) -> None:
        self.pipe.closing = True

    def send(self, **message: object) -> None:
        if len(self.pipe.outgoing) > 2 * LINE_LIMIT:
            self.pipe.outgoing.clear()
            self.close()
        if not self.pipe.closing:
            self.pipe.outgoing += json.dumps(message).encode() + b"\n"

    def reply(self, request: Message, value: object = None, error: str = "") -> None:
        self.send(re=request.get("id"), **{"error": error} if error else {"value": value})

    async def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None at the end or the timeout."""
        await Until(lambda: self._sort() or self._inbox or not self.alive, timeout)
        return self._inbox.popleft() if self._inbox else None

    async def request(self, peer: str, timeout: float | None, **message: object) -> Any:
        number = next(self._numbers)
        self._replies[number] = None
        self.send(id=number, **message)
        await Until(lambda: self._sort() or self._replies[number] or not self.alive, timeout)
        reply = self._replies.pop(number)
        if reply is None:
            raise Silence(f"{peer} did not answer" if self.alive else f"{peer} has gone")
        if "error" in reply:
            raise Refusal(str(reply["error"]))
        return reply.get("value")

    def _sort(self) -> bool:
        """Moves what has arrived to the inbox or the replies. False, to chain in a condition."""
        if self.pipe.incoming:
            *ends, rest = self.pipe.incoming.split(b"\n")
            self.pipe.has_spoken |= bool(ends)
            self.pipe.incoming.clear()
            for end in ends:
                if not self._skipping:
                    self._file(self._line + end)
                self._line, self._skipping = bytearray(), False
            self._line += rest
            if len(self._line) > LINE_LIMIT:
                self._line, self._skipping = bytearray(), True
        return False

    def _file(self, line: bytearray) -> None:
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return
        if not isinstance(message, dict):
            return
        if "re" not in message:
            self._inbox.append(message)
        elif isinstance(message["re"], int) and message["re"] in self._replies:
            self._replies[message["re"]] = message


class Host(Protocol):
    """What System lends to the sections above it."""

    now: float
    jobs: Jobs
    environment: dict[str, str]

    def launch(
        self, argv: Sequence[str], cwd: str | None = None, extra: Mapping[str, str] | None = None
    ) -> Process: ...

    def kill(self, process: Process) -> None: ...

    def connect(self, path: str) -> Pipe: ...

    def log(self, text: str) -> None: ...


class Result(NamedTuple):
    status: int
    output: str
    errors: str


async def run_program(
    host: Host,
    *argv: str,
    stdin: bytes = b"",
    cwd: str | None = None,
    timeout: float = REPLY_WAIT_S,
) -> Result:
    process = host.launch(argv, cwd)
    process.stdio.outgoing += stdin
    process.stdio.input_done = True
    try:
        if not await Until(lambda: process.status is not None, timeout):
            raise Refusal(f"{argv[0]} did not finish in {timeout:g} s")
        # xclip, for one, leaves a child that holds its output open.
        await Until(lambda: process.stdio.ended and process.errors.ended, LAST_OUTPUT_WAIT_S)
    finally:
        host.kill(process)
    if process.stdio.overflowed:
        raise Refusal(f"{argv[0]} printed more than {LINE_LIMIT >> 20} MB")
    output, errors = (os.fsdecode(bytes(p.incoming)) for p in (process.stdio, process.errors))
    return Result(process.status or 0, output, errors.strip())


async def output_of(
    host: Host, *argv: str, cwd: str | None = None, timeout: float = REPLY_WAIT_S
) -> str:
    result = await run_program(host, *argv, cwd=cwd, timeout=timeout)
    if result.status:
        raise Refusal(f"{argv[0]}: {result.errors or f'exit status {result.status}'}")
    return result.output.removesuffix("\n")


# ==== Files =======================================================================================
# Where our files live, and how they are read and written. All are small, and on local disks.

FILE_LIMIT = 1024 * 1024
SOCKET_PATH_LIMIT = 100  # macOS allows 104 bytes, Linux 108
SOCKET_NAME = "socket"
LONGEST_OWN_PATH = f"/process-4194304/{SOCKET_NAME}"


def random_name() -> str:
    return os.urandom(6).hex()


def home_path(environment: Mapping[str, str], variable: str, default: str) -> str:
    """The folder that an XDG variable names, or its default under the home folder."""
    folder = environment.get(variable, "")
    return folder if os.path.isabs(folder) else os.path.expanduser(f"~/{default}")


def read_file(path: str, limit: int = FILE_LIMIT) -> bytes:
    with refusing(path), open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise Refusal(f"{path}: larger than {limit // 1024} KB")
    return data


def create_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """Never over another file, and never half of one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except OSError:
        os.unlink(path)
        raise


def create_numbered(stem: str, suffix: str, data: bytes) -> str:
    """Writes under the first name that is free, and gives that."""
    with refusing(f"cannot write {stem}{suffix}"):
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        for path in (name + suffix for name in numbered(stem)):
            with contextlib.suppress(FileExistsError):
                create_file(path, data)
                break
    return path


def replace_file(path: str, data: bytes) -> None:
    """Atomic, and through a symlink, which is how dotfiles are kept."""
    target = os.path.realpath(path)
    draft = f"{target}.{random_name()}.tmp"
    with refusing(f"cannot write {path}"):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        mode = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else 0o600
        create_file(draft, data, mode)
        os.replace(draft, target)


def remove_file(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def remove_folder(folder: str) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        for name in files:
            remove_file(os.path.join(parent, name))
        with contextlib.suppress(OSError):
            os.rmdir(parent)


def is_private(folder: str, create: bool = False) -> bool:
    try:
        if create:
            os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return False
    return True


class Places:
    """Each wrapper and each managed process has a folder of its own, which goes when it ends."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        bases = [environment.get("XDG_RUNTIME_DIR"), environment.get("TMPDIR"), "/tmp"]
        self._state = os.path.join(
            home_path(environment, "XDG_STATE_HOME", ".local/state"), "inputlock"
        )
        roots = [os.path.join(base, f"inputlock-{os.getuid()}") for base in bases if base]
        self._roots = [
            root
            for root in dict.fromkeys([*roots, os.path.join(self._state, "run")])
            if os.path.isabs(root)
            and len(os.fsencode(root + LONGEST_OWN_PATH)) <= SOCKET_PATH_LIMIT
        ]
        self.own = ""

    def root(self) -> str:
        for root in self._roots:
            if is_private(root, create=True) and os.access(root, os.W_OK):
                return root
        raise Refusal(f"no private folder for sockets among {', '.join(self._roots)}")

    def claim(self, kind: str) -> None:
        self.sockets(kind)
        folder = os.path.join(self.root(), f"{kind}-{os.getpid()}")
        remove_folder(folder)
        with refusing(f"cannot create {folder}"):
            os.mkdir(folder, 0o700)
        self.own = folder

    @property
    def socket(self) -> str:
        return os.path.join(self.own, SOCKET_NAME)

    def scratch(self, suffix: str) -> str:
        return os.path.join(self.own, random_name() + suffix)

    def sockets(self, kind: str) -> list[str]:
        """The sockets of those that run. Folders whose owner was killed are cleared on the way."""
        found = []
        for root in filter(is_private, self._roots):
            for name in names_in(root):
                owner = re.fullmatch(rf"{kind}-(\d+)", name)
                if owner and is_running(int(owner[1])):
                    found.append(os.path.join(root, name, SOCKET_NAME))
                elif owner:
                    remove_folder(os.path.join(root, name))
        return found

    def lasting(self, *names: str) -> str:
        """A path that outlives this run. With no usable home, it lasts as long as /tmp does."""
        usable = os.path.isabs(self._state) and is_private(self._state, create=True)
        folder = self._state if usable and os.access(self._state, os.W_OK) else self.root()
        return os.path.join(folder, *names)


# ==== Settings ====================================================================================
# In: the settings files, the environment and the command line. Out: a value for every key, and a
# message for each thing that was wrong. A wrong value never costs the others.

ALLOWLIST = "readOnlyExtensionAllowlist"
EXCLUDED = "readOnlyExtensionAllowlistExclude"
READ_OLDER = "readExtensionFiles"
PROMPT_NAMES = ["framing", "focusAnchor"] + [
    f"laneReminders.{name}" for name in ("preamble", "base", "escalated", "failedNote")
]
PROMPT_KEYS = [f"promptPack.{name}" for name in PROMPT_NAMES]
PROJECT_FILE = ".pi/pi-better-btw/config.json"

Check = Callable[[Any], Any]  # gives the value in its plain form, or refuses


def one_of(*choices: object) -> Check:
    def check(value: Any) -> Any:
        if not any(value == choice and type(value) is type(choice) for choice in choices):
            raise Refusal(f"must be {' or '.join(map(json.dumps, choices))}")
        return value

    return check


def between(low: float, high: float) -> Check:
    def check(value: Any) -> Any:
        whole = isinstance(low, int)
        if type(value) not in (int, type(low)) or not low <= value <= high:
            raise Refusal(f"must be a {'whole ' if whole else ''}number from {low} to {high}")
        return value

    return check


def check_text(value: Any) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise Refusal("must be text")
    return value


def check_names(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) and name for name in value):
        raise Refusal("must be a list of names")
    return value


def check_pattern(value: Any) -> str:
    try:
        return re.compile(check_text(value)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise Refusal(f"is no regular expression: {error}") from error


def check_key(value: Any) -> str:
    if name := parse_key(check_text(value).strip()):
        return name
    raise Refusal(f"names no key: {value!r}")


def check_hotkey(value: Any) -> str:
    name = check_key(value)
    *held, key = name.split("+")
    if key not in FUNCTION_KEYS and not set(held) - {"shift"}:
        raise Refusal("needs Ctrl, Alt or Super, or a function key, such as ctrl+alt+i or f9")
    if name in ("ctrl+c", "ctrl+d", "ctrl+z"):
        raise Refusal(f"cannot be {name}: the agent would never get it")
    if name in ("ctrl+h", "ctrl+j", *(f"ctrl+{twin}" for twin in CONTROL_TWINS)):
        raise Refusal(f"cannot be {name}: terminals send it as Backspace, Enter, Tab or Esc")
    return name


def check_rules(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(rule, dict) for rule in value):
        raise Refusal('must be a list of {"name": …, "label": …}')
    names = [text_in(rule, "name") for rule in value]
    for name, rule in zip(names, value):
        label = text_in(rule, "label")
        if not re.fullmatch(r"\S+", name) or name == "herdr:blocked":
            raise Refusal(f"cannot have a rule named {name!r}")
        if names.count(name) > 1:
            raise Refusal(f"has two rules for {name}")
        if not (0 < len(label) <= 80 and label.strip()) or "\n" in label:
            raise Refusal(f"needs a label for {name}: one line of 1 to 80 characters")
    return value


AGENT_FIELDS: dict[str, Check] = {
    "commands": check_names,
    **dict.fromkeys(
        ["workingTitle", "blockedTitle", "workingScreen", "blockedScreen"], check_pattern
    ),
    **dict.fromkeys(["idleMessage", "emptyPrompt"], check_pattern),
    "screenRows": between(1, 500),
    "progress": one_of(True, False),
    "dialogDelayMs": between(0, 10000),
    "passKeys": lambda value: [check_key(name) for name in check_names(value)],
}


def check_agents(value: Any) -> dict[str, Message]:
    if not isinstance(value, dict) or not all(isinstance(row, dict) for row in value.values()):
        raise Refusal("must be an object with an object for each agent")
    rows: dict[str, Message] = {name: {} for name in value}
    for name, row in value.items():
        for field, given in row.items():
            if field not in AGENT_FIELDS:
                raise Refusal(f"has an unknown key, {name}.{field}")
            try:
                rows[name][field] = AGENT_FIELDS[field](given)
            except Refusal as refusal:
                raise Refusal(f"has {name}.{field}, which {refusal}") from refusal
    return rows


class Setting(NamedTuple):
    default: Any
    check: Check
    summary: str
    choices: tuple[Any, ...] = ()


def choice(summary: str, *choices: object) -> Setting:
    return Setting(choices[0], one_of(*choices), summary, choices)


SCHEMA = {
    "enabled": choice("Lock the keyboard while the agent works", True, False),
    "toggleKey": Setting("ctrl+alt+i", check_hotkey, "The key that unlocks, and locks again"),
    "allowToolExpandInWatch": choice("Let Pi's key for tool output pass the lock", False, True),
    "unlockPolicy": choice("Unlock when the run ends, or by the toggle", "agent-settled", "manual"),
    "sideChatKey": Setting("alt+w", check_hotkey, "The key that shows and hides the side chat"),
    ALLOWLIST: Setting(
        ["web_search", "source_check", "fetch_content", "get_search_content"],
        check_names,
        "More tools for the read-only side chat; the layers add up",
    ),
    EXCLUDED: Setting([], check_names, "Tools to take off that list"),
    **dict.fromkeys(PROMPT_KEYS, Setting("", check_text, "A file that replaces this prompt")),
    "runtime.injectSystemPrompt": choice("Tell the model when to use herdr_process", True, False),
    "process.backend": choice("Where panes open", "auto", "herdr", "tmux", "off"),
    "process.defaultDirection": choice("The side on which a pane opens", "down", "right"),
    "process.defaultRatio": Setting(0.35, between(0.1, 0.9), "A new pane's share of the space"),
    "process.readyTimeoutMs": Setting(60000, between(100, 600000), "The wait for readiness"),
    "process.defaultLifetime": choice("How long a process lives", "session", "persistent"),
    "process.defaultShell": choice("Run commands in bash, or in your own shell", "bash", "pane"),
    "blocked.events": Setting([], check_rules, "Extension events that mark the pane as blocked"),
    "blocked.tools": Setting(
        [{"name": "ask_user_question", "label": "question"}],
        check_rules,
        "Tools that mark the pane as blocked while they run",
    ),
    "agents": Setting({}, check_agents, "Rows to add to the table of agents, or to change in it"),
    READ_OLDER: choice("Read the three replaced extensions' files too", True, False),
}
GROUPS = {key.rpartition(".")[0] for key in SCHEMA} - {""}


def default_draft() -> Message:
    """The defaults as a file would hold them: its allowlist only adds to the built-in one."""
    return {**{key: setting.default for key, setting in SCHEMA.items()}, ALLOWLIST: []}


def read_document(path: str, limit: int = FILE_LIMIT) -> Message:
    data = read_file(path, limit)
    try:
        document = json.loads(data) if data.strip() else {}
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}: line {error.lineno}, column {error.colno}: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}: not JSON in UTF-8: {error}") from error
    if not isinstance(document, dict):
        raise Refusal(f"{path}: must hold a JSON object")
    return document


def flatten(document: Message, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if prefix + name in GROUPS and isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def check_layer(where: str, given: Iterable[tuple[str, Any]], problems: list[str]) -> Message:
    layer = {}
    for key, value in given:
        try:
            if key not in SCHEMA:
                raise Refusal("must be an object" if key in GROUPS else "is not a setting")
            layer[key] = SCHEMA[key].check(value)
        except Refusal as refusal:
            problems.append(f"{where}: {key} {refusal}")
    return layer


def read_layer(path: str, problems: list[str]) -> Message:
    try:
        return check_layer(path, flatten(read_document(path)), problems)
    except Refusal as refusal:
        problems.append(str(refusal))
        return {}


def store(document: Message, key: str, value: object) -> None:
    """Sets a dotted key in a nested document. None removes it."""
    document.pop(key, None)
    group, dot, rest = key.partition(".")
    if dot:
        inner = object_in(document, group)
        store(inner, rest, value)
        key, value = group, inner or None
    if value is None:
        document.pop(key, None)
    else:
        document[key] = value


class Settings:
    """Later layers win: defaults, the replaced extensions' files, our file, then overrides."""

    def __init__(
        self,
        environment: Mapping[str, str],
        path: str | None = None,
        toggle_key: str | None = None,
        pi_folder: str | None = None,
    ) -> None:
        config_home = home_path(environment, "XDG_CONFIG_HOME", ".config")
        self.path = os.path.abspath(path or os.path.join(config_home, "inputlock", "config.json"))
        self._named = path is not None
        folder = pi_folder or environment.get("PI_CODING_AGENT_DIR") or "~/.pi/agent"
        self._pi_folder = os.path.abspath(os.path.expanduser(folder))
        self._switch = environment.get("PI_INPUT_LOCK", "")
        self._toggle_key = toggle_key
        self.version = 0
        self.load()

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def _older_files(self) -> list[str]:
        def existing(*names: str) -> list[str]:
            return list(filter(os.path.exists, (os.path.join(self._pi_folder, n) for n in names)))

        lock = existing("pi-input-lock.json", "extensions/pi-input-lock/config.json")[:1]
        companion = "extension-data/pi-herdr-companion/config.json"
        return lock + existing("pi-better-btw/config.json", companion)

    def load(self) -> None:
        self.problems: list[str] = []
        self.origins: dict[str, str] = {}
        self._values = {key: setting.default for key, setting in SCHEMA.items()}
        has_file = self._named or os.path.lexists(self.path)
        ours = read_layer(self.path, self.problems) if has_file else {}
        for path in self._older_files() if ours.get(READ_OLDER, True) else []:
            self._apply(path, read_layer(path, self.problems))
        self._apply(self.path, ours)
        self.saved = {**self._values, **{key: ours.get(key, []) for key in (ALLOWLIST, EXCLUDED)}}
        if self._switch in ("0", "1"):
            self._apply("PI_INPUT_LOCK", {"enabled": self._switch == "1"})
        elif self._switch:
            self.problems.append(f"PI_INPUT_LOCK must be 0 or 1, not {self._switch!r}")
        if self._toggle_key:
            self._apply("--toggle-key", {"toggleKey": self._toggle_key})
        if self["toggleKey"] == self["sideChatKey"]:
            self.problems.append("toggleKey and sideChatKey are the same key; it toggles the lock")
        self.version += 1

    def _apply(self, origin: str, layer: Message) -> None:
        for key, value in layer.items():
            adds_up = key in (ALLOWLIST, EXCLUDED)
            self._values[key] = list(dict.fromkeys(self[key] + value)) if adds_up else value
            self.origins[key] = origin

    def prompt_files(self) -> dict[str, str]:
        return {
            key: os.path.join(os.path.dirname(self.origins[key]), os.path.expanduser(self[key]))
            for key in PROMPT_KEYS
            if self[key]
        }

    def save(self, changes: Message) -> None:
        """Writes these keys, and leaves the rest of the file as it is. None removes a key."""
        self._write(read_document(self.path) if os.path.exists(self.path) else {}, changes)

    def reset(self) -> str:
        """Puts the defaults in force. Gives the path of the backup, if there was a file."""
        backup, document = "", {}
        if os.path.exists(self.path):
            backup = create_numbered(self.path, ".bak", read_file(self.path))
            with contextlib.suppress(Refusal):
                document = read_document(self.path)
        self._write(document, {**dict.fromkeys(SCHEMA), READ_OLDER: False})
        return backup

    def _write(self, document: Message, changes: Message) -> None:
        for key, value in changes.items():
            store(document, key, value)
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
        replace_file(self.path, text.encode(errors="backslashreplace"))
        self.load()


def read_prompt(path: str) -> str:
    if not os.path.isfile(path):
        raise Refusal(f"{path}: no such file")
    try:
        return unix_lines(read_file(path).decode("utf-8-sig")).strip()
    except UnicodeDecodeError as error:
        raise Refusal(f"{path}: not UTF-8 text") from error


class ProjectLayer:
    """It comes with a cloned repository, so what it adds counts only once the user agrees."""

    def __init__(self, project: str) -> None:
        self.path = os.path.join(project, PROJECT_FILE)
        self.problems: list[str] = []
        layer = read_layer(self.path, self.problems) if os.path.isfile(self.path) else {}
        self.allowed: list[str] = layer.pop(ALLOWLIST, [])
        self.excluded: list[str] = layer.pop(EXCLUDED, [])
        self.prompts: dict[str, str] = {}
        inside = os.path.join(os.path.realpath(project), "")
        for key, name in layer.items():
            try:
                if key not in PROMPT_KEYS:
                    raise Refusal("a project sets only the side chat's tools and prompts")
                path = os.path.realpath(os.path.join(os.path.dirname(self.path), name))
                if not path.startswith(inside):
                    raise Refusal(f"{path} is outside the project")
                self.prompts[key] = read_prompt(path)
            except Refusal as refusal:
                self.problems.append(f"{self.path}: {key} is ignored: {refusal}")

    def digest(self) -> str:
        import hashlib

        return hashlib.sha256(
            json.dumps([self.path, self.allowed, self.prompts]).encode()
        ).hexdigest()


# ==== Agents ======================================================================================
# In: status reports, titles, hooks, the screen and the time. Out: whether the agent is running,
# and whether a dialog wants the keyboard. Unknown is idle.

RECORD_LIMIT = 64
REPORT_LIMIT = 4096
PAGING = ["pageup", "pagedown"]

# Screen patterns are matched against the last screenRows rows in use, where an answer's text
# cannot be. passKeys leaves out each key that would swap the draft for history.
ANY_AGENT: Message = {"screenRows": 3, "dialogDelayMs": 0, "passKeys": [*ARROWS, *PAGING]}
AGENTS: dict[str, Message] = {
    "pi": {"passKeys": []},
    "claude": {
        "idleMessage": r"^\d+ shells? still running$",
        "workingTitle": "^[◐◑] ",
        "workingScreen": r"\besc to interrupt",
        "blockedScreen": r"(?i)\besc to cancel",
        "screenRows": 1,
        "dialogDelayMs": 2000,
        "passKeys": PAGING,
        "emptyPrompt": r"^❯\s$",
    },
    "codex": {
        "workingTitle": "^[\u2800-\u28ff]",
        "blockedTitle": r"^\[ [!.] \] Action Required",
        "blockedScreen": r"(?i)\benter to (confirm|submit|continue)",
        "screenRows": 1,
        "dialogDelayMs": 2000,
        "passKeys": PAGING,
        "emptyPrompt": r"^› $",
    },
    "opencode": {
        "workingScreen": r"^ +[■⬝]{4}| esc (again to )?interrupt",
        "blockedScreen": r"^ +┃.*\benter (confirm|submit|toggle)",
        "passKeys": PAGING,
        "emptyPrompt": r"^ +┃  $",
    },
    "gemini": {
        "workingTitle": "^[✦⏲]",
        "blockedTitle": "^✋",
        "blockedScreen": r"^╰─+╯$",
        "screenRows": 1,
        "passKeys": [],
        "emptyPrompt": r"^\W+$",
    },
}
PASSWORD_WORDS = re.compile(r"(?i)pass(word|phrase|code)|\bpin\b|verification code")
PROMPT_END = re.compile(r"[:：?>]\s*\**$")


class Activity(enum.Enum):
    IDLE = "idle"
    WORKING = "working"
    BLOCKED = "blocked"


class Dialog(enum.Enum):
    NONE = "none"
    ASKED = "asked"  # by the agent, at a moment that the user did not choose
    OPENED = "opened"  # by the user: a picker, an external editor


class Reading(NamedTuple):
    source: str = "none"
    running: bool = False
    dialog: Dialog = Dialog.NONE
    question: int = 0  # the same for the steps of one dialog
    runs: int = 0  # that this source has seen begin, so that none slips between two readings

    @property
    def activity(self) -> Activity:
        if self.dialog is Dialog.ASKED:
            return Activity.BLOCKED
        return Activity.WORKING if self.running else Activity.IDLE


class Agent:
    """One row of the table, with the user's changes. A name that it lacks gets ANY_AGENT."""

    def __init__(self, name: str, user_rows: Mapping[str, Message]) -> None:
        self.row = {**ANY_AGENT, **AGENTS.get(name, {}), **user_rows.get(name, {})}

    def matches(self, field: str, text: str) -> bool:
        pattern = self.row.get(field)
        return bool(pattern and re.search(pattern, text, re.MULTILINE))


def agent_for(command: str, user_rows: Mapping[str, Message]) -> str:
    """The row that a command's name picks, or ""."""
    for name in [*user_rows, *AGENTS]:
        if os.path.basename(command) in Agent(name, user_rows).row.get("commands", [name]):
            return name
    return ""


def asks_for_password(screen: Screen, reads_lines: bool) -> bool:
    """For a pty that has its echo off."""
    before_cursor = screen.line(screen.y, screen.x)
    if not PROMPT_END.search(before_cursor):
        return False
    return reads_lines or bool(PASSWORD_WORDS.search(before_cursor))


class Signals:
    """Keeps what the agent has reported, and reads the best source that is alive."""

    def __init__(self, agent: Agent, screen: Callable[[], Screen]) -> None:
        self.agent = agent
        self.hook: Activity | None = None
        self.deadline: float | None = None  # read again by then
        self._screen = screen
        self._records: dict[str, tuple[str, str]] = {}  # OSC 7501: state and message, by id
        self._title = ""
        self._in_progress = False
        self._matched: set[str] = set()  # the screen patterns that did, in the latest reading
        self._remembered: set[str] | None = None
        self._blocked_since: float | None = None
        self._questions = self._runs = 0
        self._last = self._without_hook = Reading()

    @property
    def expects_dialog(self) -> bool:
        return self.deadline is not None

    @property
    def reads_the_screen(self) -> bool:
        row = self.agent.row
        if self._records:
            return self.expects_dialog
        return bool(row.get("workingScreen") or row.get("blockedScreen"))

    def report(self, sequence: bytes) -> None:
        body = sequence[2:].removesuffix(ST).removesuffix(b"\x07").decode(errors="replace")
        code, _, rest = body.partition(";")
        if sequence == b"\x1bc" or code == "133":
            self._records.clear()
        elif code == "7501" and len(sequence) <= REPORT_LIMIT:
            self._record(dict(field.partition("=")[::2] for field in rest.split(":")))
        elif code == "9":
            self._in_progress = rest[2:3] in ("1", "3")
        elif code in ("0", "2"):
            self._title = rest[:REPORT_LIMIT]

    def _record(self, fields: dict[str, str]) -> None:
        name, state = fields.get("id", ""), fields.get("state")
        if state == "clear":
            for other in list(self._records):
                if not name or f"{other}/".startswith(f"{name}/"):
                    del self._records[other]
        elif state in ("working", "blocked", "idle", "done", "error"):
            try:
                message = a2b_base64(fields.get("msg", "") + "==").decode(errors="replace")
            except ValueError:
                message = ""
            if state == "blocked" and self._records.get(name) != (state, message):
                self._questions += 1
                self._blocked_since = None
            was_running, was_idle = self._reports_a_run(), self._records.get(name) == ("idle", "")
            if name in self._records or not name or len(self._records) < RECORD_LIMIT:
                self._records[name] = state, message
            # Of a very short run, an agent may report only the end.
            self._runs += not was_running and (
                self._reports_a_run() or (was_idle and state == "done")
            )

    def _reports_a_run(self) -> bool:
        followed = [self._records[""]] if "" in self._records else self._records.values()
        return self._reports_a_dialog() or any(
            state == "working" and not self.agent.matches("idleMessage", message)
            for state, message in followed
        )

    def _reports_a_dialog(self) -> bool:
        return any(state == "blocked" for state, _ in self._records.values())

    def read(self, bridge: Reading | None, now: float, may_look: bool) -> Reading:
        """Without may_look, the screen counts as it did the last time."""
        self.deadline = None
        self._remembered, self._matched = None if may_look else self._matched, set()
        reading = bridge or self._from_records(now) or self._from_row()
        before, self._without_hook = self._without_hook, reading
        # Hooks miss aborts, so the end of a run as any other source sees it ends theirs too.
        has_ended = (before.running or reading.runs > before.runs) and not reading.running
        if has_ended or (bridge and bridge != before):
            self.hook = None
        if self.hook:
            reading = self._reading("hook", self.hook)
        self._last = reading
        return reading

    def _reading(self, source: str, activity: Activity) -> Reading:
        if activity is not Activity.BLOCKED:
            return Reading(source, activity is Activity.WORKING)
        self._questions += self._last.dialog is Dialog.NONE
        return Reading(source, True, Dialog.ASKED, self._questions)

    def _from_records(self, now: float) -> Reading | None:
        if not self._reports_a_dialog():
            self._blocked_since = None
        elif self._dialog_is_drawn(now):
            return self._reading("status", Activity.BLOCKED)._replace(runs=self._runs)
        return Reading("status", self._reports_a_run(), runs=self._runs) if self._records else None

    def _dialog_is_drawn(self, now: float) -> bool:
        """Claude and Codex report a dialog before they show it, and an Esc then kills the turn."""
        if self._blocked_since is None:
            self._blocked_since = now
        due = self._blocked_since + self.agent.row["dialogDelayMs"] / 1000
        if now >= due or self._shows("blockedScreen"):
            self._blocked_since = float("-inf")
            return True
        self.deadline = due
        return False

    def _shows(self, field: str) -> bool:
        if self._remembered is not None:
            self._matched = self._remembered
        elif self.agent.row.get(field) and self.agent.matches(field, self._last_rows()):
            self._matched.add(field)
        return field in self._matched

    def _last_rows(self) -> str:
        screen = self._screen()
        rows = filter(None, (screen.line(y).rstrip() for y in reversed(range(screen.rows))))
        last_rows = list(itertools.islice(rows, self.agent.row["screenRows"]))
        return "\n".join(reversed(last_rows))

    def _from_row(self) -> Reading:
        row, title = self.agent.row, self._title
        if self.agent.matches("blockedTitle", title):
            # Gemini shows its hand over a quiet build too, so the screen has to agree.
            asks = not row.get("blockedScreen") or self._shows("blockedScreen")
            return self._reading("title", Activity.BLOCKED if asks else Activity.WORKING)
        if self.agent.matches("workingTitle", title):
            return Reading("title", True)
        if row.get("progress") and self._in_progress:
            return Reading("progress", True)
        if self._shows("workingScreen"):
            return Reading("screen", True)
        # An agent whose title says idle may be showing one of its own pickers.
        may_ask = (self._last.running or not row.get("workingTitle")) and not row.get(
            "blockedTitle"
        )
        if may_ask and self._shows("blockedScreen"):
            return self._reading("screen", Activity.BLOCKED)
        return Reading()


# ==== Bridge ======================================================================================
# Pi's events, commands and tools can be reached only from inside Pi. The extension below relays
# them over our socket, and the classes after it are Pi as the later sections see it.

BRIDGE_VARIABLE = "INPUTLOCK_BRIDGE"
BRIDGE_SOURCE = r"""// Written by inputlock for Pi. Without a wrapper it does nothing.
import { writeFileSync } from "node:fs";
import { createConnection } from "node:net";

const ANSWER_MS = 10000;
const EVENTS = [
  "agent_start", "agent_settled", "ui_prompt_start", "ui_prompt_end", "tool_execution_start",
  "tool_execution_end", "session_before_compact", "session_compact", "session_compact_failed",
];

// Taken out of the environment, so that a Pi which this one starts does not speak for it.
const wrapper = (globalThis[Symbol.for("inputlock")] ??= process.env.INPUTLOCK_BRIDGE ?? "");
delete process.env.INPUTLOCK_BRIDGE;

const attempt = (action) => {
  try {
    return action();
  } catch {}
};
const brief = (value, limit = 4000) =>
  JSON.parse(JSON.stringify(value, (_, v) => (typeof v === "string" ? v.slice(0, limit) : v)));

export default function (pi) {
  if (!wrapper) return;
  const [role, path] = [wrapper.slice(0, wrapper.indexOf(":")), wrapper.replace(/^.*?:/, "")];
  const waiting = new Map();
  const addedTools = new Set();
  const dropped = [];
  const cleanups = [];
  const frameWaiters = [];
  let socket, ctx, tui, streaming, sentEditor;
  let widget = { lines: [], width: 0 };
  let nextId = 1;

  const send = (message) => attempt(() => socket.write(JSON.stringify(message) + "\n"));

  // Print mode must not wait for an idle socket, nor exit while a reply is due.
  const ask = (message, timeout) =>
    new Promise((resolve) => {
      if (!socket) return resolve({ error: "inputlock has gone" });
      const id = nextId++;
      const timer = timeout && setTimeout(() => settle({ error: "inputlock is silent" }), timeout);
      const settle = (reply) => {
        clearTimeout(timer);
        waiting.delete(id);
        if (!waiting.size) socket?.unref();
        resolve(reply);
      };
      waiting.set(id, settle);
      socket.ref();
      send({ ...message, id });
    });

  const editor = () =>
    attempt(() => {
      const focus = tui.getFocusedComponent();
      const focused = !focus || Boolean(focus.actionHandlers || (focus.getText && focus.setText));
      return {
        focused,
        empty: focused && !focus?.getText(),
        completing: Boolean(focus?.isShowingAutocomplete?.()),
        fullscreen: tui.mode === "fullscreen",
        expandKeys: attempt(() => focus.keybindings.getKeys("app.tools.expand")),
      };
    });

  const report = (message) => {
    const state = editor();
    const changed = JSON.stringify(state) !== sentEditor;
    sentEditor = JSON.stringify(state);
    if (changed || message.type !== "editor") send({ ...message, editor: state });
  };

  const own = {
    addCommand(name, description) {
      const handler = async (text) => report({ type: "command", name, text });
      pi.registerCommand(name, { description, handler });
    },
    addTool(definition) {
      addedTools.add(definition.name);
      pi.registerTool({
        ...definition,
        async execute(call, params, signal) {
          signal?.addEventListener("abort", () => send({ type: "abort", call }), { once: true });
          const reply = await ask({ type: "tool", name: definition.name, call, params });
          if (reply.error) throw new Error(reply.error);
          return { content: [{ type: "text", text: reply.value }], details: {} };
        },
      });
      if (dropped.length) pi.setActiveTools([...pi.getActiveTools(), ...dropped.splice(0)]);
    },
    dropTools() {
      dropped.push(...pi.getActiveTools().filter((name) => addedTools.has(name)));
      pi.setActiveTools(pi.getActiveTools().filter((name) => !addedTools.has(name)));
    },
    listen(name) {
      const relay = (data) => send({ type: "bus", name, active: data?.active });
      cleanups.push(pi.events.on(name, relay));
    },
    watchEditor() {
      const render = (width) => {
        report({ type: "editor" });
        for (const resolve of frameWaiters.splice(0)) resolve();
        return width >= widget.width ? widget.lines : [];
      };
      const component = (handed) => ((tui = handed), { render, invalidate() {} });
      ctx.ui.setWidget("inputlock", component, { placement: "belowEditor" });
    },
    nextFrame: () => new Promise((resolve) => (frameWaiters.push(resolve), tui.requestRender())),
    showWidget(lines, width) {
      widget = { lines, width };
      tui?.requestRender();
    },
    entries(count, limit) {
      const unsaved = streaming ? [{ type: "message", streaming: true, message: streaming }] : [];
      return brief([...ctx.sessionManager.getBranch().slice(-count), ...unsaved], limit);
    },
    fork(file, withHistory) {
      const branch = withHistory ? ctx.sessionManager.getBranch() : [];
      const entries = [ctx.sessionManager.getHeader(), ...branch];
      const lines = entries.map((entry) => JSON.stringify(entry) + "\n");
      writeFileSync(file, lines.join(""), { mode: 0o600, flag: "wx" });
      return { tail: brief(branch.slice(-100)), ...own.setup() };
    },
    setup: () => ({
      model: ctx.model && (({ provider, id, compat }) => ({ provider, id, compat }))(ctx.model),
      thinking: pi.getThinkingLevel(),
      trusted: ctx.isProjectTrusted(),
      tools: pi.getActiveTools(),
      systemPrompt: ctx.getSystemPrompt(),
    }),
    async complete(title, request, options) {
      const waiting = new AbortController();
      const { signal } = waiting;
      const end = () => waiting.abort();
      ctx.ui.select(title, ["Cancel"], { signal }).then(end, end);
      return ctx.modelRegistry.complete(ctx.model, request, { ...options, signal }).finally(end);
    },
    // One step, so that no run can begin between the check and the delivery.
    deliver(session, message, prompt) {
      if (ctx.sessionManager.getSessionId() !== session || !ctx.isIdle()) return false;
      const entries = ctx.sessionManager.getEntries();
      if (entries.some((entry) => entry.details?.merge === message.details.merge)) return true;
      pi.sendMessage(message);
      pi.sendUserMessage(prompt, { deliverAs: "followUp" });
      return true;
    },
  };

  async function perform({ id, path, args }) {
    try {
      const names = path.split(".");
      const method = names.pop();
      const target = names.reduce((object, name) => object[name], { pi, ctx, tui, own });
      const value = await target[method](...args);
      if (id) send({ re: id, value });
    } catch (error) {
      if (id) send({ re: id, error: String(error?.message ?? error) });
    }
  }

  function connect() {
    const opened = (socket = createConnection(path).setEncoding("utf8").unref());
    let unread = "";
    opened.on("error", () => {});
    opened.on("data", (data) => {
      const lines = (unread + data).split("\n");
      unread = lines.pop();
      for (const message of lines.map((line) => attempt(() => JSON.parse(line)))) {
        if (message?.re) waiting.get(message.re)?.(message);
        else if (message?.path) perform(message);
      }
    });
    opened.on("close", () => {
      if (socket !== opened) return;
      disconnect();
      attempt(own.dropTools);
      attempt(() => own.showWidget([], 0));
      if (role !== "main") process.kill(process.pid, "SIGTERM");
    });
  }

  function disconnect() {
    socket?.end();
    socket = undefined;
    for (const settle of [...waiting.values()]) settle({ error: "inputlock has gone" });
    for (const cleanup of cleanups.splice(0)) attempt(cleanup);
  }

  pi.on("session_start", async ({ reason }, context) => {
    ctx = context;
    disconnect();
    connect();
    const commands = pi.getCommands().map(({ name, sourceInfo }) => ({ name, ...sourceInfo }));
    const hello = {
      type: "hello", role, reason, commands, mode: ctx.mode, cwd: ctx.cwd, idle: ctx.isIdle(),
      tools: pi.getAllTools().map((tool) => tool.name),
      session: ctx.sessionManager.getSessionId(),
      sessionFile: ctx.sessionManager.getSessionFile(),
    };
    await ask(hello, ANSWER_MS);
  });

  pi.on("session_shutdown", async ({ reason }) => {
    await ask({ type: "goodbye", reason }, ANSWER_MS / 2);
    disconnect();
  });

  if (role === "main") {
    pi.on("message_update", ({ message }) => void (streaming = message));
    pi.on("message_end", () => void (streaming = undefined));
    for (const name of EVENTS) {
      pi.on(name, ({ toolName, toolCallId, args, aborted }) => {
        const input = brief({ path: args?.path, command: args?.command });
        report({ type: "event", name, toolName, toolCallId, input, aborted });
      });
    }
    return;
  }

  const hook = (name, fields) => ask({ type: "hook", name, ...fields }, ANSWER_MS);
  pi.on("cache_warming_decision", () => ({ action: "stop" }));
  pi.on("before_agent_start", async () => (await hook("before_agent_start")).value);
  pi.on("tool_result", async ({ toolName, isError, content }) => {
    const note = (await hook("tool_result", { toolName, isError })).value;
    if (note) return { content: [...content, { type: "text", text: note }] };
  });
  pi.on("tool_call", async ({ toolName, input }, context) => {
    const { value, error } = await hook("tool_call", {
      toolName,
      input: { path: input?.path, command: input?.command },
    });
    if (error) return { block: true, reason: error };
    if (value.unless && (await context.ui.confirm(...value.unless))) return;
    return value.block ? value : undefined;
  });
}
"""

PI_SUBCOMMANDS = {"install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"}
PI_REPORTS = {"--help", "-h", "--version", "-v", "--export", "--list-models"}
# A second Pi takes these from the first, and each flag that Pi does not know: an extension's.
PI_SHARED_VALUES = set(
    "--extension -e --skill --prompt-template --system-prompt --append-system-prompt --agent-dir"
    " --exclude-tools -xt --theme --use-theme --tui-mode".split()
)
PI_SHARED_SWITCHES = set(
    "--no-extensions -ne --no-mcp --no-skills -ns --no-prompt-templates -np --no-themes"
    " --no-context-files -nc --offline".split()
)
PI_OWN_VALUES = set(
    "--mode --provider --model --api-key --name -n --session --session-id --fork --session-dir"
    " --models --tools -t --thinking --export".split()
)
PI_OWN_SWITCHES = PI_REPORTS | set(
    "--continue -c --resume -r --no-session --no-tools -nt --no-builtin-tools -nbt --print -p"
    " --verbose --approve -a --no-approve -na".split()
)
PI_PATH_VALUES = {"--extension", "-e", "--skill", "--prompt-template", "--theme", "--agent-dir"}
REPLACED_EXTENSIONS = ("pi-input-lock", "pi-better-btw", "pi-herdr-companion")


def install_bridge(places: Places) -> str:
    """Pi can hand this path to the terminal as part of a resume command, so it must last."""
    source = BRIDGE_SOURCE.encode()
    name = f"bridge-{zlib.crc32(source):08x}/inputlock.mjs"
    path = places.lasting(name)
    with contextlib.suppress(Refusal):
        if read_file(path) == source:
            return path
    try:
        replace_file(path, source)
    except Refusal:
        path = os.path.join(places.root(), name)  # the home's disk may be full
        replace_file(path, source)
    return path


class PiCommand:
    """Pi's command line, as far as we need to understand it."""

    def __init__(self, argv: Sequence[str]) -> None:
        # Behind a launcher such as npx, Pi's own arguments begin after its name.
        named = (
            index
            for index, (before, word) in enumerate(zip(["", *argv], argv))
            if re.search(r"(^|/)pi$|pi-coding-agent", word)
            and before not in PI_SHARED_VALUES | PI_OWN_VALUES
        )
        start = 1 + next(named, 0)
        self.launcher, self.arguments = list(argv[:start]), list(argv[start:])
        self.flags: dict[str, str] = {}
        self.shared: list[str] = []
        words = deque(self.arguments)
        while words and (flag := words.popleft()) != "--":
            if not flag.startswith("-"):
                continue
            known = flag in PI_SHARED_VALUES | PI_OWN_VALUES
            foreign = not known and flag not in PI_SHARED_SWITCHES | PI_OWN_SWITCHES
            guessed = foreign and "=" not in flag and words and words[0][:1] not in "-@"
            values = [words.popleft()] if words and (known or guessed) else []
            self.flags[flag] = "".join(values)
            if flag in PI_PATH_VALUES:  # a Pi in a worktree has another directory
                values = [os.path.abspath(v) if os.path.exists(v) else v for v in values]
            if foreign or flag in PI_SHARED_VALUES | PI_SHARED_SWITCHES:
                self.shared += [flag, *values]
        self.key = self.flags.get("--api-key", "")

    @property
    def runs_an_agent(self) -> bool:
        words = self.arguments
        while words[:1] == ["--agent-dir"]:
            words = words[2:]
        return not (set(words[:1]) & PI_SUBCOMMANDS or PI_REPORTS & set(self.flags))

    @property
    def is_headless(self) -> bool:
        printing = "-p" in self.flags or "--print" in self.flags
        return printing or self.flags.get("--mode") in ("json", "rpc")

    def with_bridge(self, bridge: str) -> list[str]:
        extension = [] if bridge in self.arguments else ["-e", bridge]
        return [*self.launcher, *extension, *self.arguments]

    def sibling(self, setup: Message, *arguments: str) -> list[str]:
        """The command for a second Pi with this one's model, thinking level and extensions."""
        model = object_in(setup, "model")
        if not model:
            raise Refusal("Pi has no model yet; choose one with /model")
        program = os.path.abspath(self.launcher[0]) if "/" in self.launcher[0] else self.launcher[0]
        return [
            *(program, *self.launcher[1:], *self.shared, *arguments),
            *("--model", f"{text_in(model, 'provider')}/{text_in(model, 'id')}"),
            *("--thinking", text_in(setup, "thinking") or "off"),
        ]


class Remote:
    """Makes calls inside one Pi. A path starts at pi, ctx, tui, or own for the bridge's helpers."""

    def __init__(self, link: Link | None = None) -> None:
        self.link = link

    @property
    def alive(self) -> bool:
        return self.link is not None and self.link.alive

    def tell(self, path: str, *args: object) -> None:
        if self.link:
            self.link.send(path=path, args=args)

    async def call(self, path: str, *args: object, timeout: float | None = REPLY_WAIT_S) -> Message:
        """The result is under "value", so that the tolerant readers can take it apart."""
        if not self.link:
            raise Refusal("the bridge to Pi is not connected")
        return {"value": await self.link.request("Pi", timeout, path=path, args=args)}

    def use_key(self, provider: str, key: str) -> None:
        """What --api-key does, but not on a command line."""
        if key:
            self.tell("ctx.modelRegistry.runtime.setRuntimeApiKey", provider, key)


class Session(NamedTuple):
    id: str = ""
    file: str = ""  # a fork keeps the id, so only both together name a conversation


class Editor(NamedTuple):
    focused: bool = True
    empty: bool = False
    completing: bool = False
    fullscreen: bool = False


ToolHandler = Callable[[Message, Callable[[], bool]], Coroutine[Any, Any, str]]


class Pi(Remote):
    """The main Pi. Features add their commands, tools and listeners to it."""

    def __init__(self, host: Host, command: PiCommand) -> None:
        super().__init__()
        self._host = host
        self.command = command
        self.bridge_path = ""
        self._commands: dict[str, Callable[[str], Job]] = {}
        self._taken: set[str] = set()  # names of commands
        self.tools: dict[str, tuple[Message, ToolHandler]] = {}  # those of ours that Pi has
        self.greeters: list[Callable[[Message], Job]] = []  # each runs before a session begins
        self.farewells: list[Callable[[str], Job]] = []
        self.listeners: list[Callable[[Message], None]] = []
        self.session = Session()
        self.cwd = ""
        self.has_screen = self.is_ready = self.has_handed_over = False
        self.editor = Editor()
        self.expand_keys = ["ctrl+o"]
        self.compacting = self._running = self._asking = False
        self._foreign_tools: list[str] = []
        self._tool_events = self._question = self._runs = self.aborts = 0
        self._calls: dict[str, bool] = {}  # whether each was aborted
        self._named: set[str] = set()

    def reading(self) -> Reading | None:
        if not self.alive:
            return None
        running = self._running or self.compacting
        at_editor = self.editor.focused and not self.has_handed_over
        dialog = Dialog.ASKED if self._asking else Dialog.NONE if at_editor else Dialog.OPENED
        return Reading("bridge", running, dialog, self._question, self._runs)

    def note_handover(self) -> None:
        """Pi has given the terminal to an external editor or a shell, until it next draws."""

        async def await_return() -> None:
            with contextlib.suppress(Refusal):
                await self.call("own.nextFrame", timeout=None)
            self.has_handed_over = False

        if self.alive and not self.has_handed_over:
            self.has_handed_over = True
            self._host.jobs.start(await_return())

    @property
    def is_at_rest(self) -> bool:
        reading = self.reading()
        return reading is not None and not reading.running and reading.dialog is Dialog.NONE

    def notify(self, text: str, level: str = "info") -> None:
        self.tell("ctx.ui.notify", printable(text), level)

    async def entries(self, count: int, limit: int) -> list[Message]:
        """The conversation's last entries, with each text cut to limit characters."""
        return list_in(await self.call("own.entries", count, limit), "value", dict)

    async def send_prompt(self, text: str) -> None:
        await self.call("pi.sendUserMessage", text, {"deliverAs": "followUp"})

    def add_command(self, name: str, description: str, handler: Callable[[str], Job]) -> None:
        self._commands[name] = handler
        if self.has_screen and name not in self._taken:
            self._taken.add(name)
            self.tell("own.addCommand", name, description)

    def add_tool(self, definition: Message, handler: ToolHandler) -> None:
        if definition["name"] not in self._foreign_tools:
            self.tools[definition["name"]] = definition, handler
            self.tell("own.addTool", definition)

    def drop_tools(self) -> None:
        if self.tools:
            self.tools = {}
            self.tell("own.dropTools")

    async def serve(self, link: Link, hello: Message) -> None:
        if self.link:
            self.link.close()
        self.link, self.is_ready = link, False
        try:
            await self._greet(hello)
            link.reply(hello)
            self.is_ready = True
            while (message := await link.receive()) is not None:
                self._take(link, message)
        finally:
            if self.link is link:
                self.link = None

    async def _greet(self, hello: Message) -> None:
        self.session = Session(text_in(hello, "session"), text_in(hello, "sessionFile"))
        self.cwd = text_in(hello, "cwd")
        self.has_screen = hello.get("mode") == "tui"
        self._running = hello.get("idle") is False
        self.compacting = self._asking = False
        self.editor, self.tools = Editor(), {}
        self._foreign_tools = list_in(hello, "tools", str)
        if self.has_screen:
            self.tell("own.watchEditor")
            theirs = list_in(hello, "commands", dict)
            self._taken = {text_in(command, "name").partition(":")[0] for command in theirs}
            self._name_replaced_extensions(theirs)
        for greeter in self.greeters:
            await greeter(hello)

    def _name_replaced_extensions(self, commands: list[Message]) -> None:
        for command, name in itertools.product(commands, REPLACED_EXTENSIONS):
            source, path = text_in(command, "source"), text_in(command, "path")
            if name not in self._named and re.search(rf"/{name}([/.@]|$)", path):
                self._named.add(name)
                local = " -l" if command.get("scope") == "project" else ""
                packaged = command.get("origin") == "package"
                cure = f"run: pi remove{local} {source}" if packaged else f"delete {path}"
                self.notify(f"inputlock replaces {name}. To remove it, {cure}", "warning")

    def _take(self, link: Link, message: Message) -> None:
        kind, name = message.get("type"), text_in(message, "name")
        if editor := object_in(message, "editor"):
            self.editor = Editor(*(bool(editor.get(field)) for field in Editor._fields))
            keys = list(filter(None, map(parse_key, list_in(editor, "expandKeys", str))))
            self.expand_keys = keys if "expandKeys" in editor else self.expand_keys
        if kind == "event":
            self._follow(name, message)
        elif kind == "command":
            self.run_command(name, text_in(message, "text"))
        elif kind == "tool":
            self._calls[text_in(message, "call")] = False
            self._host.jobs.start(self._use_tool(link, message))
        elif kind == "abort" and text_in(message, "call") in self._calls:
            self._calls[text_in(message, "call")] = True
        elif kind == "goodbye":
            self._host.jobs.start(self._take_leave(link, message))
        if kind in ("event", "bus"):
            for listener in self.listeners:
                listener(message)

    def _follow(self, name: str, event: Message) -> None:
        if name in ("agent_start", "agent_settled"):
            self.aborts += event.get("aborted") is True
            self._runs += name == "agent_start" and not (self._running or self.compacting)
            self._running, self.compacting = name == "agent_start", False
        elif name.startswith("session_"):
            self.compacting = name == "session_before_compact"
        elif name.startswith("ui_prompt_"):
            self._asking = name == "ui_prompt_start"
            self._question = self._tool_events
        else:
            self._tool_events += 1

    def run_command(self, name: str, text: str) -> bool:
        """Says whether there is such a command yet."""

        async def run() -> None:
            try:
                await self._commands[name](text.strip())
            except Refusal as refusal:
                self.notify(f"/{name}: {refusal}", "error")

        if is_known := self.alive and name in self._commands:
            self._host.jobs.start(run())
        return is_known

    async def _use_tool(self, link: Link, request: Message) -> None:
        call = text_in(request, "call")
        try:
            if text_in(request, "name") not in self.tools:
                raise Refusal("this tool is switched off")
            handler = self.tools[request["name"]][1]
            params = object_in(request, "params")
            link.reply(
                request, await handler(params, lambda: self._calls.get(call) or not link.alive)
            )
        except Refusal as refusal:
            link.reply(request, error=printable(str(refusal)))
        finally:
            self._calls.pop(call, None)

    async def _take_leave(self, link: Link, goodbye: Message) -> None:
        for farewell in self.farewells:
            await farewell(text_in(goodbye, "reason"))
        link.reply(goodbye)


# ==== Lock ========================================================================================
# In: readings of the agent, the toggle, keys and the time. Out: the keys that reach the agent.

BURST_GAP_S = 0.25  # keys closer than this are one burst of typing
DIALOG_GUARD_S = 0.4  # a new dialog takes no key this soon
ANSWER_HOLD_S = 0.25  # after what may be an answer, keys wait to see whether the dialog closes
CLOSE_GUARD_S = 0.5  # a key that closed one of our views may come again
COMMAND_LINE_QUIET_S = 10.0
DELIVERY_QUIET_S = 2.0  # a merge or a sent prompt waits for the keyboard to rest this long
KEPT_LIMIT = 1024 * 1024  # characters
HELD_LIMIT = 4096  # keys, and pieces of a paste

INTERRUPTS = ("escape", "ctrl+c")
ANSWERING_KEYS = ("enter", *INTERRUPTS)
EDITING_KEYS = {*ARROWS, *PAGING, "home", "end", "tab", "shift+tab", "backspace", "delete"}
NEVER = float("-inf")


class State(enum.Enum):
    IDLE = "idle"  # keys pass
    WATCH = "watch"  # keys are dropped
    OVERRIDE = "override"  # the agent works, and the user has unlocked


class Cause(enum.Enum):
    STARTED = "started"
    SETTLED = "settled"
    TOGGLED = "toggled"


TRANSITIONS = {
    (State.IDLE, Cause.STARTED): State.WATCH,
    (State.WATCH, Cause.SETTLED): State.IDLE,
    (State.WATCH, Cause.TOGGLED): State.OVERRIDE,
    (State.OVERRIDE, Cause.SETTLED): State.IDLE,
    (State.OVERRIDE, Cause.TOGGLED): State.WATCH,
}


class Lock:
    def __init__(self) -> None:
        self.state = State.IDLE
        self.enabled = True
        self.manual = False  # unlockPolicy
        self.runs = 0
        self.running = False
        self._held = False  # by `ctl lock`

    def _advance(self, cause: Cause) -> None:
        self.state = TRANSITIONS.get((self.state, cause), self.state)

    def follow(self, running: bool) -> None:
        if running == self.running:
            return
        self.running = running
        self.runs += running
        if running and self.enabled:
            self._advance(Cause.STARTED)
        elif not running and not (self.state is State.WATCH and (self.manual or self._held)):
            self._advance(Cause.SETTLED)

    def toggle(self) -> None:
        self._held = False
        self._advance(Cause.TOGGLED if self.running else Cause.SETTLED)

    def hold(self) -> None:
        self.state, self._held = State.WATCH, True

    def enable(self, enabled: bool) -> None:
        if enabled != self.enabled:
            self.enabled, self._held = enabled, False
            self.state = State.WATCH if enabled and self.running else State.IDLE


class Gate:
    """Stands at each change of the keyboard's owner, so that no key lands on the wrong one."""

    def __init__(self) -> None:
        self.typed_at = NEVER
        self.begins_burst = True  # of the latest key
        self.open()

    def open(self) -> None:
        self.shut_until = self._echo_until = NEVER
        self._spilling = self._typed_since_closing = False

    def is_open(self, now: float) -> bool:
        return not self._spilling and now >= self._echo_until

    def note_typing(self, now: float) -> None:
        self.begins_burst = now - self.typed_at >= BURST_GAP_S
        self.typed_at = now
        self._spilling = now < self.shut_until or (self._spilling and not self.begins_burst)

    def shut(self, now: float, seconds: float = 0.0) -> None:
        """Drops keys for this long, and the rest of any burst that has begun by then."""
        self.shut_until, self._spilling = now + seconds, True

    def guard_closing(self, now: float) -> None:
        self._echo_until, self._typed_since_closing = now + CLOSE_GUARD_S, False

    def admits(self, event: Event, now: float) -> bool:
        if now < self._echo_until:
            self._typed_since_closing |= bool(event.text)
            if event.name in INTERRUPTS or not self._typed_since_closing:
                self._echo_until = now + CLOSE_GUARD_S * (event.name in INTERRUPTS or event.repeat)
                return False
        return not self._spilling


class Kept:
    """Dropped text. It may be a password, so it leaves here only when the user asks."""

    def __init__(self) -> None:
        self._text = ""
        self.outlasts_a_run = False  # the next one, which the user did not start

    def __bool__(self) -> bool:
        return bool(self._text)

    def add(self, event: Event) -> None:
        if event.name == "backspace":
            self._text = self._text[:-1]
        elif event.name in ("enter", "shift+enter", "ctrl+j"):
            self.add_text("\n" if self._text else "")
        else:
            self.add_text(event.text)

    def add_text(self, text: str) -> None:
        self._text += text[: KEPT_LIMIT - len(self._text)]

    def note_run(self) -> None:
        if not self.outlasts_a_run:
            self._text = ""
        self.outlasts_a_run = False

    def take(self) -> str:
        text, self._text = self._text, ""
        return text.rstrip("\n")


class Keyboard:
    """Decides which of the keys meant for the agent reach it."""

    def __init__(self, deliver: Callable[[Event], None]) -> None:
        self.lock, self.gate, self.kept = Lock(), Gate(), Kept()
        self.dialog = Dialog.NONE
        self.dropped_at = NEVER
        self._deliver = deliver
        self._source = "none"
        self._runs: dict[str, int] = {}  # as each source last counted them
        self._question = 0
        self._dialog_closed_at = NEVER
        self._last_passed = True
        self._held: deque[Event] = deque()
        self._hold_until = NEVER
        self._answer = ""  # the name of the key that began the hold
        self._press: Event | None = None
        self._button_passed = False
        self._pressed: dict[str, bool] = {}  # whether each key's press passed

    @property
    def is_locked(self) -> bool:
        return self.lock.state is State.WATCH and self.dialog is Dialog.NONE

    def is_open(self, now: float) -> bool:
        """Whether any key would pass, now and until something changes."""
        waits = self._held or now < self._hold_until
        return self.lock.state is not State.WATCH and self.gate.is_open(now) and not waits

    @property
    def deadline(self) -> float | None:
        return self._hold_until if self._held else None

    def follow(self, reading: Reading, now: float) -> None:
        was_locked, runs = self.is_locked, self.lock.runs
        source, self._source = self._source, reading.source
        seen, self._runs[reading.source] = self._runs.get(reading.source, 0), reading.runs
        if reading.runs > seen and source in (reading.source, "none"):
            self.lock.follow(False)
            self.lock.follow(True)
        self.lock.follow(reading.running)
        if self.lock.runs != runs:
            self.kept.note_run()
        if reading.dialog is Dialog.ASKED:
            lingering = self.dialog is Dialog.ASKED or now - self._dialog_closed_at < ANSWER_HOLD_S
            if not (lingering and reading.question == self._question):
                self.guard_dialog(now)
            self._question = reading.question
        elif self.dialog is Dialog.ASKED:
            self._dialog_closed_at = now
            # In OVERRIDE the rest of an answer, typed as its dialog timed out, would hit the run.
            if self.lock.state is State.OVERRIDE:
                self.gate.shut(now)
        self.dialog = reading.dialog
        if was_locked != self.is_locked:
            self.dropped_at = NEVER
        if was_locked and self.lock.state is State.IDLE and not self._last_passed:
            self.gate.shut(now)

    def guard_dialog(self, now: float) -> None:
        if self.lock.state is not State.IDLE:
            self._drop_held(now)
            self.gate.shut(now, DIALOG_GUARD_S)

    def toggle(self, now: float) -> None:
        self._drop_held(now)
        self.lock.toggle()
        self.gate.open()
        self._hold_until = self.dropped_at = NEVER

    def offer(self, event: Event, now: float, harmless: bool) -> None:
        """A key or a piece of a paste. A harmless one, such as PgUp, passes the lock."""
        if self._held or self._must_wait(event, now):
            # A key that is held down would queue up, and answer for seconds after its release.
            is_stuck = event.name not in EDITING_KEYS and [*self._held][-2:] == [event, event]
            if (is_stuck and event.name) or len(self._held) >= HELD_LIMIT:
                self.kept.add(event)
                self.dropped_at = now
            else:
                self._held.append(event)
        elif event.continues:
            self._settle(event, self._last_passed, now)
        elif self.is_locked:
            self._settle(event, harmless, now)
        else:
            self._settle(event, self.gate.admits(event, now), now)

    def _must_wait(self, event: Event, now: float) -> bool:
        if now >= self._hold_until or event.continues:
            return False
        if self._answer in ANSWERING_KEYS:
            return True
        # Other keys can answer too, but text or the same key again is most likely more editing.
        return not (event.text or event.name in EDITING_KEYS or event.name == self._answer)

    def _settle(self, event: Event, passes: bool, now: float) -> None:
        self._last_passed = passes
        self.note_press(event, passes)
        if not passes:
            self.kept.add(event)
            self.dropped_at = now
            return
        self._deliver(event)
        answers = self.dialog is not Dialog.NONE and event.name not in EDITING_KEYS
        if answers and self.lock.state is State.WATCH:
            self._hold_until, self._answer = now + ANSWER_HOLD_S, event.name

    def tick(self, now: float) -> None:
        while self._held and not self._must_wait(self._held[0], now):
            event = self._held.popleft()
            passes = self._last_passed if event.continues else self.dialog is not Dialog.NONE
            self._settle(event, passes, now)

    def _drop_held(self, now: float) -> None:
        while self._held:
            event = self._held.popleft()
            self._settle(event, event.continues and self._last_passed, now)

    def note_press(self, event: Event, passed: bool) -> None:
        if len(self._pressed) > 256:
            self._pressed.clear()
        self._pressed[event.base_key] = passed

    def offer_release(self, event: Event, agent_has_keys: bool) -> None:
        if self._pressed.pop(event.base_key, agent_has_keys and not self.is_locked):
            self._deliver(event)

    def offer_mouse(self, event: Event, now: float, may_click: Callable[[], bool]) -> None:
        """In WATCH a press waits. With a drag it selects text; without, it is a click."""
        guarded = self.dialog is Dialog.ASKED and now < self.gate.shut_until
        if not (self.is_locked or guarded):
            passes, self._button_passed = True, event.name in ("press", "drag")
        elif event.name == "press":
            passes = self._button_passed = not guarded and may_click()
            self._press = None if passes else event
        elif event.name == "drag":
            if self._press and not guarded and (event.x, event.y) != (self._press.x, self._press.y):
                self._deliver(self._press)
                self._press, self._button_passed = None, True
            passes = self._button_passed
        elif event.name == "release":
            passes, self._button_passed, self._press = self._button_passed, False, None
        else:
            passes = event.name != "button"
        if passes:
            self._deliver(event)


class CommandLine:
    """The way out that needs no modifier. It shows only what can still become a command."""

    def __init__(self, names: Iterable[str], now: float) -> None:
        self._names = [f"/{name} " for name in names]
        self.text = ""
        self.deadline = now + COMMAND_LINE_QUIET_S

    @property
    def is_plausible(self) -> bool:
        return bool(self.text) and any(f.startswith(self.text[: len(f)]) for f in self._names)

    @property
    def command(self) -> tuple[str, str] | None:
        name, _, rest = self.text.partition(" ")
        return (name[1:], rest.strip()) if f"{name} " in self._names else None

    def take(self, event: Event, now: float) -> bool:
        """Edits the line, and says whether it stays open."""
        self.deadline = now + COMMAND_LINE_QUIET_S
        names_it = event.kind is Kind.PASTE and " " not in self.text
        if event.name == "backspace":
            self.text = self.text[:-1]
        elif event.name in ("ctrl+w", "alt+backspace"):
            self.text = self.text[: self.text.rstrip().rfind(" ") + 1]
        elif event.name == "ctrl+u":
            self.text = ""
        self.text = (self.text + event.text)[:KEPT_LIMIT]
        return self.is_plausible and not names_it and event.name not in ANSWERING_KEYS


async def keyboard_rest(host: Host, gate: Gate) -> None:
    while (left := gate.typed_at + DELIVERY_QUIET_S - host.now) > 0:
        await pause(left)


# ==== Chat ========================================================================================
# The side chat is a second Pi, in RPC mode, on a fork of the conversation. In: questions, and that
# Pi's events. Out: a transcript, verdicts on its tool calls, merges and exports.

PI_START_WAIT_S = 40.0
PI_EXIT_WAIT_S = 1.0
STOP_WAIT_S = 3.0
TRANSCRIPT_LINES = 100_000
SOURCE_LINE_LIMIT = 2000  # a longer line is cut in two, so that a frame never wraps more
MERGE_LIMIT = 48 * 1024
MERGE_PROMPT_LIMIT = 16 * 1024
WRITTEN_FILES_LIMIT = 10_000
SCRIPT_LIMIT = 64 * 1024  # of a shell command, as far as it is searched for writes
TURN_LIMIT = 4000
QUEUE_LIMIT = 20
HERE_DOCUMENT = re.compile(r"""(?ms)<<-? *(['"]?)(\w+)\1([^\n]*)\n.*?^\t*\2$""")

READING_TOOLS = ["read", "grep", "find", "ls", "peek_main"]
WRITING_TOOLS = ["bash", "edit", "write"]
COMMAND_PREFIXES = {"sudo", "env", "command", "time", "nohup", "if", "then", "else", "do", "{", "!"}
NEVER_READ_ONLY = {*WRITING_TOOLS, "powershell", "herdr_process"}
MID_CONVERSATION_TOOLS = (
    "supportsMidConvoToolAdditions supportsMidConvoToolChanges supportsAdditionalTools"
    " supportsToolSearch"
).split()

PROMPTS = {
    "promptPack.framing": (
        "Everything above is a copy of another conversation, between the user and the main agent,"
        " which may still be at work in {{cwd}}. It is background. You are a separate assistant"
        " ({{model}}) in a side chat. The main agent's task, plans and unfinished tool calls are"
        " its own: do not continue, finish or repeat them. Answer what the user asks from here on."
    ),
    "promptPack.focusAnchor": (
        "Side chat: answer the user's latest message, directly and briefly, and then stop. Leave"
        " the main task to the main agent. peek_main shows what it has done lately."
    ),
    "promptPack.laneReminders.preamble": (
        "This chat is read-only. Look with read, grep, find, ls and peek_main. Tools that run"
        " commands or change files are blocked, even though they are listed."
    ),
    "promptPack.laneReminders.base": (
        "{{tool}} is blocked in this side chat (blocked call {{count}}). Do not try another way"
        " round. Answer from what you can read, or say what the user would have to run."
    ),
    "promptPack.laneReminders.escalated": (
        "{{tool}} is blocked, and that makes {{count}} blocked calls, so this turn ends here. Next"
        " time, answer with the tools that are allowed."
    ),
    "promptPack.laneReminders.failedNote": (
        "{{tool}} failed. Do not repair anything or turn to the main task. Look another way, or"
        " tell the user what you could not find."
    ),
}
EDIT_MODE_NOTE = "The user has switched on edit mode: bash, edit and write work, for what they ask."
MERGE_QUESTION = "What should the main agent do with this chat?"
MERGE_KEPT = "The merge is kept. /btw merge in its conversation delivers it."
STAND_IN_RESULT = "The main agent was still running this call when the side chat began."
PEEK_TOOL = {
    "name": "peek_main",
    "label": "Peek at main",
    "description": "Show the main agent's latest activity, as of now.",
    "parameters": {
        "type": "object",
        "properties": {
            "lines": {
                "type": "integer",
                "description": "How many steps: 20 by default, at most 50",
            },
            "since_fork": {"type": "boolean", "description": "Only those since this chat began"},
        },
    },
}


class Turn(NamedTuple):
    role: str  # user, assistant, tool, or what Pi calls the entry
    text: str


def text_of(message: Message) -> str:
    blocks = list_in(message, "content", dict)
    texts = (text_in(block, "text") for block in blocks if block.get("type") == "text")
    return text_in(message, "content") or "\n".join(texts)


def tool_calls(message: Message) -> list[Message]:
    return [b for b in list_in(message, "content", dict) if b.get("type") == "toolCall"]


def describe_call(name: str, arguments: Message) -> str:
    given = [text_in(arguments, key) for key in ("command", "pattern", "query", "url", "path")]
    return one_line(
        f"{name} {' '.join(given).strip() or (json.dumps(arguments) if arguments else '')}"
    )


def turns_in(entries: Iterable[Message]) -> Iterator[Turn]:
    """What Pi's session entries say, without thinking, images or the system prompt."""
    for entry in entries:
        message = object_in(entry, "message") or entry
        role = text_in(message, "role") or text_in(entry, "type")
        text = text_of(message) or text_in(entry, "summary") or text_in(message, "command")
        if role == "toolResult":
            role = "error" if message.get("isError") else "result"
        if text and role != "system":
            yield Turn(f"{role}, writing" if entry.get("streaming") else role, text)
        for call in tool_calls(message):
            yield Turn("tool", describe_call(text_in(call, "name"), object_in(call, "arguments")))


def entries_after(entries: list[Message], entry_id: str) -> list[Message]:
    ids = [entry.get("id") for entry in entries]
    return entries[ids.index(entry_id) + 1 :] if entry_id in ids else entries


def dialogue(turns: Iterable[Turn], limit: int) -> str:
    """The newest of what the user and the assistant said."""
    said = [f"{role.title()}: {text}" for role, text in turns if role in ("user", "assistant")]
    return "\n\n".join(said).encode(errors="replace")[-limit:].decode(errors="ignore")


class Prompts:
    def __init__(self, settings: Settings) -> None:
        self.texts = dict(PROMPTS)
        self.problems: list[str] = []
        self.facts: dict[str, object] = {}
        for key, path in settings.prompt_files().items():
            try:
                self.texts[key] = read_prompt(path)
            except Refusal as refusal:
                self.problems.append(f"{key} uses the default: {refusal}")

    def fill(self, name: str, **facts: object) -> str:
        known = {**self.facts, **facts}
        template = self.texts[f"promptPack.{name}"]
        return re.sub(r"\{\{(\w+)\}\}", lambda found: str(known.get(found[1], found[0])), template)


class Fork(NamedTuple):
    setup: Message  # the main Pi's model, tools and system prompt
    origin: Session
    leaf: str  # the last entry that both conversations share
    last: str  # the last entry before the side chat's own


async def write_fork(pi: Pi, path: str, prompts: Prompts, with_history: bool) -> Fork:
    origin = pi.session
    setup = object_in(await pi.call("own.fork", path, with_history), "value")
    prompts.facts = {"cwd": pi.cwd, "model": text_in(object_in(setup, "model"), "id")}
    tail = list_in(setup, "tail", dict)
    unanswered: dict[str, str] = {}
    for message in (object_in(entry, "message") for entry in tail):
        if message.get("role") in ("user", "assistant"):
            failed = message.get("stopReason") in ("aborted", "error")
            calls = [] if failed else tool_calls(message)
            unanswered = {text_in(call, "id"): text_in(call, "name") for call in calls}
        unanswered.pop(text_in(message, "toolCallId"), None)
    result = {"role": "toolResult", "isError": False, "timestamp": int(time.time() * 1000)}
    result["content"] = [{"type": "text", "text": STAND_IN_RESULT}]
    added: list[Message] = [
        {"type": "message", "message": {**result, "toolCallId": call, "toolName": name}}
        for call, name in unanswered.items()
    ]
    if any(object_in(entry, "message") for entry in tail):
        framing = {
            "customType": "btw-framing",
            "content": prompts.fill("framing"),
            "display": False,
        }
        added.append({"type": "custom_message", **framing})
    leaf = last = text_in(tail[-1], "id") if tail else ""
    with refusing("cannot write the fork"), open(path, "a", encoding="utf-8") as file:
        for entry in added:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
            entry.update(id=random_name(), parentId=last, timestamp=stamp)
            last = entry["id"]
            file.write(json.dumps(entry) + "\n")
    return Fork(setup, origin, leaf, last)


def trust_flag(setup: Message) -> str:
    return "--approve" if setup.get("trusted") else "--no-approve"


def written_by_words(words: list[str]) -> list[str]:
    """The operands that one simple command writes to."""
    while words and (words[0] in COMMAND_PREFIXES or "=" in words[0]):
        words = words[1:]
    if words[:2] == ["git", "-C"] and words[2:]:
        return [os.path.join(words[2], path) for path in written_by_words(["git", *words[3:]])]
    program = os.path.basename(words[0]) if words else ""
    options = [word for word in words[1:] if word.startswith("-")]
    operands = [word for word in words[1:] if not word.startswith("-")]
    in_place = any(re.match(r"-[a-zA-Z]*i|--in-place|--write|--fix", option) for option in options)
    if program in ("tee", "rm", "mv", "touch", "truncate", "unlink", "shred", "patch", "chmod"):
        return operands
    if program in ("cp", "install", "ln", "rsync") and operands:
        *sources, target = operands
        inside = [os.path.join(target, os.path.basename(source)) for source in sources]
        return inside if target.endswith(("/", ".")) else [target, *inside]
    if program in ("sed", "perl", "ruby", "awk", "prettier", "eslint", "ruff") and in_place:
        return operands
    if program == "dd":
        return [word[3:] for word in operands if word.startswith("of=")]
    if program == "git" and operands:
        if operands[0] in ("stash", "clean") or "--hard" in options:
            return ["."]
        return operands[1:] if operands[0] in ("checkout", "restore", "rm", "mv") else []
    if program in ("sh", "bash", "zsh") and operands and any("c" in o for o in options):
        return written_by_script(operands[0])
    return []


def shell_tokens(script: str) -> list[str]:
    import shlex

    lexer = shlex.shlex(script, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    tokens: list[str] = []
    try:
        tokens.extend(lexer)
    except ValueError:  # a lone apostrophe must not hide the lines after it
        if "\n" in script:
            return [token for line in script.split("\n") for token in (*shell_tokens(line), "\n")]
    return tokens


def written_by_script(script: str) -> list[str]:
    """The paths that a shell script writes to in one of the common ways."""
    script = HERE_DOCUMENT.sub(r"\3", script[:SCRIPT_LIMIT]).replace("\\\n", " ")
    tokens = shell_tokens(re.sub(r"(?m)^[ \t]*#.*", "", script))
    folder, paths = "", list[str]()
    words: list[str] = []
    for before, token in zip(["", *tokens], [*tokens, ";"]):
        if re.fullmatch(r"[();|&\n]*[&<]?>[>|]?", before):
            paths.append(os.path.join(folder, token))
        elif re.fullmatch(r"[();|&\n]+", token):
            if words[:1] == ["cd"] and words[1:]:
                folder = os.path.join(folder, words[1])
            paths += [os.path.join(folder, path) for path in written_by_words(words)]
            words = []
        elif token.strip("<>&|"):
            words.append(token)
    return paths


def written_by_call(tool: str, arguments: Message, cwd: str) -> list[str]:
    if tool == "bash":
        paths = written_by_script(text_in(arguments, "command"))
    else:
        paths = [text_in(arguments, "path").removeprefix("@")] if tool in WRITING_TOOLS else []
    usable = (path for path in paths if path and path.isprintable())
    resolved = (os.path.realpath(os.path.join(cwd, os.path.expanduser(path))) for path in usable)
    return [path for path in resolved if not path.startswith("/dev/")]


class Lane:
    """Which tools the side Pi may use. A verdict is what the bridge returns to Pi."""

    def __init__(self, prompts: Prompts, written_by_main: Iterable[str], cwd: str) -> None:
        self.allowed: set[str] = set()
        self.strikes = 0
        self._prompts, self._written, self._cwd = prompts, written_by_main, cwd

    @property
    def ends_the_turn(self) -> bool:
        return self.strikes >= 2

    def verdict(self, tool: str, arguments: Message, editing: bool) -> Message:
        if tool in READING_TOOLS or tool in self.allowed - NEVER_READ_ONLY:
            return {}
        if editing and tool in WRITING_TOOLS:
            return self._overlap(written_by_call(tool, arguments, self._cwd))
        self.strikes += 1
        name = "laneReminders.escalated" if self.ends_the_turn else "laneReminders.base"
        reason = self._prompts.fill(name, tool=tool, count=self.strikes)
        return {"block": True, "reason": reason, "terminate": self.ends_the_turn}

    def _overlap(self, targets: list[str]) -> Message:
        import fnmatch

        # Brackets are far more often part of a name, as in app/[id], than a pattern.
        patterns = [target.replace("[", "[[]") for target in targets]
        shared = [
            os.path.relpath(path, self._cwd)
            for path in self._written
            if any(fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*") for pattern in patterns)
        ]
        if not shared:
            return {}
        names = one_line(", ".join(shared))
        question = [f"The main agent wrote {names}", "Let the side chat change it too?"]
        return {
            "block": True,
            "reason": f"The user declined a change to {names}.",
            "unless": question,
        }


class Line(NamedTuple):
    kind: str  # user, answer, code, fence, tool, note or error
    text: str


class Transcript:
    """Lines are only ever added, so a view wraps each once. The last may still be growing."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.dropped = 0
        self._growing = ""
        self._in_code = False

    @property
    def growing(self) -> list[Line]:
        return [Line("code" if self._in_code else "answer", self._growing)] if self._growing else []

    def add(self, kind: str, text: str) -> None:
        self.finish()
        if kind == "user" and self.lines:
            self._append("note", "")
        for line in printable(text).split("\n"):
            for start, end in breaks(line, SOURCE_LINE_LIMIT):
                self._append(kind, line[start:end])

    def stream(self, delta: str) -> None:
        for line in (self._growing + printable(delta)).splitlines(keepends=True):
            *whole, (start, _) = breaks(line.removesuffix("\n"), SOURCE_LINE_LIMIT)
            for piece in whole:
                self._end_line(line[slice(*piece)])
            self._growing = line[start:]
            if line.endswith("\n"):
                self._end_line(line[start:-1])

    def finish(self) -> None:
        if self._growing:
            self._end_line(self._growing)
        self._in_code = False

    def _end_line(self, text: str) -> None:
        is_fence = text.lstrip().startswith(("```", "~~~"))
        self._append("fence" if is_fence else "code" if self._in_code else "answer", text)
        self._in_code ^= is_fence
        self._growing = ""

    def _append(self, kind: str, text: str) -> None:
        self.lines.append(Line(kind, text))
        if len(self.lines) > TRANSCRIPT_LINES:
            self.dropped += TRANSCRIPT_LINES // 4
            del self.lines[: TRANSCRIPT_LINES // 4]


class Question:
    """A dialog in the overlay. With no options, the answer is text."""

    def __init__(self, title: str, options: Sequence[str] = (), prefill: str = "") -> None:
        self.title, self.options, self.prefill = title, options, prefill
        self.solicited = False  # the user asked for it, so it needs no guard
        self.answer: str | None = None
        self.closed = False

    def close(self, answer: str | None) -> None:
        self.answer, self.closed = answer, True


class Conversation:
    """One fork, and the side Pi that runs on it. That Pi is started again if it has died."""

    def __init__(self, chat: SideChat, with_history: bool) -> None:
        self._chat, self._host, self._main = chat, chat.host, chat.pi
        self.role = f"side-{random_name()}"
        self.transcript = Transcript()
        self.turns: list[Turn] = []
        self.merged = 0  # turns
        self.fork: Fork | None = None
        self.status = ""
        self.unsent: deque[str] = deque()  # the first is being answered
        self.with_history = with_history
        self._path = chat.places.scratch(".jsonl")
        self._prompts = Prompts(chat.settings)
        self._lane = Lane(self._prompts, chat.written_by_main, self._main.cwd)
        self._project = ProjectLayer(self._main.cwd)
        self._process: Process | None = None
        self._rpc = Link(Pipe())
        self._side = Remote()
        self._running = self._stopped = self._ended = self._reviewed = False
        self._failure = ""
        self._streamed: list[str] = []
        self._calls: dict[str, str] = {}
        self._host.jobs.start(self._work())

    def ask(self, question: str) -> None:
        if len(self.unsent) >= QUEUE_LIMIT:
            raise Refusal(f"{QUEUE_LIMIT} questions are waiting already")
        self.unsent.append(question)
        if len(self.unsent) == 1:
            self.transcript.add("user", question)

    def stop(self) -> None:
        self._stopped = True

    def end(self) -> None:
        self._ended = True
        self.set_aside()
        remove_file(self._path)

    def set_aside(self) -> None:
        self._stopped = bool(self.status)
        self._end_process()

    def _end_process(self) -> None:
        async def end(process: Process) -> None:
            process.stdio.input_done = True
            await Until(lambda: process.status is not None, PI_EXIT_WAIT_S)
            self._host.kill(process)
            self._chat.dying -= 1

        if self._process:
            self._chat.dying += 1
            self._host.jobs.start(end(self._process))
        self._process, self._side = None, Remote()

    # ---- Asking

    async def _work(self) -> None:
        await self._attempt(self._start())
        while await Until(lambda: self.unsent or self._ended) and not self._ended:
            await self._attempt(self._answer(self.unsent[0]))

    async def _attempt(self, job: Job) -> None:
        try:
            await job
        except Refusal as refusal:
            self._finish_message("")
            retry = " Press Enter to try again." if self.unsent else ""
            if not self._stopped:
                self.transcript.add("error", f"{str(refusal).rstrip('.')}.{retry}")
            self._chat.hand_back(self.unsent)
        self.status, self._stopped = "", False

    async def _answer(self, question: str) -> None:
        if not self._side.alive:
            await self._start()
        if self.turns[-1:] != [Turn("user", question)]:
            self.turns.append(Turn("user", question))
        self.status, self._running, self._failure, self._lane.strikes = "working", True, "", 0
        self._offer_tools()
        # Pi would take a leading slash for one of its commands.
        self._rpc.send(type="prompt", message=re.sub("^/", " /", question))
        await Until(lambda: not self._running or self._stopped or not self._side.alive)
        if self._running and self._stopped:
            await self._abort()
        elif self._running:
            raise await self._obituary()
        if self._failure and not (self._stopped or self._lane.ends_the_turn):
            raise Refusal(self._failure)
        self.unsent.popleft()
        self._finish_message("")
        self.merged = max(0, self.merged - len(self.turns[:-TURN_LIMIT]))
        del self.turns[:-TURN_LIMIT]
        if self._lane.ends_the_turn:
            self.transcript.add("error", "🚧 lane blocked")
        if self._stopped:
            self.transcript.add("note", "stopped")
            self._chat.hand_back(self.unsent)
        elif self.unsent:
            self.transcript.add("user", self.unsent[0])

    async def _abort(self) -> None:
        self.status = "stopping"
        self._rpc.send(type="abort")
        if not await Until(lambda: not self._running or not self._side.alive, STOP_WAIT_S):
            self._end_process()

    def _offer_tools(self) -> None:
        """The main Pi's tools come first and in its order, so that the provider's cache can hit."""
        assert self.fork
        settings = self._chat.settings
        listed = {*settings[ALLOWLIST], *self._project.allowed}
        self._lane.allowed = listed - {*settings[EXCLUDED], *self._project.excluded}
        tools = [*list_in(self.fork.setup, "tools", str), *READING_TOOLS]
        tools += WRITING_TOOLS * self._chat.editing
        self._side.tell("pi.setActiveTools", list(dict.fromkeys(tools)))

    # ---- Starting

    async def _start(self) -> None:
        self.status = "starting"
        self._end_process()
        if not self._reviewed:
            await self._review_project()
        if not self.fork:
            remove_file(self._path)
            self.fork = await write_fork(self._main, self._path, self._prompts, self.with_history)
            for entry in list_in(self.fork.setup, "tail", dict):
                for call in tool_calls(object_in(entry, "message")):
                    self._chat.note_call(text_in(call, "name"), object_in(call, "arguments"))
        if self._ended:
            self.end()
        if self._ended or self._stopped:
            raise Refusal("The chat was stopped")
        own = ["--mode", "rpc", "--session", self._path, trust_flag(self.fork.setup)]
        argv = self._main.command.sibling(self.fork.setup, *own)
        argv = PiCommand(argv).with_bridge(self._main.bridge_path)
        bridge = {BRIDGE_VARIABLE: f"{self.role}:{self._chat.places.socket}"}
        process = self._process = self._host.launch(argv, self._main.cwd, bridge)
        self._rpc = Link(process.stdio)
        self._host.jobs.start(self._listen(self._rpc))
        await Until(
            lambda: self._side.alive or not self._rpc.alive or self._stopped, PI_START_WAIT_S
        )
        if not self._side.alive:
            raise await self._obituary()

    async def _obituary(self) -> Refusal:
        process = self._process
        if process and not self._stopped:
            await Until(lambda: process.status is not None and process.errors.ended, 1.0)
        self._end_process()
        if not process or process.status is None:
            return Refusal("The side Pi does not answer")
        last_words = without_sequences(process.errors.incoming[-600:].decode(errors="replace"))
        return Refusal(f"The side Pi ended with status {process.status}. {last_words}".strip())

    async def _review_project(self) -> None:
        project = self._project
        for problem in self._prompts.problems + project.problems:
            self.transcript.add("error", problem)
        self._reviewed = True
        if not (project.allowed or project.prompts):
            return
        consent = self._chat.places.lasting("agreed", project.digest())
        if not os.path.exists(consent):
            wants = [f"allow {name}" for name in project.allowed]
            wants += [
                f"set {key} to: {one_line(text, 300)}" for key, text in project.prompts.items()
            ]
            for want in wants:
                self.transcript.add("note", f"{PROJECT_FILE} would {want}")
            question = Question(f"Use this project's {PROJECT_FILE}?", ["No", "Yes"])
            if await self._chat.pose(question, lambda: self._ended) != "Yes":
                project.allowed, project.prompts = [], {}
                return
            with contextlib.suppress(Refusal):  # then it is asked again next time
                replace_file(consent, b"")
        self._prompts.texts.update(project.prompts)

    # ---- The side Pi's bridge

    async def serve(self, link: Link, hello: Message) -> None:
        assert self.fork
        side = Remote(link)
        for definition in [*(definition for definition, _ in self._main.tools.values()), PEEK_TOOL]:
            if definition["name"] not in list_in(hello, "tools", str):
                side.tell("own.addTool", definition)
        provider = text_in(object_in(self.fork.setup, "model"), "provider")
        side.use_key(provider, self._main.command.key)
        link.reply(hello)
        self._side = side
        while (request := await link.receive()) is not None:
            if request.get("type") == "tool":
                self._host.jobs.start(self._peek(link, request))
            elif "id" in request:
                link.reply(request, self._hook(text_in(request, "name"), request))

    def _hook(self, name: str, request: Message) -> object:
        assert self.fork
        tool, editing = text_in(request, "toolName"), self._chat.editing
        if name == "tool_call":
            return self._lane.verdict(tool, object_in(request, "input"), editing)
        if name == "tool_result" and request.get("isError") and not editing:
            return self._prompts.fill(
                "laneReminders.failedNote", tool=tool, count=self._lane.strikes
            )
        if name != "before_agent_start":
            return None
        lane = EDIT_MODE_NOTE if editing else self._prompts.fill("laneReminders.preamble")
        anchor = f"{self._prompts.fill('focusAnchor')}\n\n{lane}"
        turn: Message = {
            "message": {"customType": "btw-focus", "content": anchor, "display": False}
        }
        # Where tools can be added mid-conversation, Pi keeps the prefix itself.
        compat = object_in(object_in(self.fork.setup, "model"), "compat")
        adds_tools = any(map(compat.get, MID_CONVERSATION_TOOLS))
        if not (adds_tools and compat.get("supportsMidConvoSystemMessages")):
            turn["systemPrompt"] = text_in(self.fork.setup, "systemPrompt")
        return turn

    async def _peek(self, link: Link, request: Message) -> None:
        assert self.fork
        params = object_in(request, "params")
        count = params["lines"] if isinstance(params.get("lines"), int) else 20
        try:
            entries = await self._main.entries(150, 400)
        except Refusal as refusal:
            link.reply(request, error=str(refusal))
            return
        if params.get("since_fork"):
            entries = entries_after(entries, self.fork.leaf)
        turns = list(turns_in(entries))[-max(1, min(count, 50)) :]
        steps = [f"[{role}] {one_line(text, 300)}" for role, text in turns] or ["Nothing new."]
        activity = (self._main.reading() or Reading()).activity.value
        link.reply(request, "\n".join([f"The main agent is {activity}.", *steps]))

    # ---- The side Pi's events

    async def _listen(self, rpc: Link) -> None:
        while (event := await rpc.receive()) is not None:
            if rpc is self._rpc:
                self._take(text_in(event, "type"), event)

    def _take(self, kind: str, event: Message) -> None:
        message, call = object_in(event, "message"), text_in(event, "toolCallId")
        if kind == "message_update":
            self._take_delta(object_in(event, "assistantMessageEvent"))
        elif kind == "message_end" and message.get("role") == "assistant":
            self._finish_message(text_of(message))
            failed = message.get("stopReason") == "error"
            self._failure = (
                (text_in(message, "errorMessage") or "The model failed") if failed else ""
            )
        elif kind == "tool_execution_start":
            name, arguments = text_in(event, "toolName"), object_in(event, "args")
            self.status = self._calls[call] = describe_call(name, arguments)
        elif kind == "tool_execution_end" and call in self._calls:
            self.status = "working"
            self.turns.append(Turn("tool", self._calls[call]))
            self.transcript.add(
                "tool", f"{'✗' if event.get('isError') else '✓'} {self._calls.pop(call)}"
            )
        elif kind == "turn_end" and self._lane.ends_the_turn:
            self._rpc.send(type="abort")  # `terminate` is ignored if a permitted call ran beside it
        elif kind == "auto_retry_start":
            self.status = f"retrying: {self._failure}"
        elif kind == "extension_ui_request":
            self._host.jobs.start(self._relay_dialog(self._rpc, event))
        elif kind == "response" and event.get("command") == "prompt" and not event.get("success"):
            self._failure, self._running = (
                text_in(event, "error") or "Pi refused the question",
                False,
            )
        elif kind == "agent_settled":
            self._running = False

    def _take_delta(self, update: Message) -> None:
        if update.get("type") == "text_delta":
            self.status = "working"
            self._streamed.append(text_in(update, "delta"))
            self.transcript.stream(self._streamed[-1])
        elif update.get("type") == "thinking_delta" and self.status != "thinking":
            self.status = "thinking"
            self.transcript.add("tool", "▸ thinking")

    def _finish_message(self, whole: str) -> None:
        if not self._streamed:
            self.transcript.stream(whole)
        self.transcript.finish()
        if text := whole or "".join(self._streamed):
            self.turns.append(Turn("assistant", text))
        self._streamed = []

    async def _relay_dialog(self, rpc: Link, request: Message) -> None:
        method = request.get("method")
        if method == "notify" and request.get("notifyType") in ("warning", "error"):
            self.transcript.add("note", text_in(request, "message"))
        if method not in ("select", "confirm", "input", "editor"):
            return
        title = f"{text_in(request, 'title')}\n{text_in(request, 'message')}".strip()
        options = ["No", "Yes"] if method == "confirm" else list_in(request, "options", str)
        question, in_a_run = Question(title, options, text_in(request, "prefill")), self._running
        answer = await self._chat.pose(question, lambda: not rpc.alive or in_a_run > self._running)
        given: Message = (
            {"confirmed": answer == "Yes"} if method == "confirm" else {"value": answer}
        )
        given = {"cancelled": True} if answer is None else given
        rpc.send(type="extension_ui_response", id=request.get("id"), **given)

    # ---- Export

    def export(self) -> str:
        shared: list[Message] = []
        if self.fork and self.fork.last:
            with refusing("cannot read the fork"), open(self._path, "rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError):
                        shared.append(json.loads(line))
                    if shared and shared[-1].get("id") == self.fork.last:
                        break
        framing = [entry for entry in shared[-1:] if entry.get("customType") == "btw-framing"]
        writing = [Turn("assistant, unfinished", "".join(self._streamed))] if self._streamed else []
        parts = {
            "Fork context": turns_in(shared[: len(shared) - len(framing)]),
            "Framing": turns_in(framing),
            "Conversation": self.turns + writing,
        }
        page = ["# Side chat"]
        for heading, turns in parts.items():
            page += [f"## {heading}", *(f"### {role}\n\n{text}" for role, text in turns)]
        stem = f"{self._main.cwd}/.agents/eval/pi-better-btw-{time.strftime('%Y%m%d-%H%M%S')}"
        return create_numbered(
            stem, ".md", printable("\n\n".join(page) + "\n").encode(errors="replace")
        )


async def copy_text(host: Host, display: Display, text: str) -> str:
    """Gives the news for the user."""
    data, has = text.encode(errors="replace"), host.environment.get
    programs = [["wl-copy"]] * bool(has("WAYLAND_DISPLAY"))
    programs += [["xclip", "-selection", "clipboard"]] * bool(has("DISPLAY")) + [["pbcopy"]]
    # Over SSH those would fill the clipboard of the wrong machine.
    for program in [] if has("SSH_CONNECTION") or has("SSH_TTY") else programs:
        with contextlib.suppress(Refusal):
            if not (await run_program(host, *program, stdin=data, timeout=2.0)).status:
                return "copied"
    display.write(f"\x1b]52;c;{b2a_base64(data, newline=False).decode()}\x07")
    return "copied, if the terminal allows OSC 52"


class Merges:
    """A merge is a file until its conversation has it, so it outlasts either Pi."""

    def __init__(self, host: Host, places: Places, pi: Pi, keyboard: Keyboard) -> None:
        self._host, self._places, self._pi, self._keyboard = host, places, pi, keyboard
        self._turnstile = Turnstile()

    @property
    def waiting(self) -> bool:
        return self._turnstile.is_taken

    def _folder(self, session: Session) -> str:
        return self._places.lasting("merges", f"{zlib.crc32(json.dumps(session).encode()):08x}")

    def kept_for(self, session: Session) -> list[str]:
        folder = self._folder(session)
        return [os.path.join(folder, name) for name in names_in(folder) if name.endswith(".json")]

    def post(self, session: Session, turns: Iterable[Turn], prompt: str) -> None:
        if len(prompt.encode(errors="replace")) > MERGE_PROMPT_LIMIT:
            raise Refusal(f"the prompt of a merge can be {MERGE_PROMPT_LIMIT // 1024} KB at most")
        text = f"From a side chat about this conversation:\n\n{dialogue(turns, MERGE_LIMIT)}"
        path = os.path.join(self._folder(session), f"{time.time_ns()}-{random_name()}.json")
        replace_file(path, json.dumps({"text": printable(text), "prompt": prompt}).encode())

    async def deliver(self, session: Session) -> bool:
        """False if it stays kept: Pi has left that conversation, or the user stopped the run."""
        pi, aborts = self._pi, self._pi.aborts
        async with self._turnstile:
            while (paths := self.kept_for(session)) and (pi.session, pi.aborts) == (
                session,
                aborts,
            ):
                if not pi.is_at_rest:
                    await Until(lambda: pi.is_at_rest or pi.session != session)
                    await keyboard_rest(self._host, self._keyboard.gate)
                elif await self._hand_over(session, paths[0]):
                    remove_file(paths[0])
                    await Until(lambda: not pi.is_at_rest, STOP_WAIT_S * (len(paths) > 1))
                else:
                    await pause(DELIVERY_QUIET_S)
        with contextlib.suppress(OSError):
            os.rmdir(self._folder(session))
        return not paths

    async def _hand_over(self, session: Session, path: str) -> bool:
        merge = read_document(path)
        message = {"customType": "btw-merge", "content": text_in(merge, "text"), "display": True}
        message["details"] = {"merge": os.path.basename(path)}
        self._keyboard.kept.outlasts_a_run = True
        reply = await self._pi.call("own.deliver", session.id, message, text_in(merge, "prompt"))
        self._keyboard.kept.outlasts_a_run &= reply["value"] is True
        return reply["value"] is True


class SideChat:
    """What outlasts a fork: the mode, the open dialogs, and the files that the main agent wrote."""

    def __init__(
        self, host: Host, settings: Settings, places: Places, pi: Pi, keyboard: Keyboard
    ) -> None:
        self.host, self.settings, self.places, self.pi = host, settings, places, pi
        self.merges = Merges(host, places, pi, keyboard)
        self.conversation: Conversation | None = None
        self.previous: Conversation | None = None  # so that one wrong key loses nothing
        self.dying = 0  # side Pis that have been told to end
        self.editing = False
        self.questions: list[Question] = []
        self.handed_back: list[str] = []  # questions that were not answered, for the input line
        self.written_by_main: dict[str, None] = {}
        pi.listeners.append(self._follow_main)

    @property
    def is_busy(self) -> bool:
        return bool(self.conversation and self.conversation.unsent)

    def _follow_main(self, event: Message) -> None:
        if event.get("name") == "tool_execution_start":
            self.note_call(text_in(event, "toolName"), object_in(event, "input"))

    def note_call(self, tool: str, arguments: Message) -> None:
        self.written_by_main.update(dict.fromkeys(written_by_call(tool, arguments, self.pi.cwd)))
        while len(self.written_by_main) > WRITTEN_FILES_LIMIT:
            del self.written_by_main[next(iter(self.written_by_main))]

    def begin(self, with_history: bool = True) -> Conversation:
        old = self.conversation
        if old and old.turns:
            old.set_aside()
            old, self.previous = self.previous, old
        if old:
            old.end()
        self.conversation = Conversation(self, with_history)
        return self.conversation

    def go_back(self) -> None:
        if not (self.previous and self.conversation):
            raise Refusal("there is no earlier chat")
        self.conversation.set_aside()
        self.conversation, self.previous = self.previous, self.conversation

    async def end(self) -> None:
        if self.conversation:
            self.conversation.end()
        await Until(lambda: not self.dying)

    def hand_back(self, unsent: deque[str]) -> None:
        if self.conversation and unsent is self.conversation.unsent:
            self.handed_back += unsent
        unsent.clear()

    async def pose(self, question: Question, is_moot: Callable[[], bool]) -> str | None:
        self.questions.append(question)
        await Until(lambda: question.closed or is_moot())
        self.questions.remove(question)
        return question.answer

    async def serve(self, link: Link, hello: Message) -> None:
        if self.conversation and hello.get("role") == self.conversation.role:
            await self.conversation.serve(link, hello)

    @property
    def has_news(self) -> bool:
        """Whether the conversation holds an answer that has not been merged."""
        talk = self.conversation
        return bool(talk and any(turn.role == "assistant" for turn in talk.turns[talk.merged :]))

    async def merge(self, prompt: str) -> str:
        """Gives the news for the user, once the merge is delivered or put by."""
        talk = self.conversation
        if not prompt and self.merges.kept_for(self.pi.session) and not self.merges.waiting:
            await self.merges.deliver(self.pi.session)
            if not self.has_news:
                return "Merged the side chat that was kept for this conversation."
        await Until(lambda: not self.is_busy)  # a question does not go without its answer
        if not (talk and talk is self.conversation and talk.fork and self.has_news):
            raise Refusal("the side chat has no new answer to merge")
        question = Question(MERGE_QUESTION)
        question.solicited = True
        prompt = prompt or (await self.pose(question, lambda: self.conversation is not talk) or "")
        if not prompt.strip():
            return "Nothing was merged."
        try:
            self.merges.post(talk.fork.origin, talk.turns[talk.merged :], prompt)
        except Refusal:
            self.handed_back.append(f"/merge {prompt}")
            raise
        talk.merged = len(talk.turns)
        if await self.merges.deliver(talk.fork.origin):
            return "Merged into the main conversation."
        return MERGE_KEPT


# ==== Panes =======================================================================================
# Herdr and tmux behind one interface. A new pane runs inputlock on a private file, so that no
# command, prompt or secret goes through a shell, tmux's parser or a command line.

ARRIVAL_WAIT_S = 15.0
HERDR_SOURCE = "custom:inputlock"
PANE_VARIABLES = re.compile(
    r"TMUX(_PANE)?|HERDR_(ENV|SOCKET_PATH|AGENT|(PANE|TAB|WORKSPACE)_ID)|INPUTLOCK_\w+"
    r"|TERM(_PROGRAM\w*|_SESSION_ID)?|COLORTERM|LINES|COLUMNS|(SSH|GPG)_TTY|STY|WINDOW(ID)?"
    r"|KITTY_WINDOW_ID|WEZTERM_PANE|ITERM_SESSION_ID|OSC7577_TOKEN|(OLD)?PWD|SHLVL|_"
)


def pane_environment(callers: Mapping[str, str], panes: Mapping[str, str]) -> dict[str, str]:
    return {
        **{name: value for name, value in callers.items() if not PANE_VARIABLES.fullmatch(name)},
        **{name: value for name, value in panes.items() if PANE_VARIABLES.fullmatch(name)},
    }


class Split(NamedTuple):
    direction: str
    ratio: float  # the new pane's share
    focus: bool = False
    target: str = ""  # the pane to divide, if not our own


class Report(NamedTuple):
    agent: str
    state: str
    label: str
    lock: str


class Panes(Protocol):
    name: str
    own: str

    async def split(self, argv: list[str], cwd: str, label: str, split: Split) -> str: ...

    async def open_worktree(self, argv: list[str], path: str, label: str, main: str) -> str: ...

    async def close(self, pane: str) -> None: ...

    async def publish(self, report: Report | None) -> None: ...


class Tmux:
    name = "tmux"

    def __init__(self, host: Host) -> None:
        self._host = host
        self.own = host.environment["TMUX_PANE"]

    async def _run(self, *commands: Sequence[str]) -> str:
        words: list[str] = []
        for command in commands:
            words += [*(re.sub(r";\Z", r"\\;", word) for word in command), ";"]
        return await output_of(self._host, "tmux", *words[:-1])

    @staticmethod
    def _literal(text: str) -> str:
        return one_line(text, 80).replace("#", "##")

    async def split(self, argv: list[str], cwd: str, label: str, split: Split) -> str:
        side = "-v" if split.direction == "down" else "-h"
        options = [side, "-l", f"{round(split.ratio * 100)}%", *([] if split.focus else ["-d"])]
        pane = await self._run(
            ["split-window", *options, "-t", split.target or self.own, "-PF#{pane_id}", *argv]
        )
        with contextlib.suppress(Refusal):
            await self._run(["select-pane", "-t", pane, "-T", self._literal(label)])
        return pane

    async def open_worktree(self, argv: list[str], path: str, label: str, main: str) -> str:
        session = await self._run(["display-message", "-p", "-t", self.own, "#{session_id}"])
        options = ["-t", f"{session}:", "-n", self._literal(label), "-PF#{pane_id}"]
        return await self._run(["new-window", *options, *argv])

    async def close(self, pane: str) -> None:
        await self._run(["kill-pane", "-t", pane])

    async def publish(self, report: Report | None) -> None:
        commands = []
        for field in ("state", "label", "lock"):
            option = ["-t", self.own, f"@inputlock_{field}"]
            value = [self._literal(getattr(report, field))] if report else []
            commands.append(["set-option", "-p" if report else "-pu", *option, *value])
        await self._run(*commands)


class Herdr:
    name = "herdr"

    def __init__(self, host: Host) -> None:
        self._host = host
        self.own = host.environment["HERDR_PANE_ID"]
        self._published: Report | None = None

    async def _call(self, method: str, **params: object) -> Message:
        link = Link(self._host.connect(self._host.environment["HERDR_SOCKET_PATH"]))
        link.send(id=random_name(), method=method, params=params)
        reply = await link.receive(REPLY_WAIT_S) or {"error": {"message": "no answer"}}
        link.close()
        if "error" in reply:
            raise Refusal(f"Herdr, {method}: {text_in(object_in(reply, 'error'), 'message')}")
        return object_in(reply, "result")

    @staticmethod
    def _pane_in(result: Message, key: str = "pane") -> str:
        # Given no pane, Herdr would act on whichever has the focus.
        if pane := text_in(object_in(result, key), "pane_id"):
            return pane
        raise Refusal("Herdr named no pane")

    async def find_own(self) -> None:
        """A pane's id changes when it moves to another workspace."""
        self.own = self._pane_in(await self._call("pane.current", caller_pane_id=self.own))

    async def _start_in(self, pane: str, argv: list[str]) -> str:
        import shlex

        try:
            line = f" exec {shlex.join(argv)}"
            await self._call("pane.send_input", pane_id=pane, text=line, keys=["Enter"])
        except Refusal:
            await self.close(pane)
            raise
        return pane

    async def split(self, argv: list[str], cwd: str, label: str, split: Split) -> str:
        await self.find_own()
        # Herdr's ratio is the share that the old pane keeps.
        shape = split._replace(ratio=round(1 - split.ratio, 4))._asdict()
        target = shape.pop("target") or self.own
        pane = self._pane_in(
            await self._call("pane.split", target_pane_id=target, cwd=cwd, **shape)
        )
        with contextlib.suppress(Refusal):
            await self._call("pane.rename", pane_id=pane, label=one_line(label, 80))
        return await self._start_in(pane, argv)

    async def open_worktree(self, argv: list[str], path: str, label: str, main: str) -> str:
        label = one_line(label, 80)
        result = await self._call("worktree.open", cwd=main, path=path, label=label, focus=True)
        if result.get("already_open"):
            raise Refusal(f"Herdr already has a workspace for {path}; close it first")
        return await self._start_in(self._pane_in(result, "root_pane"), argv)

    async def close(self, pane: str) -> None:
        await self._call("pane.close", pane_id=pane)

    async def publish(self, report: Report | None) -> None:
        async def say(method: str, **params: object) -> None:
            order = time.time_ns() // 1000
            await self._call(method, pane_id=self.own, source=HERDR_SOURCE, seq=order, **params)

        report = report._replace(lock="") if report and report.agent else None
        before, self._published = self._published, report
        label = report.label if report else ""
        if label != (before.label if before else ""):
            labels = {"state_labels": {"blocked": label}} if label else {"clear_state_labels": True}
            await say("pane.report_metadata", **labels)
        if report and report != before:
            await say(
                "pane.report_agent", agent=report.agent, state=report.state, message=label or None
            )
        elif before and not report:
            await say("pane.release_agent", agent=before.agent)


async def process_table(host: Host) -> dict[int, tuple[int, str]]:
    """The parent and the name of each process that has not ended."""
    listing = await output_of(
        host, "ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "comm="
    )
    rows = re.findall(r"(?m)^ *(\d+) +(\d+) +[^Z ]\S* +(.*)$", listing)
    return {int(pid): (int(parent), os.path.basename(name)) for pid, parent, name in rows}


async def find_panes(host: Host, backend: str) -> Panes | None:
    def has(*names: str) -> bool:
        return all(map(host.environment.get, names))

    in_tmux = backend in ("auto", "tmux") and has("TMUX", "TMUX_PANE")
    in_herdr = backend in ("auto", "herdr") and has(
        "HERDR_ENV", "HERDR_SOCKET_PATH", "HERDR_PANE_ID"
    )
    try:
        if in_tmux and in_herdr:  # each passes on the other's variables
            table, pid, name = await process_table(host), os.getpid(), ""
            while pid in table and not name.startswith(("tmux", "herdr")):
                pid, name = table.pop(pid)
            in_herdr = not name.startswith("tmux")
        if in_herdr:
            herdr = Herdr(host)
            await herdr.find_own()
            return herdr
    except Refusal as refusal:
        host.log(f"no panes: {refusal}")
        return None
    return Tmux(host) if in_tmux else None


class Launcher:
    """Starts inputlock in a new pane, and waits for it to call back."""

    def __init__(self, host: Host, places: Places) -> None:
        self._host, self._places = host, places
        self._arrivals: dict[str, Link | None] = {}
        self.panes: Panes | None = None

    def required(self) -> Panes:
        if self.panes is None:
            raise Refusal("this needs Herdr or tmux, and process.backend must not be off")
        return self.panes

    async def launch(self, spec: Message, place: Callable[[list[str]], Job]) -> tuple[str, Link]:
        """Gives the pane's id and the link to what runs there. `place` opens the pane."""
        panes, path = self.required(), self._places.scratch(".json")
        spec = {**spec, "environment": self._host.environment, "owner": self._places.socket}
        self._arrivals[path] = None
        try:
            with refusing("cannot write the pane's instructions"):
                create_file(path, json.dumps({**spec, "backend": panes.name}).encode())
            pane = await place([sys.executable, os.path.abspath(__file__), "--pane", path])
            await Until(lambda: self._arrivals[path], ARRIVAL_WAIT_S)
        finally:
            remove_file(path)
            link = self._arrivals.pop(path)
        if link is None:
            with contextlib.suppress(Refusal):
                await panes.close(pane)
            raise Refusal(f"nothing started in the new pane within {ARRIVAL_WAIT_S:g} s")
        return pane, link

    async def receive(self, link: Link, arrival: Message) -> None:
        if text_in(arrival, "spec") in self._arrivals:
            self._arrivals[arrival["spec"]] = link
            await Until(lambda: not link.alive)


# ==== Companion ===================================================================================
# What Pi does in other panes: managed processes, a side chat, worktrees. And what the multiplexer
# is told about this one.

COMMAND_LIMIT = 64 * 1024
LOG_KEPT = 1024 * 1024
LOG_REPLY_LIMIT = 50 * 1024
READY_WINDOW = 8 * 1024
EARLY_EXIT_WAIT_S = 0.25
TERMINATE_WAIT_S = 2.0
DISCUSSION_LIMIT = 48_000
GIT_WAIT_S = 600.0
PROTECTED_BRANCHES = ("main", "master")

PROCESS_PARAMETERS: Message = {
    "action": {"type": "string", "enum": ["start", "list", "logs", "stop"]},
    "command": {"type": "string", "description": "start: the shell command"},
    "label": {"type": "string", "description": "start: a short unique name"},
    "cwd": {"type": "string", "description": "start: its directory, by default the current one"},
    "readyMatch": {"type": "string", "description": "start: wait for this text in the output"},
    "readyRegex": {"type": "string", "description": "start: wait for this pattern instead"},
    "readyTimeoutMs": {"type": "integer", "minimum": 100, "maximum": 600000},
    "lifetime": {"type": "string", "enum": ["session", "persistent"]},
    "shell": {"type": "string", "enum": ["bash", "pane"], "description": "pane: the user's shell"},
    "direction": {"type": "string", "enum": ["down", "right"]},
    "ratio": {"type": "number", "minimum": 0.1, "maximum": 0.9},
    "target": {"type": "string", "description": "logs, stop: label or pane id; default the newest"},
    "lines": {"type": "integer", "minimum": 1, "maximum": 2000, "description": "logs: default 200"},
}
PROCESS_TOOL = {
    "name": "herdr_process",
    "label": "Process",
    "description": "Run long-lived commands in visible panes: start, list, read logs, stop.",
    "parameters": {"type": "object", "properties": PROCESS_PARAMETERS, "required": ["action"]},
}
PROCESS_GUIDANCE = {
    "promptSnippet": "Run servers and watchers in visible panes",
    "promptGuidelines": [
        "Use herdr_process, not bash with & or nohup, for dev servers, previews and watchers."
        " Give readyMatch, read their output with logs, and stop what is no longer needed."
    ],
}
PROCESS_DEFAULTS = {
    "direction": "process.defaultDirection",
    "ratio": "process.defaultRatio",
    "readyTimeoutMs": "process.readyTimeoutMs",
    "lifetime": "process.defaultLifetime",
    "shell": "process.defaultShell",
}
PLAN_PROMPT = (
    "You write the brief for a coding agent that will work in a fresh git worktree and will see"
    " nothing but your text. From the discussion that follows, write a first line `Branch: NAME`"
    " with a short git branch name, a blank line, then the goal, the decisions made, the steps and"
    " how to check the result. If the discussion settles on no piece of work, write NOT_READY and"
    " say what is missing."
)


def plain_output(data: bytes) -> str:
    return without_sequences(data.decode(errors="replace")).replace("\r\n", "\n")


class ProcessLog:
    """The end of a process's output, and whether it has said that it is ready."""

    def __init__(self, ready_pattern: str) -> None:
        self._output = bytearray()
        self._cutter = Cutter()
        self._window = ""
        self._awaited = re.compile(ready_pattern, re.MULTILINE) if ready_pattern else None

    @property
    def is_ready(self) -> bool:
        return self._awaited is None

    def feed(self, data: bytes) -> None:
        self._output += data
        if len(self._output) > 2 * LOG_KEPT:
            del self._output[:-LOG_KEPT]
        if self._awaited:
            self._window = self._window[-READY_WINDOW:] + plain_output(self._cutter.feed(data)[1])
            if self._awaited.search(unix_lines(self._window)):
                self._awaited = None

    def tail(self, count: int) -> str:
        lines = plain_output(bytes(self._output[-LOG_KEPT:])).rstrip().split("\n")[-count:]
        # A progress bar rewrites its line after a carriage return; the last version is what shows.
        text = printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
        return text.encode()[-LOG_REPLY_LIMIT:].decode(errors="ignore")


class Keeper:
    """Runs in a managed process's pane: holds its log, answers for it, and ends its tree."""

    def __init__(self, host: Host, facts: Message, ready_pattern: str) -> None:
        self._host, self._facts = host, facts
        self.log = ProcessLog(ready_pattern)
        self.status: int | None = None
        self.stopping = False

    def _state(self) -> Message:
        state = "running" if self.log.is_ready else "starting"
        state = state if self.status is None else "exited"
        return {**self._facts, "state": state, "ready": self.log.is_ready, "status": self.status}

    async def serve(self, link: Link, is_owner: bool = False) -> None:
        self._host.jobs.start(self._announce(link))
        while (request := await link.receive()) is not None:
            if request.get("type") == "logs" and isinstance(request.get("lines"), int):
                link.reply(request, self.log.tail(request["lines"]))
            self.stopping |= request.get("type") == "stop"
        self.stopping |= is_owner and self._facts["lifetime"] == "session"
        link.close()

    async def _announce(self, link: Link) -> None:
        while link.alive:
            link.send(**self._state())
            await change_in(lambda: (self.log.is_ready, self.status, link.alive))

    async def end_tree(self, spared: int) -> None:
        """Ends every descendant of this process but one: the pty's leader, which goes by itself."""
        family = {os.getpid()}
        for number, patience in (signal.SIGTERM, TERMINATE_WAIT_S), (signal.SIGKILL, 1.0):
            give_up, told = self._host.now + patience, {os.getpid(), spared}
            while self._host.now < give_up:
                table = await process_table(self._host)
                family &= set(table)
                while children := {p for p in table.keys() - family if table[p][0] in family}:
                    family |= children
                listing = {pid for pid in family if table[pid] == (os.getpid(), "ps")}
                if family - listing <= {os.getpid(), spared}:
                    return
                for pid in family - listing - told:
                    with contextlib.suppress(OSError):
                        os.kill(pid, number)
                told |= family
                await pause(0.05)


class Managed:
    """A process in a pane, as its Keeper last described it."""

    def __init__(self, facts: Message) -> None:
        self.facts = facts
        self.link = Link(Pipe())
        self.share = 0.0  # of the area that processes with no stated place divide among them

    def __getitem__(self, key: str) -> str:
        return text_in(self.facts, key)

    @property
    def state(self) -> str:
        status = self.facts.get("status")
        return f"exited ({status})" if isinstance(status, int) else self["state"] or "starting"

    async def logs(self, lines: int) -> str:
        return str(await self.link.request(self["label"], REPLY_WAIT_S, type="logs", lines=lines))


def fold_label(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]+", "-", text.lower()).strip("-")[:24]


def label_for(command: str) -> str:
    role = re.search(r"\b(dev|watch|serve|server|preview|test)\b", command)
    program = next((word for word in command.split() if "=" not in word), "")
    return fold_label(role[1] if role else os.path.basename(program)) or "process"


class Processes:
    """The herdr_process tool."""

    def __init__(
        self, host: Host, settings: Settings, places: Places, pi: Pi, launcher: Launcher
    ) -> None:
        self._host, self._settings, self._places, self._pi = host, settings, places, pi
        self._launcher = launcher
        self._placing = Turnstile()
        self.all: list[Managed] = []

    async def use(self, params: Message, is_aborted: Callable[[], bool]) -> str:
        await self.adopt()
        action = params.get("action")
        if action == "start":
            return await self._start(params, is_aborted)
        if action == "list":
            fields = ("lifetime", "shell", "cwd", "command")
            rows = [[p["label"], p["pane"], p.state, *(p[f] for f in fields)] for p in self.all]
            table = "\n".join("\t".join(one_line(cell, 400) for cell in row) for row in rows)
            return table or "No managed processes."
        process = self._find(text_in(params, "target") or text_in(params, "label"))
        if action == "stop":
            await self.stop(process)
            return f"Stopped {process['label']} (pane {process['pane']})."
        lines = params["lines"] if isinstance(params.get("lines"), int) else 200
        logs = await process.logs(max(1, min(lines, 2000)))
        return f"{process['label']} (pane {process['pane']}), {process.state}:\n{logs}"

    def _find(self, target: str) -> Managed:
        for process in reversed(self.all):
            if not target or process["pane"] == target or process["label"] == fold_label(target):
                return process
        labels = ", ".join(process["label"] for process in self.all) or "none"
        raise Refusal(
            f"no managed process {f'called {target} ' * bool(target)}(there are: {labels})"
        )

    def _plan(self, params: Message) -> Message:
        """Checks a start, and fills in its defaults."""
        plan = {name: self._settings[key] for name, key in PROCESS_DEFAULTS.items()}
        command, literal = text_in(params, "command"), text_in(params, "readyMatch")
        checks = {name: SCHEMA[key].check for name, key in PROCESS_DEFAULTS.items()}
        for name, check in {**checks, "command": check_text, "readyRegex": check_pattern}.items():
            try:
                plan[name] = plan.get(name, "") if params.get(name) is None else check(params[name])
            except Refusal as refusal:
                raise Refusal(f"{name} {refusal}") from refusal
        if not command.strip() or len(command.encode(errors="replace")) > COMMAND_LIMIT:
            raise Refusal(f"start needs a command, of at most {COMMAND_LIMIT // 1024} KB")
        if literal and plan["readyRegex"]:
            raise Refusal("give readyMatch or readyRegex, not both")
        cwd = os.path.join(self._pi.cwd, os.path.expanduser(text_in(params, "cwd")))
        if not os.path.isdir(cwd):
            raise Refusal(f"cwd is no directory: {cwd}")
        taken = {process["label"] for process in self.all}
        label = fold_label(text_in(params, "label"))
        if label in taken:
            raise Refusal(f"{label} exists already; stop it first, or choose another label")
        labels = numbered(label or label_for(command)[:20])
        return {
            **plan,
            "label": next(label for label in labels if label not in taken),
            "readyRegex": re.escape(literal) or plan["readyRegex"],
            "cwd": os.path.abspath(cwd),
            "project": os.path.realpath(self._pi.cwd),
            "started": time.time(),
        }

    async def _start(self, params: Message, is_aborted: Callable[[], bool]) -> str:
        plan = self._plan(params)
        process = Managed(plan)
        place = functools.partial(self._place, process, bool({"direction", "ratio"} & set(params)))
        self.all.append(process)
        try:
            pane, process.link = await self._launcher.launch(
                {"process": plan, "cwd": plan["cwd"]}, place
            )
        except Refusal:
            self.all.remove(process)
            raise
        self._host.jobs.start(self._follow(process))
        awaited = bool(plan["readyRegex"])

        def is_decided() -> bool:
            ready = awaited and bool(process.facts.get("ready"))
            return ready or process["state"] == "exited" or not process.link.alive or is_aborted()

        await Until(is_decided, plan["readyTimeoutMs"] / 1000 if awaited else EARLY_EXIT_WAIT_S)
        name, ready = f"{plan['label']} (pane {pane})", process.facts.get("ready") or not awaited
        if not process.link.alive:
            raise Refusal(f"{name} was closed")
        if process["state"] == "exited":
            news = f"{name} exited with status {process.facts.get('status')}"
            if ready and not process.facts.get("status"):
                return f"{news}:\n{await process.logs(40)}"
        elif ready:
            return f"Started {name}{', and it is ready' * awaited}."
        else:
            why = "the wait was aborted" if is_aborted() else f"after {plan['readyTimeoutMs']} ms"
            news = f"{name} is still running, but not ready: {why}"
        raise Refusal(f"{news}. Its last lines:\n{await process.logs(40)}")

    async def _place(self, process: Managed, is_stated: bool, argv: list[str]) -> str:
        """If each took its share from Pi's pane, the third would leave Pi no room."""
        plan, panes = process.facts, self._launcher.required()
        split = functools.partial(panes.split, argv, plan["cwd"], plan["label"])
        async with self._placing:
            widest = max(self.all, key=lambda other: other.share)
            if widest.share and not is_stated:
                across = "right" if plan["direction"] == "down" else "down"
                with contextlib.suppress(Refusal):
                    plan["pane"] = await split(Split(across, 0.5, target=widest["pane"]))
                    process.share = widest.share = widest.share / 2
            if not process["pane"]:
                plan["pane"] = await split(Split(plan["direction"], plan["ratio"]))
                process.share = float(not is_stated)
        return process["pane"]

    async def _follow(self, process: Managed) -> None:
        process.link.pipe.lasting = True
        while (facts := await process.link.receive()) is not None:
            process.facts = facts
        process.link.close()
        self.all.remove(process)

    async def adopt(self) -> None:
        """Finds the persistent processes that other runs left in this directory."""
        for path in self._places.sockets("process"):
            with contextlib.suppress(Refusal):
                if all(process["socket"] != path for process in self.all):
                    await self._consider(Link(self._host.connect(path)))

    async def _consider(self, link: Link) -> None:
        found = Managed(await link.receive(0.5) or {})
        is_new = all(
            process.facts.get("started") != found.facts.get("started") for process in self.all
        )
        here = found["project"] == os.path.realpath(self._pi.cwd)
        if is_new and here and found["lifetime"] == "persistent":
            found.link = link
            self.all.append(found)
            self.all.sort(key=lambda process: process.facts.get("started", 0))
            self._host.jobs.start(self._follow(found))
        else:
            link.close()

    async def stop(self, *processes: Managed) -> None:
        for process in processes:
            process.link.send(type="stop")
        if not await Until(lambda: not set(processes) & set(self.all), REPLY_WAIT_S):
            raise Refusal(f"{processes[0]['label']} does not stop; close its pane")

    async def end_session(self) -> None:
        with contextlib.suppress(Refusal):
            await self.stop(*(process for process in self.all if process["lifetime"] == "session"))


class Reporter:
    """Tells the multiplexer what the agent is doing, and which rule has it blocked."""

    def __init__(self, host: Host, settings: Settings, launcher: Launcher, pi: Pi | None) -> None:
        self._host, self._settings, self._launcher, self._pi = host, settings, launcher, pi
        self._causes: list[tuple[str, str]] = []  # a tool call or an event, and its label
        self._heard: set[str] = set()
        self._wanted: Report | None = None
        self._published: tuple[Panes | None, Report | None] = None, None
        self._publishing = False

    def listen(self, afresh: bool = False) -> None:
        if afresh:
            self._heard, self._causes = set(), []
        for rule in self._settings["blocked.events"]:
            if self._pi and rule["name"] not in self._heard:
                self._heard.add(rule["name"])
                self._pi.tell("own.listen", rule["name"])

    def follow(self, event: Message) -> None:
        name, was_blocked = text_in(event, "name"), bool(self._causes)
        if event["type"] == "bus":
            self._count("blocked.events", name, name, event.get("active"))
        elif name.startswith("tool_execution_"):
            tool, call = text_in(event, "toolName"), text_in(event, "toolCallId")
            self._count("blocked.tools", tool, call, name == "tool_execution_start")
        elif name == "agent_settled":
            self._causes = []
        # Where Herdr's own Pi integration runs, Herdr ignores us and listens to this event.
        if (
            self._pi
            and was_blocked != bool(self._causes)
            and isinstance(self._launcher.panes, Herdr)
        ):
            self._pi.tell(
                "pi.events.emit", "herdr:blocked", {"active": not was_blocked, "label": self.label}
            )

    def _count(self, rules: str, name: str, cause: str, active: object) -> None:
        labels = [rule["label"] for rule in self._settings[rules] if rule["name"] == name]
        if active is True and labels and len(self._causes) < RECORD_LIMIT:
            self._causes.append((cause, one_line(labels[0], 80)))
        elif active is False and cause in dict(self._causes):
            self._causes.pop([known for known, _ in self._causes].index(cause))

    @property
    def label(self) -> str:
        return self._causes[-1][1] if self._causes else ""

    def report(self, agent: str, activity: Activity, lock: State) -> None:
        state = Activity.BLOCKED if self._causes else activity
        self._want(Report(agent, state.value, self.label, lock.value))

    async def withdraw(self) -> None:
        self._want(None)
        await Until(lambda: not self._publishing, 1.0)

    def _want(self, report: Report | None) -> None:
        self._wanted = report
        if not self._publishing and self._published != (self._launcher.panes, report):
            self._publishing = True
            self._host.jobs.start(self._publish())

    async def _publish(self) -> None:
        while self._published != (self._launcher.panes, self._wanted):
            before, self._published = self._published[0], (self._launcher.panes, self._wanted)
            panes, report = self._published
            try:
                if before and before is not panes:
                    await before.publish(None)
                if panes:
                    await panes.publish(report)
            except Refusal as refusal:
                self._host.log(f"cannot report: {refusal}")
        self._publishing = False


class Checkout(NamedTuple):
    path: str
    branch: str  # empty when detached
    locked: bool


class Worktrees:
    """/herdr-worktree. Git does the work in both multiplexers, so one set of checks guards it."""

    def __init__(self, companion: Companion) -> None:
        self._companion, self._host, self._pi = companion, companion.host, companion.pi

    async def command(self, text: str) -> None:
        words = text.split()
        if not self._pi.is_at_rest:
            raise Refusal("wait until the agent is idle")
        if words[:1] == ["start"] and len(words) <= 2:
            await self._start("".join(words[1:]))
        elif words in (["cleanup"], ["cleanup", "--keep-branch"]):
            await self._clean_up(keep_branch=len(words) == 2)
        else:
            raise Refusal("use start [BRANCH], or cleanup [--keep-branch]")

    async def _git(self, *arguments: str, cwd: str = "") -> str:
        return await output_of(
            self._host, "git", *arguments, cwd=cwd or self._pi.cwd, timeout=GIT_WAIT_S
        )

    async def _ask_git(self, *arguments: str) -> str:
        """For a question to which failing means no."""
        result = await run_program(self._host, "git", *arguments, cwd=self._pi.cwd)
        return "" if result.status else result.output.removesuffix("\n")

    async def _checkouts(self) -> list[Checkout]:
        """The main one is first."""
        listing = await self._git("worktree", "list", "--porcelain")
        blocks = [
            block.split("\n") for block in listing.split("\n\n") if block.startswith("worktree")
        ]
        records = [dict(line.partition(" ")[::2] for line in block) for block in blocks]
        return [
            Checkout(r["worktree"], r.get("branch", "").removeprefix("refs/heads/"), "locked" in r)
            for r in records
        ]

    # ---- start

    async def _start(self, branch: str) -> None:
        self._companion.launcher.required()
        await (self._check_branch(branch) if branch else self._checkouts())
        draft = await self._distil()
        suggested, plan = self._split_plan(draft)
        prefill = printable(f"Branch: {branch or suggested}\n\n{plan}")
        reply = await self._pi.call("ctx.ui.editor", "Review the plan", prefill, timeout=None)
        if reply["value"] is None:
            return
        edited = text_in(reply, "value")
        named, plan = self._split_plan(edited)
        if not plan:
            raise Refusal("the plan is empty")
        try:
            stem = self._companion.places.lasting("plans", time.strftime("%Y%m%d-%H%M%S"))
            kept = create_numbered(stem, ".md", edited.encode(errors="replace"))
        except Refusal as refusal:
            self._pi.tell("ctx.ui.setEditorText", edited)
            raise Refusal(f"{refusal}. Your plan is in the editor") from refusal
        try:
            path = await self._create(named or branch, plan, kept)
        except Refusal as refusal:
            raise Refusal(f"{refusal}. Your plan is kept in {kept}") from refusal
        left = " Uncommitted changes stay here." * bool(
            await self._ask_git("status", "--porcelain")
        )
        self._pi.notify(f"Pi has the plan, on {named or branch} in {path}.{left}")

    @staticmethod
    def _split_plan(text: str) -> tuple[str, str]:
        header = re.match(r"\s*[*#` ]*Branch:[*` ]*(.*?)[*` ]*$", text, re.MULTILINE)
        return (header[1], text[header.end() :].strip()) if header else ("", text.strip())

    async def _distil(self) -> str:
        entries = await self._pi.entries(150, DISCUSSION_LIMIT)
        discussion = dialogue(turns_in(entries), DISCUSSION_LIMIT)
        if not discussion:
            raise Refusal("there is no discussion to make a plan from")
        content = [{"type": "text", "text": discussion}]
        message = {"role": "user", "content": content, "timestamp": int(time.time() * 1000)}
        request = {"systemPrompt": PLAN_PROMPT, "messages": [message]}
        arguments = "Writing the plan…", request, {"maxTokens": 4096}
        answer = object_in(await self._pi.call("own.complete", *arguments, timeout=None), "value")
        if answer.get("stopReason") == "aborted":
            raise Refusal("cancelled")
        if answer.get("stopReason") == "error":
            raise Refusal(f"the model failed: {text_in(answer, 'errorMessage')}")
        text = text_of(answer).strip()
        if text.startswith("NOT_READY"):
            raise Refusal(
                f"there is no plan yet: {text.removeprefix('NOT_READY').lstrip(':').strip()}"
            )
        return text

    async def _check_branch(self, branch: str) -> list[Checkout]:
        checkouts = await self._checkouts()
        if branch in PROTECTED_BRANCHES:
            raise Refusal(f"a worktree cannot be started on {branch}")
        usable = branch.isprintable() and branch not in ("", "@") and not branch.startswith("-")
        if not usable or await self._ask_git("check-ref-format", "--branch", branch) != branch:
            raise Refusal(f"{branch!r} is not a valid branch name")
        for checkout in checkouts:
            if checkout.branch == branch:
                raise Refusal(f"{branch} already has a worktree, {checkout.path}")
        return checkouts

    async def _create(self, branch: str, plan: str, kept: str) -> str:
        panes, main = (
            self._companion.launcher.required(),
            (await self._check_branch(branch))[0].path,
        )
        stem = os.path.join(f"{main}-worktrees", re.sub(r"[^\w.-]+", "-", branch))
        path = next(path for path in numbered(stem) if not os.path.lexists(path))
        setup = object_in(await self._pi.call("own.setup"), "value")
        spec = {**self._companion.pi_spec(setup, plan), "cwd": path, "planFile": kept}
        exists = await self._ask_git("rev-parse", "--verify", "-q", f"refs/heads/{branch}")
        try:
            await self._git(
                "worktree", "add", *([path, branch] if exists else ["-b", branch, path])
            )
            launch = self._companion.launcher.launch
            _, link = await launch(spec, lambda argv: panes.open_worktree(argv, path, branch, main))
        except Refusal:
            # Left in place, it would make the next try refuse the branch.
            await self._ask_git("worktree", "remove", path)
            if not exists:
                await self._ask_git("branch", "-d", branch)
            raise
        link.close()
        return path

    # ---- cleanup

    async def _inspect(self) -> tuple[Checkout, str, list[str]]:
        """This worktree, the main one's path and the ignored files, if nothing forbids removal."""
        top = os.path.realpath(await self._git("rev-parse", "--show-toplevel"))
        main, *linked = await self._checkouts()
        here = next((c for c in linked if os.path.realpath(c.path) == top), None)
        if here is None:
            raise Refusal("this is the main checkout, not a linked worktree")
        if here.branch in PROTECTED_BRANCHES:
            raise Refusal(f"this worktree is on {here.branch}")
        if here.locked:
            raise Refusal("this worktree is locked; see git worktree unlock")
        if inner := [c.path for c in linked if os.path.realpath(c.path).startswith(f"{top}/")]:
            raise Refusal(f"this worktree holds another, {inner[0]}")
        shown = (
            "--untracked-files=normal",
            "--ignored",
            "--ignore-submodules=none",
            "--no-renames",
        )
        status = (await self._git("status", "--porcelain", "-z", *shown, cwd=top)).split("\0")[:-1]
        if dirty := [entry[3:] for entry in status if not entry.startswith("!!")]:
            raise Refusal(f"there are uncommitted or untracked files: {one_line(', '.join(dirty))}")
        # Git would stop halfway through these, with the rest already gone.
        if stuck := await output_of(
            self._host,
            "find",
            top,
            "-type",
            "d",
            "!",
            "-perm",
            "-u+rwx",
            "-prune",
            timeout=GIT_WAIT_S,
        ):
            raise Refusal(f"these folders are read-only: {one_line(stuck)}")
        return here, main.path, [entry[3:] for entry in status]

    async def _commits_only_here(self, branch: str) -> int:
        others = [*([f"--exclude={branch}"] if branch else []), "--branches", "--tags", "--remotes"]
        return int(await self._git("rev-list", "--count", "HEAD", "--not", *others))

    async def _clean_up(self, keep_branch: bool) -> None:
        panes = self._companion.launcher.required()
        here, main, ignored = found = await self._inspect()
        head, unique = (
            await self._git("rev-parse", "HEAD"),
            await self._commits_only_here(here.branch),
        )
        if unique and not here.branch:
            raise Refusal(f"the detached HEAD has {unique} commit(s) on no branch; make one first")
        deletes = bool(here.branch) and not (keep_branch or unique)
        fate = "is deleted" if deletes else "is kept"
        fate += f": no other ref holds {unique} of its commits" if unique else ""
        lines = [f"{here.path} is removed, and this pane closes."]
        lines += [f"Branch {here.branch} {fate}."] * bool(here.branch)
        lines += ["These ignored files go with it:"] * bool(ignored) + [", ".join(ignored)]
        question = printable("\n".join(lines)).strip()
        reply = await self._pi.call(
            "ctx.ui.confirm", "Remove this worktree?", question, timeout=None
        )
        if reply["value"] is not True:
            return
        await self._companion.processes.end_session()
        now = await self._git("rev-parse", "HEAD"), await self._commits_only_here(here.branch)
        if (await self._inspect(), now) != (found, (head, unique)):
            raise Refusal("the worktree changed meanwhile, so nothing was removed; try again")
        os.chdir("/")
        await self._git("worktree", "remove", here.path, cwd=main)
        if deletes:
            await self._git("update-ref", "-d", f"refs/heads/{here.branch}", head, cwd=main)
            section = ("config", "--remove-section", f"branch.{here.branch}")
            await run_program(self._host, "git", *section, cwd=main)
        await panes.close(panes.own)


class Companion:
    """Joins the parts above to the main Pi. Without a multiplexer it adds nothing."""

    def __init__(
        self, host: Host, settings: Settings, places: Places, pi: Pi, launcher: Launcher
    ) -> None:
        self.host, self.settings, self.places, self.pi = host, settings, places, pi
        self.launcher = launcher
        self.processes = Processes(host, settings, places, pi, launcher)
        self.options: list[str] = []  # inputlock's own, for a Pi that we start
        self._worktrees = Worktrees(self)
        pi.farewells.append(self._take_leave)

    def offer(self) -> None:
        """Gives Pi the tool and the command, or takes the tool back."""
        if not self.launcher.panes:
            self.pi.drop_tools()
            return
        guidance = PROCESS_GUIDANCE if self.settings["runtime.injectSystemPrompt"] else {}
        self.pi.add_tool({**PROCESS_TOOL, **guidance}, self.processes.use)
        usage = "start [BRANCH] | cleanup [--keep-branch]: work in a linked git worktree"
        self.pi.add_command("herdr-worktree", usage, self._worktrees.command)
        self.host.jobs.start(self.processes.adopt())

    async def _take_leave(self, reason: str) -> None:
        if reason != "reload":
            await self.processes.end_session()

    def pi_spec(self, setup: Message, prompt: str, *arguments: str) -> Message:
        return {
            "argv": [
                *self.options,
                "--agent",
                "pi",
                "--",
                *self.pi.command.sibling(setup, *arguments),
            ],
            "prompt": prompt,
            "provider": text_in(object_in(setup, "model"), "provider"),
            "key": self.pi.command.key,
        }

    async def open_chat(self, question: str) -> None:
        panes, prompts = self.launcher.required(), Prompts(self.settings)
        split = Split(self.settings["process.defaultDirection"], 0.5, focus=True)
        path = self.places.scratch(".jsonl")
        try:
            fork = await write_fork(self.pi, path, prompts, with_history=True)
            spec = self.pi_spec(fork.setup, question, trust_flag(fork.setup))
            spec.update(cwd=self.pi.cwd, fork=path, origin=fork.origin, last=fork.last)
            place = functools.partial(panes.split, cwd=self.pi.cwd, label="btw", split=split)
            (await self.launcher.launch(spec, place))[1].close()
        finally:
            remove_file(path)
        for problem in prompts.problems:
            self.pi.notify(problem, "warning")


class Offspring:
    """This wrapper's part when another started it, for `/btw pane` or a worktree."""

    def __init__(self, host: Host, pi: Pi, merges: Merges, spec: Message) -> None:
        self._host, self._pi, self._merges, self._spec = host, pi, merges, spec
        self.is_side_chat = "origin" in spec
        self._greeted = False
        pi.command.key = spec["key"]
        pi.greeters.append(self._greet)

    async def _greet(self, hello: Message) -> None:
        self._pi.use_key(self._spec["provider"], self._spec["key"])
        if not self._greeted:
            self._host.jobs.start(self._begin())
        elif hello.get("reason") != "reload":
            self.is_side_chat = False
        self._greeted = True

    async def _begin(self) -> None:
        await Until(lambda: self._pi.is_ready)
        if self._spec["prompt"]:
            await self._pi.send_prompt(self._spec["prompt"])
            if await Until(lambda: not self._pi.is_at_rest, PI_START_WAIT_S):
                remove_file(text_in(self._spec, "planFile"))

    async def merge(self, prompt: str) -> None:
        pi, origin = self._pi, Session(*self._spec["origin"])
        if not pi.is_at_rest:
            raise Refusal("wait until this answer has finished")
        entries = await pi.entries(150, MERGE_LIMIT)
        turns = list(turns_in(entries_after(entries, self._spec["last"])))
        if all(turn.role != "assistant" for turn in turns):
            raise Refusal("there is no new answer to merge")
        if not prompt:
            reply = await pi.call("ctx.ui.editor", MERGE_QUESTION, "", timeout=None)
            prompt = text_in(reply, "value").strip()
        if not prompt:
            return
        self._merges.post(origin, turns, prompt)
        self._spec["last"] = entries[-1].get("id")
        pi.notify("The merge waits for the main agent to be idle.")
        delivered = False
        with contextlib.suppress(Refusal):
            parent = Link(self._host.connect(self._spec["owner"]))
            delivered = await parent.request("the main Pi", None, type="merge", session=origin)
        latest = await pi.entries(1, 100)
        if not delivered:
            pi.notify(MERGE_KEPT, "warning")
        elif pi.is_at_rest and pi.editor.empty and not entries_after(latest, self._spec["last"]):
            pi.tell("ctx.shutdown")
        else:
            pi.notify("Merged into the main conversation.")


# ==== Views =======================================================================================
# In: keys, the mouse and a size. Out: rows of spans for the Painter, and calls on the models above.

NOTICE_S = 3.0
DOUBLE_CLICK_S = 0.4
WHEEL_ROWS = 3
INPUT_ROWS = 5
INPUT_LIMIT = 1024 * 1024  # characters
HISTORY_LIMIT = 100
PROCESS_ROWS = 5

CHAT_HELP = """\
Ask about the main conversation, or anything else. The main agent hears none of it.
Enter sends, Shift+Enter or Ctrl+J adds a line, Esc stops the answer or closes, {key} hides.
PgUp, PgDn, Shift+Up, Shift+Down and the wheel scroll. Drag to select, and Ctrl+C copies.
/edit    Ctrl+T  switch between read-only and edit mode
/refork  Alt+R   fork again, from the latest main context
/new     Alt+N   start blank
/back            return to the chat that one of those two replaced
/export  Alt+E   write this chat to .agents/eval/
/merge [PROMPT]  send this chat, then PROMPT, to the main agent
From Pi: /btw [QUESTION], /btw ask QUESTION, /btw merge [PROMPT], /btw pane [QUESTION]"""
INLINE_MARKDOWN = re.compile(
    r"`(?P<cyan>[^`]+)`|\*\*(?P<bold>[^*]+)\*\*"
    r"|(?<![\w*])(?P<mark>[*_])(?P<italic>[^\s*_](?:[^*_]*[^\s*_])?)(?P=mark)(?![\w*])"
)
LINE_STYLES = {"user": "bold", "code": "cyan", "fence": "dim", "tool": "dim", "note": "dim"}
LINE_STYLES["error"] = "red"
LINE_MARKS = {"user": "› ", "code": "  "}


def first_that_fits(texts: Sequence[str], room: int) -> str:
    return next((text for text in texts if width(text) <= room), texts[-1])


def centred(style: str, texts: Sequence[str], columns: int) -> Row:
    """Padded on the left only: padding on the right would drag the cursor to the edge."""
    text = first_that_fits(texts, columns - 1)
    return [("", " " * ((columns - width(text)) // 2)), (style, text)]


def lock_banner(keyboard: Keyboard, key: str, news: str, hinting: bool, columns: int) -> Row:
    state, tail = keyboard.lock.state, f" · {news}" if news else ""
    if keyboard.is_locked and hinting:
        ways = f"{key} or /lock unlocks" + " · /restore inserts what you typed" * bool(
            keyboard.kept
        )
        texts = [f"🔒 WATCH · key dropped · {ways}", f"🔒 WATCH · {ways}", f"🔒 {key} or /lock"]
        return centred("bold reverse yellow", [*texts, "/lock"], columns)
    if keyboard.is_locked:
        texts = [f"🔒 WATCH · {key} unlocks{tail}", f"🔒 WATCH{tail}", f"🔒 WATCH · {key}"]
        return centred("bold yellow", [*texts, "🔒 WATCH", "WATCH"], columns)
    if hinting:
        texts = ["key dropped: the keyboard just changed hands · pause, then press it again"]
        texts = [text + " · /restore" * bool(keyboard.kept) for text in texts] + texts
        return centred("bold reverse", [*texts, "key dropped · press it again", "again"], columns)
    if state is State.WATCH:
        texts = [f"💬 DIALOG{tail or ' · keys pass'}", "💬 DIALOG", "DIALOG"]
        return centred("bold cyan", texts, columns)
    if state is State.OVERRIDE:
        texts = [
            f"🔓 OVERRIDE · {key} locks{tail}",
            f"🔓 OVERRIDE{tail}",
            "🔓 OVERRIDE",
            "OVERRIDE",
        ]
        return centred("bold red", texts, columns)
    return centred("cyan", [news], columns) if news else []


def command_banner(text: str, columns: int) -> Row:
    shown = clip(printable(text[-columns:])[::-1], columns - 6)[::-1]
    return [("bold yellow", "🔒 "), ("", shown), ("selected", " ")]


def rule(label: Row, columns: int) -> Row:
    start: Row = [("dim", "── "), *label, ("", " ")] if label else []
    return [*start, ("dim", "─" * (columns - width(row_text(start))))]


def overlay_height(rows: int) -> int:
    """All but the rows that Pi's editor and footer need."""
    return max(min(rows, 5), rows - (8 if rows >= 20 else 6))


def window(count: int, chosen: int, room: int) -> range:
    """As many of count items as fit, with the chosen one among them."""
    first = max(0, min(chosen - room // 2, count - room))
    return range(first, min(count, first + room))


class LineEditor:
    def __init__(self, text: str = "") -> None:
        self.replace(text)

    def replace(self, text: str) -> None:
        self.text = printable(text)
        self._cursor = len(self.text)

    def insert(self, text: str) -> None:
        if len(self.text) + len(text) > INPUT_LIMIT:
            raise Refusal(f"the input holds at most {INPUT_LIMIT // 1024} K characters")
        text = printable(text)
        self.text = self.text[: self._cursor] + text + self.text[self._cursor :]
        self._cursor += len(text)

    def _back(self) -> int:
        at = max(0, self._cursor - 1)
        while at and not cells(self.text[at]):
            at -= 1
        return at

    def _forward(self) -> int:
        at = min(len(self.text), self._cursor + 1)
        while at < len(self.text) and not cells(self.text[at]):
            at += 1
        return at

    def _word_back(self) -> int:
        before = self.text[: self._cursor].rstrip()
        return max(before.rfind(" "), before.rfind("\n")) + 1

    def _word_forward(self) -> int:
        word = re.compile(r"\s*\S*").match(self.text, self._cursor)
        return word.end() if word else self._cursor

    def _home(self) -> int:
        return self.text.rfind("\n", 0, self._cursor) + 1

    def _end(self) -> int:
        return (self.text + "\n").index("\n", self._cursor)

    MOVES = {
        **dict.fromkeys(["left", "ctrl+b"], _back),
        **dict.fromkeys(["right", "ctrl+f"], _forward),
        **dict.fromkeys(["alt+left", "ctrl+left", "alt+b"], _word_back),
        **dict.fromkeys(["alt+right", "ctrl+right", "alt+f"], _word_forward),
        **dict.fromkeys(["home", "ctrl+a"], _home),
        **dict.fromkeys(["end", "ctrl+e"], _end),
    }
    DELETIONS = {
        **dict.fromkeys(["backspace", "shift+backspace", "ctrl+h"], _back),
        **dict.fromkeys(["delete", "ctrl+d"], _forward),
        **dict.fromkeys(["ctrl+w", "alt+backspace", "ctrl+backspace"], _word_back),
        **{"alt+d": _word_forward, "ctrl+u": _home, "ctrl+k": _end},
    }

    def key(self, event: Event) -> bool:
        """Says whether the key had a use here."""
        if event.name in self.MOVES:
            self._cursor = self.MOVES[event.name](self)
        elif event.name in self.DELETIONS:
            start, end = sorted([self._cursor, self.DELETIONS[event.name](self)])
            self.text, self._cursor = self.text[:start] + self.text[end:], start
        elif event.name in ("up", "down"):
            return self._change_line(self._home() - 1 if event.name == "up" else self._end() + 1)
        elif event.name in ("shift+enter", "alt+enter", "ctrl+j"):
            self.insert("\n")
        else:
            self.insert(event.text)
        return True

    def _change_line(self, somewhere_in_it: int) -> bool:
        if not 0 <= somewhere_in_it <= len(self.text):
            return False
        column, self._cursor = self._cursor - self._home(), somewhere_in_it
        self._cursor = min(self._home() + column, self._end())
        return True

    def frame(self, columns: int, most: int) -> Overlay:
        """The rows around the cursor. Only they are wrapped, however long the text is."""
        room, reach = max(1, columns - 3), SOURCE_LINE_LIMIT
        offset = max(0, self._cursor // reach * reach - reach)
        texts, y, before_cursor = list[str](), 0, 0
        for line in self.text[offset : self._cursor + reach].split("\n"):
            for start, end in breaks(line, room):
                if offset + start <= self._cursor:
                    y, before_cursor = len(texts), self._cursor - offset - start
                texts.append(line[start:end])
            offset += len(line) + 1
        shown = window(len(texts), y, max(1, most))
        rows = [[("bold", "  " if index else "› "), ("", texts[index])] for index in shown]
        return Overlay(
            rows, (y - shown.start, min(2 + width(texts[y][:before_cursor]), columns - 1))
        )


def stacked(above: list[Row], middle: Overlay, below: list[Row]) -> Overlay:
    cursor = middle.cursor and (middle.cursor[0] + len(above), middle.cursor[1])
    return Overlay([*above, *middle.rows, *below], cursor)


def inline_markdown(text: str) -> Row:
    row, start = [], 0
    for found in INLINE_MARKDOWN.finditer(text):
        style = found.lastgroup or ""
        row += [("", text[start : found.start()]), (style, found[style])]
        start = found.end()
    return [*row, ("", text[start:])]


def styled_line(line: Line) -> tuple[str, Row]:
    """The mark that a line hangs from, and the rest of it."""
    text = line.text.expandtabs(TAB_CELLS)
    if line.kind != "answer":
        return LINE_MARKS.get(line.kind, ""), [(LINE_STYLES[line.kind], text)]
    if heading := re.match(r"#{1,6} +(.*)", text):
        return "", [("bold yellow", row_text(inline_markdown(heading[1])))]
    if item := re.match(r"( {0,12})(?:[-*+]|(\d{1,3}[.)])|(>)) +(.*)", text):
        return f"{item[1]}{item[2] or ('│' if item[3] else '•')} ", inline_markdown(item[4])
    return "", inline_markdown(text)


class PageRow(NamedTuple):
    margin: str
    spans: Row
    continues: bool  # the row above


class Page:
    """A transcript at one width: its rows, the scroll position and the selection."""

    def __init__(self, transcript: Transcript, columns: int) -> None:
        self.transcript, self.columns = transcript, columns
        self.dropped = transcript.dropped
        self._rows: list[PageRow] = []
        self._wrapped_lines = self._finished_rows = 0
        self._pinned: int | None = None  # the top row, once the user has scrolled up
        self._top, self._height = 0, 1
        self._anchor = self._reach = (0, 0)  # the selection's ends: a row, and an index in it
        self._dragging = False
        self._last_press = NEVER, 0

    def _wrap(self, lines: Iterable[Line]) -> None:
        for line in lines:
            mark, spans = styled_line(line)
            mark = mark[: self.columns // 2]
            for index, row in enumerate(wrap(spans, max(1, self.columns - 2 - len(mark)))):
                self._rows.append(
                    PageRow(" " + (" " * len(mark) if index else mark), row, index > 0)
                )

    def frame(self, height: int) -> list[Row]:
        del self._rows[self._finished_rows :]
        self._wrap(self.transcript.lines[self._wrapped_lines :])
        self._wrapped_lines, self._finished_rows = len(self.transcript.lines), len(self._rows)
        self._wrap(self.transcript.growing)
        self._height = height
        self.scroll(0)
        rows = [
            self._highlighted(y) for y in range(len(self._rows))[self._top : self._top + height]
        ]
        return rows + [[]] * (height - len(rows))

    @property
    def rows_below(self) -> int:
        return max(0, len(self._rows) - self._top - self._height)

    def scroll(self, rows: int) -> None:
        last_top = max(0, len(self._rows) - self._height)
        self._top = max(
            0, min(last_top, (last_top if self._pinned is None else self._pinned) + rows)
        )
        self._pinned = self._top if self._top < last_top or self._dragging else None

    def turn(self, pages: int) -> None:
        self.scroll(pages * max(1, self._height - 1))

    def follow(self) -> None:
        self._pinned = None

    def take_place_of(self, old: Page) -> None:
        if old._pinned is not None:
            self.frame(old._height)
            self._pinned = old._pinned * len(self._rows) // max(1, len(old._rows))

    def _selected_part(self, y: int) -> tuple[int, int]:
        (first, start), (last, end) = sorted([self._anchor, self._reach])
        if not first <= y <= last:
            return 0, 0
        return start if y == first else 0, end if y == last else sys.maxsize

    def _highlighted(self, y: int) -> Row:
        margin, spans, _ = self._rows[y]
        start, end = self._selected_part(y)
        if start < end:
            chosen = ("selected", row_text(spans)[start:end])
            spans = [*slice_row(spans, 0, start), chosen, *slice_row(spans, end, sys.maxsize)]
        return [("dim", margin), *spans]

    def selection(self) -> str:
        first, last = sorted([self._anchor[0], self._reach[0]])
        parts = []
        for y, (margin, spans, continues) in enumerate(self._rows[first : last + 1], first):
            if y > first and not continues:
                parts.append("\n" + (margin[1:] if margin.strip() else ""))
            parts.append(row_text(spans)[slice(*self._selected_part(y))])
        return "".join(parts)

    def _index_at(self, y: int, x: int) -> tuple[int, int]:
        y = max(0, min(self._top + y, len(self._rows) - 1))
        return y, len(clip(row_text(self._rows[y].spans), x - len(self._rows[y].margin)))

    def mouse(self, name: str, y: int, x: int, now: float) -> None:
        """y counts from the first row of the page."""
        if name == "press" and self._rows:
            row = self._index_at(y, x)[0]
            doubled = now - self._last_press[0] < DOUBLE_CLICK_S and row == self._last_press[1]
            self._last_press = now, row
            self._anchor = self._reach = self._index_at(y, x)
            self._dragging = not doubled and 0 <= y < self._height
            self._pinned = self._top
            if doubled:
                self._select_line(row)
        elif name == "drag" and self._dragging:
            self.scroll((y >= self._height) - (y < 0))
            y = max(0, min(y, self._height - 1))
            forward = self._index_at(y, x) >= self._anchor
            self._reach = self._index_at(y, x + forward)
        elif name == "release":
            self._dragging = False

    def _select_line(self, row: int) -> None:
        first = last = row
        while self._rows[first].continues:
            first -= 1
        while last + 1 < len(self._rows) and self._rows[last + 1].continues:
            last += 1
        self._anchor, self._reach = (first, 0), (last, sys.maxsize)


class Chooser:
    """Answers one Question."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self._editor = LineEditor(question.prefill)
        self._chosen = 0

    def key(self, event: Event) -> None:
        options = self.question.options
        if event.name == "escape":
            self.question.close(None)
        elif event.name == "enter":
            self.question.close(options[self._chosen] if options else self._editor.text)
        elif not options:
            self._editor.key(event)
        elif event.name in (*ARROWS, "tab"):
            step = -1 if event.name in ("up", "left") else 1
            self._chosen = (self._chosen + step) % len(options)

    def frame(self, columns: int, most: int) -> Overlay:
        options = self.question.options
        answers = self._editor.frame(columns, min(INPUT_ROWS, most - 1))
        if options:
            shown = window(len(options), self._chosen, max(1, most // 2 + 1))
            marks = [("selected", "› ") if i == self._chosen else ("", "  ") for i in shown]
            rows = [
                [(style, mark + one_line(options[i]))] for i, (style, mark) in zip(shown, marks)
            ]
            answers = Overlay(rows, None)
        lines = printable(self.question.title[:SOURCE_LINE_LIMIT]).split("\n")
        title = [row for line in lines for row in wrap([("bold yellow", line)], columns)]
        return stacked(title[: max(0, most - len(answers.rows))], answers, [])


class ChatView:
    def __init__(self, chat: SideChat, display: Display, gate: Gate) -> None:
        self._chat, self._host, self._display, self._gate = chat, chat.host, display, gate
        self.showing = False
        self.news = ""  # for the banner, while hidden
        self._editor = LineEditor()
        self._page = Page(Transcript(), 80)
        self._chooser: Chooser | None = None
        self._history: deque[str] = deque(maxlen=HISTORY_LIMIT)
        self._recalled, self._draft = 0, ""
        self._flash = ""
        self._was_busy = self._overflowed = False
        self._height = 0
        self._introduced = Session()

    @property
    def _key(self) -> str:
        return key_label(self._chat.settings["sideChatKey"])

    @property
    def _talk(self) -> Conversation:
        return self._chat.conversation or self._chat.begin()

    def show(self) -> None:
        talk, session = self._chat.conversation, self._chat.pi.session
        if not self.showing and talk and talk.with_history and not (talk.turns or talk.unsent):
            self._chat.begin()  # nothing was asked, so the fork may as well be fresh
        elif talk and talk.fork and session not in (talk.fork.origin, self._introduced):
            self._introduced = session
            talk.transcript.add("note", "Pi is in another conversation now; /refork follows it.")
        self._page = self._page_at(self._page.columns)
        self.showing, self.news = True, ""

    def hide(self) -> None:
        self.showing = False

    def follow(self) -> None:
        """Catches up with what the chat did by itself."""
        chat = self._chat
        if chat.handed_back:
            self._editor.replace("\n".join(filter(None, [*chat.handed_back, self._editor.text])))
            chat.handed_back = []
        question = next((question for question in chat.questions if not question.closed), None)
        if question is not (self._chooser and self._chooser.question):
            self._chooser = Chooser(question) if question else None
            if question and self.showing and not question.solicited:
                self._gate.shut(self._host.now, DIALOG_GUARD_S)
        if not self.showing and (question or self._was_busy > chat.is_busy):
            self.news = f"side chat {'has a question' if question else 'finished'} · {self._key}"
        self._was_busy = chat.is_busy

    # ---- Commands

    def command(self, text: str) -> None:
        """What follows /btw."""
        word, rest = first_word(text)
        if word == "merge":
            self._merge(rest)
        elif text == "help":
            self.show()
            self._help()
        else:
            self.show()
            self._ask(rest if word == "ask" else text)

    def _ask(self, question: str) -> None:
        if question:
            self._talk.ask(question)
            self._page.follow()

    def _help(self) -> None:
        self._talk.transcript.add("note", CHAT_HELP.format(key=self._key))
        self._page.follow()

    def _merge(self, prompt: str) -> None:
        async def merge() -> None:
            try:
                self._flash = await self._chat.merge(prompt)
            except Refusal as refusal:
                self._flash = f"Not merged: {refusal}"
            if not self.showing:
                self._chat.pi.notify(self._flash)

        if prompt and prompt not in "".join(list(self._history)[-1:]):
            self._history.append(f"/merge {prompt}")
        if not prompt and (self._chat.has_news or self._chat.is_busy):
            self.show()
        self._flash = "the merge waits for this answer" * self._chat.is_busy
        self._host.jobs.start(merge())

    def _switch_mode(self) -> None:
        self._chat.editing = not self._chat.editing

    def _refork(self) -> None:
        self._begin(True, "Forked from the latest main context.")

    def _start_blank(self) -> None:
        self._begin(False, "A blank chat.")

    def _begin(self, with_history: bool, note: str) -> None:
        transcript = self._chat.begin(with_history).transcript
        transcript.add("note", note + " /back returns to the last one." * bool(self._chat.previous))

    def _go_back(self) -> None:
        self._chat.go_back()

    def _export(self) -> None:
        self._flash = f"exported to {os.path.relpath(self._talk.export(), self._chat.pi.cwd)}"

    def _copy(self) -> None:
        async def copy(text: str) -> None:
            self._flash = await copy_text(self._host, self._display, text)

        if text := self._page.selection():
            self._host.jobs.start(copy(text))
        elif self._editor.text and not self._chooser:
            self._take_input()
            self._flash = "cleared; Up brings it back"
        else:
            self._flash = "nothing is selected; Esc stops or closes"

    def _escape(self) -> None:
        if self._chat.is_busy:
            self._talk.stop()
        else:
            self.hide()

    def _take_input(self) -> str:
        text = self._editor.text.strip()
        self._editor.replace("")
        self._recalled = 0
        if text and text not in list(self._history)[-1:]:
            self._history.append(text)
        return text

    def _submit(self) -> None:
        text = self._take_input()
        word, rest = first_word(text)
        if word in ("/btw", "/side", "/lock", "/input-lock"):
            self._chat.pi.run_command(word[1:], rest)
        elif word == "/merge":
            self._merge(rest)
        elif text in self.TYPED:
            self.TYPED[text](self)
        elif re.fullmatch("/[a-z-]+", text):
            self._flash = f"{text} is no command here; see /help"
        else:
            self._ask(text)

    TYPED = {"/edit": _switch_mode, "/refork": _refork, "/new": _start_blank, "/export": _export}
    TYPED.update({"/help": _help, "/back": _go_back, "/hide": hide, "/copy": _copy})
    KEYS = {"ctrl+t": _switch_mode, "alt+r": _refork, "alt+n": _start_blank, "alt+e": _export}
    KEYS.update({"enter": _submit, "escape": _escape, "ctrl+c": _copy, "ctrl+shift+c": _copy})

    # ---- Input

    def key(self, event: Event) -> None:
        self.follow()  # the last key may have answered a question
        self._overflowed &= event.continues
        if self._overflowed:
            return
        self._flash = ""
        try:
            self._act(event)
        except Refusal as refusal:
            self._flash, self._overflowed = str(refusal), True

    def _act(self, event: Event) -> None:
        if event.name in PAGING:
            self._page.turn(-1 if event.name == "pageup" else 1)
        elif event.name in ("shift+up", "shift+down"):
            self._page.scroll(-1 if event.name == "shift+up" else 1)
        elif self._chooser and self.KEYS.get(event.name) is not ChatView._copy:
            if self._chooser.question.solicited or self._gate.admits(event, self._host.now):
                self._chooser.key(event)
            else:
                self._editor.insert(event.text)  # it was meant for the input line
        elif event.name in self.KEYS:
            if not event.repeat:
                self.KEYS[event.name](self)
        elif not self._editor.key(event):
            self._recall(1 if event.name == "up" else -1)

    def _recall(self, step: int) -> None:
        if 0 <= self._recalled + step <= len(self._history):
            self._draft = self._draft if self._recalled else self._editor.text
            self._recalled += step
            self._editor.replace(self._history[-self._recalled] if self._recalled else self._draft)

    def mouse(self, event: Event) -> None:
        if event.name not in ("wheelup", "wheeldown"):
            self._page.mouse(event.name, event.y - 1, event.x, self._host.now)
        elif event.y < self._height:
            self._page.scroll(-WHEEL_ROWS if event.name == "wheelup" else WHEEL_ROWS)

    # ---- Drawing

    def _page_at(self, columns: int) -> Page:
        old, transcript = self._page, self._talk.transcript
        if (old.transcript, old.columns, old.dropped) == (transcript, columns, transcript.dropped):
            return old
        page = Page(transcript, columns)
        if old.transcript is transcript:
            page.take_place_of(old)
        return page

    def frame(self, rows: int, columns: int) -> Overlay:
        height = self._height = overlay_height(rows)
        page = self._page = self._page_at(columns)
        if self._chooser:
            entry = self._chooser.frame(columns, height - 3)
        else:
            entry = self._editor.frame(columns, min(INPUT_ROWS, height - 4))
        body = page.frame(max(0, height - 3 - len(entry.rows)))
        above = [rule(self._title(), columns), *body, rule(self._status(), columns)]
        if height < 4:
            return stacked(above[: height - 1], entry, [])
        return stacked(above, entry, [rule([("dim", self._hint(columns - 6))], columns)])

    def _title(self) -> Row:
        mode = ("bold red", "edit") if self._chat.editing else ("green", "read-only")
        scrolled = f" [↑{self._page.rows_below}]" if self._page.rows_below else ""
        return [("bold", "btw"), ("dim", " · "), mode, ("yellow", scrolled)]

    def _status(self) -> Row:
        talk, reading = self._talk, self._chat.pi.reading() or Reading()
        queued = len(talk.unsent) - 1
        parts = [
            ("bold yellow", f"main agent has a dialog open ({self._key})")
            if reading.dialog is Dialog.ASKED
            else ("", ""),
            ("yellow", self._flash),
            ("yellow", "merge waits for the main agent" * self._chat.merges.waiting),
            ("cyan", one_line(talk.status, 60) + "…" * bool(talk.status)),
            ("cyan", f"{queued} queued" * (queued > 0)),
        ]
        return [span for part in parts if part[1] for span in (("dim", " · "), part)][1:]

    def _hint(self, room: int) -> str:
        if self._page.rows_below:
            return f"↑{self._page.rows_below} · PgDn/Wheel ↓"
        if self._chooser:
            return (
                "↑↓ choose · " * bool(self._chooser.question.options)
                + "Enter answers · Esc cancels"
            )
        escape = "Esc stops" if self._chat.is_busy else "Esc closes"
        longest = f"Enter sends · {escape} · {self._key} hides · Ctrl+T mode · /help"
        return first_that_fits([longest, f"{escape} · /help", "/help"], room)


class ProcessList:
    """Pi shows these lines below its editor. The keys are ours, so they work in WATCH too."""

    ICONS = {"starting": "○", "running": "●"}

    def __init__(self, host: Host, pi: Pi, processes: Processes) -> None:
        self._host, self._pi, self._processes = host, pi, processes
        self._chosen: Managed | None = None
        self._confirming: Event | None = None  # the key that asked
        self._shown: tuple[Link | None, list[str]] = None, []

    @property
    def is_active(self) -> bool:
        self._keep_choice_valid()
        return self._chosen is not None

    @property
    def can_enter(self) -> bool:
        return bool(self._processes.all) and self._pi.alive and self._pi.editor.empty

    def enter(self) -> None:
        self._chosen = self._processes.all[0]

    def leave(self) -> None:
        self._chosen = self._confirming = None

    def key(self, event: Event, begins_burst: bool) -> list[Event]:
        """Gives the keys that were not the list's after all. They end the visit."""
        assert self._chosen
        processes, confirming = self._processes.all, self._confirming
        self._confirming = None
        if confirming and event.text and not begins_burst:  # a word that begins with s
            self.leave()
            return [confirming, event]
        if confirming:
            if event.name == "enter" or event.text in ("y", "Y"):
                self._host.jobs.start(self._stop(self._chosen))
        elif event.name in ("up", "down", "right"):
            step = {"up": -1, "down": 1}.get(event.name, 0)
            self._chosen = processes[
                max(0, min(processes.index(self._chosen) + step, len(processes) - 1))
            ]
        elif event.text == "s" and event.kind is Kind.KEY:
            self._confirming = event
        else:
            self.leave()
            return [] if event.name in ("escape", "left") else [event]
        return []

    async def _stop(self, process: Managed) -> None:
        try:
            await self._processes.stop(process)
        except Refusal as refusal:
            self._pi.notify(str(refusal), "error")

    def _keep_choice_valid(self) -> None:
        if self._chosen and self._chosen not in self._processes.all:
            self.leave()
            if self._processes.all:
                self.enter()

    def follow(self, columns: int) -> None:
        self._keep_choice_valid()
        if not (self._processes.all or self._shown[1]) or not self._pi.is_ready:
            return
        # A line that Pi finds too wide crashes it, and no character is wider than its bytes.
        lines = [
            line.encode(errors="replace")[:columns].decode(errors="ignore")
            for line in self._lines()
        ]
        if (self._pi.link, lines) != self._shown:
            self._shown = self._pi.link, lines
            self._pi.tell("own.showWidget", lines, columns)

    def _lines(self) -> list[str]:
        processes = self._processes.all
        if not processes:
            return []
        heading = f"Processes ({len(processes)}) · → to select"
        if self._chosen:
            heading = "Processes · ↑↓ select · s stop · Esc back"
        if self._chosen and self._confirming:
            heading = f"Stop {self._chosen['label']} and all in its pane? Enter or y stops it"
        lines, label_room = [one_line(heading)], max(len(process["label"]) for process in processes)
        at = processes.index(self._chosen) if self._chosen else 0
        for process in (processes[index] for index in window(len(processes), at, PROCESS_ROWS)):
            icon = self.ICONS.get(process.state, "✗" if process.facts.get("status") else "✓")
            facts = [one_line(process["label"]).ljust(label_room), process.state.ljust(8)]
            facts += [one_line(process[key]) for key in ("pane", "command")]
            lines.append(f"{'›' if process is self._chosen else ' '} {icon} {'  '.join(facts)}")
        return lines


def as_form_text(key: str, value: Any) -> str:
    if SCHEMA[key].check is check_rules:
        return "\n".join(f"{rule['name']} = {rule['label']}" for rule in value)
    if SCHEMA[key].check is check_names:
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def from_form_text(key: str, text: str) -> Any:
    check = SCHEMA[key].check
    if check is check_rules:
        lines = [line.partition("=") for line in text.split("\n") if line.strip()]
        if bad := [name for name, equals, _ in lines if not equals]:
            raise Refusal(f"needs lines of exact_name = label, not {bad[0]!r}")
        return check([{"name": name.strip(), "label": label.strip()} for name, _, label in lines])
    if check is check_names:
        return text.replace(",", " ").split()
    if isinstance(SCHEMA[key].default, str):
        return check(text.strip())
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text  # the check says what it should have been
    return check(value)


class SettingsForm:
    """/herdr-config. Nothing is written until Save and close."""

    SAVE, DISCARD, RESET = "Save and close", "Discard changes", "Reset draft"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.showing = False
        self._items = [*SCHEMA, self.SAVE, self.DISCARD, self.RESET]
        self._start()

    def _start(self) -> None:
        self._draft = dict(self._settings.saved)
        self._chosen = 0
        self._editor: LineEditor | None = None
        self._problem = ""

    def show(self) -> None:
        self._settings.load()
        self._start()
        self._problem = "".join(self._settings.problems[:1])
        self.showing = True

    def _changes(self) -> Message:
        return {
            key: value for key, value in self._draft.items() if value != self._settings.saved[key]
        }

    def key(self, event: Event) -> None:
        item, self._problem = self._items[self._chosen], ""
        try:
            if self._editor:
                self._edit(item, self._editor, event)
            else:
                self._browse(item, event)
        except Refusal as refusal:
            self._problem = f"{item} {refusal}" if self._editor else f"Not saved: {refusal}"

    def mouse(self, event: Event) -> None:
        if event.name in ("wheelup", "wheeldown") and not self._editor:
            self.key(Event(Kind.KEY, b"", event.name.removeprefix("wheel")))

    def _edit(self, key: str, editor: LineEditor, event: Event) -> None:
        if event.name == "enter":
            self._draft[key] = from_form_text(key, editor.text)
        if event.name in ("enter", "escape"):
            self._editor = None
        else:
            editor.key(event)

    def _browse(self, item: str, event: Event) -> None:
        count, name = len(self._items), event.name
        steps = {"up": -1, "down": 1, "shift+tab": -1, "tab": 1}
        jumps = {
            "home": 0,
            "end": count - 1,
            "pageup": self._chosen - 10,
            "pagedown": self._chosen + 10,
        }
        choices = SCHEMA[item].choices if item in SCHEMA else ()
        if name in steps:
            self._chosen = (self._chosen + steps[name]) % count
        elif name in jumps:
            self._chosen = max(0, min(jumps[name], count - 1))
        elif name == "ctrl+s" or (name, item) == ("enter", self.SAVE):
            self._save()
        elif name in INTERRUPTS and self._changes():
            self._chosen, self._problem = (
                self._items.index(self.DISCARD),
                "There are unsaved changes. Enter discards them, and Ctrl+S saves them.",
            )
        elif name in INTERRUPTS or (name, item) == ("enter", self.DISCARD):
            self.showing = False
        elif (name, item) == ("enter", self.RESET):
            self._draft = default_draft()
        elif choices and (name in ("enter", "left", "right") or event.text == " "):
            step = -1 if name == "left" else 1
            self._draft[item] = choices[(choices.index(self._draft[item]) + step) % len(choices)]
        elif name == "enter":
            self._editor = LineEditor(as_form_text(item, self._draft[item]))

    def _save(self) -> None:
        if self._draft["toggleKey"] == self._draft["sideChatKey"]:
            raise Refusal("toggleKey and sideChatKey are the same key")
        if changes := self._changes():
            self._settings.save(changes)
        self.showing = False

    def _item_row(self, index: int) -> Row:
        item, chosen = self._items[index], index == self._chosen
        label = ("selected" if chosen else "", f"{'›' if chosen else ' '} {item} ")
        if item not in SCHEMA:
            return [(label[0] or "bold", f"{label[1]} ")]
        changed = "yellow" if self._draft[item] != self._settings.saved[item] else "cyan"
        value = as_form_text(item, self._draft[item]).replace("\n", "; ")
        return [label, ("", " " * (max(map(len, SCHEMA)) - len(item))), (changed, value[:500])]

    def frame(self, rows: int, columns: int) -> Overlay:
        item = self._items[self._chosen]
        about = ("red", self._problem) if self._problem else ("dim", "")
        if item in SCHEMA and not self._problem:
            about = ("dim", SCHEMA[item].summary)
        hint = "↑↓ choose · Enter changes · Ctrl+S saves · Esc closes"
        entry = Overlay([], None)
        if self._editor:
            entry = self._editor.frame(columns, min(INPUT_ROWS, rows - 4))
            hint = "Enter accepts · Esc cancels"
            hint += " · one exact_name = label a line; Ctrl+J adds one" * (
                SCHEMA[item].check is check_rules
            )
        below = [*wrap([about], columns)[:3], rule([("dim", hint)], columns)]
        room = max(1, rows - 3 - len(entry.rows) - len(below))
        items = list(map(self._item_row, window(len(SCHEMA), self._chosen, room)))
        buttons = map(self._item_row, range(len(SCHEMA), len(self._items)))
        items.append([span for button in buttons for span in button])
        title = rule(
            [("bold", "inputlock settings"), ("dim", f" · {self._settings.path}")], columns
        )
        return stacked([title, *items, rule([], columns)], entry, below)


# ==== Wrapper =====================================================================================
# In: bytes from the agent and the terminal, connections, and the time. Out: bytes for each side.
# It routes among the sections above, and does no waiting of its own.

FIRST_LINE_WAIT_S = 5.0
LOOK_AFTER_S = 0.03  # from output to reading the screen
HINT_S = 2.5
PROMPT_LIMIT = 1024 * 1024  # bytes
ENTER_AFTER_PASTE_S = 0.3  # sooner, and some agents take the Enter for part of the paste
RUN_START_WAIT_S = 30.0
QUEUED_RUN_WAIT_S = 1.5
# What a key does to the length of a draft that we cannot see. Up recalls an entry of history.
DRAFT_CHANGES = {"backspace": -1, "up": 1000, "down": -1000}
DRAFT_CHANGES.update(dict.fromkeys(["enter", "ctrl+c", "ctrl+u"], -sys.maxsize))
LOCK_ARGUMENTS = ("enable", "disable", "status")
PLAIN_KEYS = {bytes([code]) for code in range(0x20, 0x7F)}
PASTE_MODE_OFF = set_mode(PASTE_MODE, False).encode()

Handler = Callable[[Link, Message], Job]


class Relay:
    """Passes bytes both ways and looks at nothing. System runs one, or a subclass."""

    only_typed = False  # the latest input left nothing to refresh

    def __init__(self, size: Size) -> None:
        self.to_terminal = bytearray()
        self.to_agent = bytearray()
        self.agent_size = size

    def from_agent(self, data: bytes) -> None:
        self.to_terminal += data

    def from_terminal(self, data: bytes) -> None:
        self.to_agent += data

    def resize(self, size: Size) -> None:
        self.agent_size = size

    def refresh(self) -> float | None:
        """Called soon after anything has happened. Gives the time by which to call it again."""
        return None

    def enter(self) -> None:
        """The terminal is ours, at the start and after a suspension."""

    def leave(self) -> None:
        """The terminal goes back to the shell."""


class Tee(Relay):
    def __init__(self, size: Size, log: ProcessLog) -> None:
        super().__init__(size)
        self._log = log

    def from_agent(self, data: bytes) -> None:
        super().from_agent(data)
        self._log.feed(data)


class Services:
    """All that works without a terminal: the socket, the bridge, the companion and the reports."""

    def __init__(self, host: Host, settings: Settings, places: Places, pi: Pi | None) -> None:
        self._host, self._settings, self.pi = host, settings, pi
        self.launcher = Launcher(host, places)
        self.reporter = Reporter(host, settings, self.launcher, pi)
        self.companion = pi and Companion(host, settings, places, pi, self.launcher)
        self.handlers: dict[str, Handler] = {"arrived": self.launcher.receive}
        self._backend = self._wanted_backend = ""
        if pi:
            self.handlers["hello"] = pi.serve
            pi.greeters.append(self._greet)
            pi.listeners.append(self.reporter.follow)

    async def serve(self, pipe: Pipe) -> None:
        """A connection's first line says what it is for."""
        link = Link(pipe)
        first = await link.receive(FIRST_LINE_WAIT_S) or {}
        try:
            if text_in(first, "type") not in self.handlers:
                raise Refusal("not a request that inputlock knows")
            await self.handlers[first["type"]](link, first)
        except Refusal as refusal:
            link.reply(first, error=str(refusal))
        link.close()

    async def _greet(self, hello: Message) -> None:
        self.reporter.listen(afresh=True)
        await self.configure()

    async def configure(self) -> None:
        backend = self._settings["process.backend"]
        if backend != self._wanted_backend:
            self._wanted_backend = backend
            self.launcher.panes = await find_panes(self._host, backend)
            self._backend = backend
        await Until(lambda: self._backend == self._wanted_backend)
        if self.companion and self.companion.pi.alive:
            self.reporter.listen()
            self.companion.offer()

    async def report_on_pi(self) -> None:
        """For a Pi with no terminal, where no Wrapper does it."""

        def state() -> tuple[Activity, str, Panes | None]:
            reading = (self.pi and self.pi.reading()) or Reading()
            return reading.activity, self.reporter.label, self.launcher.panes

        while True:
            self.reporter.report("pi", state()[0], State.IDLE)
            await change_in(state)


class Launch(NamedTuple):
    """What the command line asked for."""

    argv: list[str]
    agent: str = ""
    watch: bool = False
    banner: bool = True


class Wrapper(Relay):
    """Gives each key to its one owner, and keeps the lock and the display up to date."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        places: Places,
        launch: Launch,
        display: Display,
        pi: Pi | None,
    ) -> None:
        self.host, self.settings, self.launch, self.display, self.pi = (
            host,
            settings,
            launch,
            display,
            pi,
        )
        self.to_terminal, self.to_agent = display.to_terminal, display.to_agent
        self.agent_size = display.pty_size
        self.line_discipline: Callable[[], tuple[bool, bool]] = lambda: (True, True)
        self.keyboard = Keyboard(self._deliver)
        self.signals = Signals(Agent(launch.agent, settings["agents"]), display.mirror.current)
        self.services = Services(host, settings, places, pi)
        self.views = pi and PiViews(self, places, pi)
        self.reading = Reading()
        self.typed = 0  # about how many characters of a draft the agent holds
        self.is_aside = False  # another inputlock runs under this one
        self.has_ended = False
        self.problems = list(settings.problems)
        self._decoder = InputDecoder()
        self._command_line: CommandLine | None = None
        self._paste_owner: Callable[[Event], None] = self.offer_to_agent
        self._notice, self._notice_until = "", NEVER
        self._needs_the_screen = True
        self._look_at: float | None = None
        # A plain key needs no routing while nothing has happened since the way was seen clear.
        self._clear_at: int | None = None  # in the jobs' steps
        self._configured = 0
        self._enabled = settings["enabled"] or launch.watch
        self._logged: object = None
        self._banner: tuple[object, Row] = None, []
        self.keyboard.lock.enable(self._enabled)
        display.on_report = self._take_report
        self.services.handlers.update(ctl=Control(self).serve, nested=self._step_aside)
        self._configure()

    def _configure(self) -> None:
        settings, lock = self.settings, self.keyboard.lock
        if self._configured:
            self.problems = list(settings.problems)
        self._configured = settings.version
        self._toggle_keys = key_aliases(settings["toggleKey"])
        self.signals.agent = Agent(self.launch.agent, settings["agents"])
        lock.manual = settings["unlockPolicy"] == "manual"
        if self._enabled != (settings["enabled"] or self.launch.watch):
            self._enabled = not self._enabled
            lock.enable(self._enabled)
        self.host.jobs.start(self.services.configure())

    def say(self, notice: str) -> None:
        self._notice, self._notice_until = notice, self.host.now + NOTICE_S

    # ---- What System calls

    def enter(self) -> None:
        self.display.enter(self.host.now)

    def leave(self) -> None:
        self.display.leave()

    async def finish(self) -> None:
        """The agent has ended."""
        self.is_aside = self.has_ended = True
        self.keyboard.lock.enable(False)
        if self.views:
            await self.views.close()
        await self.services.reporter.withdraw()
        # The terminal's answer to us would otherwise land at the shell's prompt.
        await Until(lambda: not self.display.awaits_position(self.host.now), POSITION_WAIT_S)

    def resize(self, size: Size) -> None:
        self.display.resize(size, self.host.now)
        self.agent_size = self.display.pty_size

    def from_agent(self, data: bytes) -> None:
        self.display.feed(data, self.host.now)
        if self._needs_the_screen and self._look_at is None:
            self._look_at, self._clear_at = self.host.now + LOOK_AFTER_S, None

    def from_terminal(self, data: bytes) -> None:
        self.only_typed = data in PLAIN_KEYS and self._clear_at == self.host.jobs.steps
        if self.only_typed:
            self.to_agent += data
            self.keyboard.gate.typed_at = self.host.now
            self.typed += 1
            return
        self._clear_at = None
        events = self._decoder.feed(data, self.host.now)
        if events:
            self.follow(urgently=True)
        for event in events:
            self._route(event)
        self._report()

    def refresh(self) -> float | None:
        now, display, keyboard = self.host.now, self.display, self.keyboard
        if self.settings.version != self._configured:
            self._configure()
        if self._decoder.deadline is not None:
            if len(self.to_agent) >= INPUT_QUEUE_LIMIT // 2:
                self._decoder.postpone(now)
            self.from_terminal(b"")
        self.follow()
        keyboard.tick(now)
        if self._command_line and now >= self._command_line.deadline:
            self._close_command_line(self._command_line, "")
        overlay = self.views.refresh() if self.views else None
        display.force_paste_mode(keyboard.is_locked)
        if display.mirror.deadline is not None and now >= display.mirror.deadline:
            display.mirror.work(now)
        display.draw(self._current_banner(now), overlay, now)
        self._report()
        is_busy = self._command_line or self._look_at or self._decoder.deadline
        is_clear = keyboard.is_open(now) and not (is_busy or (self.views and self.views.has_keys))
        self._clear_at = self.host.jobs.steps if is_clear else None
        ends = [self._notice_until, keyboard.dropped_at + HINT_S, self.signals.deadline or NEVER]
        if self._look_at is not None:
            ends += self._look_at, self._look_at + FRAME_PATIENCE_S
        return earliest(
            *(end for end in ends if end > now),
            self._decoder.deadline,
            keyboard.deadline,
            display.deadline(now),
            display.mirror.deadline,
            self._command_line.deadline if self._command_line else None,
        )

    # ---- The agent's state

    def _take_report(self, sequence: bytes) -> None:
        self._clear_at = None
        if not sequence.startswith(b"\x1b["):
            self.signals.report(sequence)
        elif self.pi and sequence == PASTE_MODE_OFF:
            self.pi.note_handover()

    def follow(self, urgently: bool = False) -> None:
        now = self.host.now
        if self._look_at is not None:
            # Half a frame could lack the marker that the whole one has.
            mid_frame = self.display.modes.private[SYNC_MODE]
            due = self._look_at + FRAME_PATIENCE_S * mid_frame
            if now >= due or (urgently and not mid_frame):
                self._look_at = None
        may_look = self._look_at is None
        reading = self.signals.read(self.pi.reading() if self.pi else None, now, may_look)
        self._needs_the_screen = self.launch.watch or self.signals.reads_the_screen
        if self.launch.watch:
            reading = reading._replace(source="watch", running=True, runs=0)
            if self._wants_password() if may_look else self.reading.dialog is Dialog.ASKED:
                reading = reading._replace(dialog=Dialog.ASKED)
        runs = self.keyboard.lock.runs
        self.reading = Reading() if self.is_aside else reading
        self.keyboard.follow(self.reading, now)
        if self.keyboard.lock.runs != runs:
            self.problems = []

    def _wants_password(self) -> bool:
        echoes, reads_lines = self.line_discipline()
        return not echoes and asks_for_password(self.display.mirror.current(), reads_lines)

    def _report(self) -> None:
        state, reading, reporter = self.keyboard.lock.state, self.reading, self.services.reporter
        summary = state, reading, reporter.label, self.services.launcher.panes, self.is_aside
        if summary != self._logged:
            self._logged = summary
            self.host.log(f"{state.name}; {reading.activity.value}, by {reading.source}")
            if not self.is_aside:
                reporter.report(self.launch.agent, reading.activity, state)

    async def _step_aside(self, link: Link, request: Message) -> None:
        def make_way(aside: bool) -> None:
            self.is_aside = aside
            self.keyboard.lock.enable(self._enabled and not aside)
            self.display.wants_banner = self.launch.banner and not aside
            self.resize(self.display.terminal_size)

        make_way(True)
        await pause(0.02)  # the pty takes its new size first
        link.reply(request)
        await Until(lambda: not link.alive)
        make_way(False)

    # ---- Keys

    def _route(self, event: Event) -> None:
        if event.kind in (Kind.REPLY, Kind.MOUSE):
            if (adapted := self.display.adapt(event)) is None:
                return
            event = adapted
        keyboard, views, now = self.keyboard, self.views, self.host.now
        if event.kind is Kind.REPLY or self.is_aside:
            self.to_agent += event.raw
        elif event.kind is Kind.MOUSE:
            if not (views and views.take_mouse(event)):
                keyboard.offer_mouse(
                    event, now, lambda: bool(views and views.is_output_row(event.y))
                )
        elif event.kind is Kind.RELEASE:
            keyboard.offer_release(event, not (self._command_line or (views and views.overlay)))
        elif event.continues:
            keyboard.gate.typed_at = now
            self._paste_owner(event)
        else:
            keyboard.gate.note_typing(now)
            keyboard.note_press(event, False)
            self._paste_owner = self._owner_of(event)
            self._paste_owner(event)

    def _owner_of(self, event: Event) -> Callable[[Event], None]:
        keyboard = self.keyboard
        if event.name in self._toggle_keys:
            return self._toggle
        if self._command_line:
            return self._to_command_line
        if self.views and (owner := self.views.owner_of(event)):
            return owner
        slash = event.kind is Kind.KEY and event.text.startswith("/")
        if slash and keyboard.is_locked and keyboard.gate.begins_burst:
            names = ["lock", "input-lock", "restore", *(["btw", "side"] if self.views else [])]
            self._command_line, keyboard.dropped_at = CommandLine(names, self.host.now), NEVER
            return self._to_command_line
        return self.offer_to_agent

    def _toggle(self, event: Event) -> None:
        if not event.repeat:
            if self._command_line and " " in self._command_line.text:
                self.keyboard.kept.add_text(self._command_line.text)
            self._command_line = None
            self.keyboard.toggle(self.host.now)

    def offer_to_agent(self, event: Event) -> None:
        harmless = event.name in self.signals.agent.row["passKeys"]
        if self.pi and self.pi.alive:
            editor, may_expand = self.pi.editor, self.settings["allowToolExpandInWatch"]
            harmless |= event.name in PAGING and editor.fullscreen and not editor.completing
            harmless |= may_expand and event.name in self.pi.expand_keys
        self.keyboard.offer(event, self.host.now, harmless)

    def _deliver(self, event: Event) -> None:
        self.to_agent += event.raw
        in_the_editor = self.keyboard.dialog is Dialog.NONE and not self.keyboard.is_locked
        if in_the_editor and event.kind in (Kind.KEY, Kind.PASTE):
            self.typed = max(0, self.typed + DRAFT_CHANGES.get(event.name, len(event.text)))

    def paste(self, text: str) -> None:
        self.to_agent += as_paste(text, self.display.modes.private[PASTE_MODE])

    # ---- Typed commands

    def _to_command_line(self, event: Event) -> None:
        line = self._command_line
        if line is None:  # the rest of a paste that closed it
            self.keyboard.kept.add(event)
        elif not line.take(event, self.host.now):
            self._close_command_line(line, event.name)

    def _close_command_line(self, line: CommandLine, key: str) -> None:
        keyboard, now = self.keyboard, self.host.now
        self._command_line = None
        if key == "enter" and line.command and self._run(*line.command):
            return
        if not keyboard.is_locked:
            keyboard.gate.shut(now, DIALOG_GUARD_S)
        if line.text and key not in INTERRUPTS:
            keyboard.kept.add_text(line.text)
            keyboard.dropped_at = now

    def _run(self, name: str, text: str) -> bool:
        """Says whether it was a command. If not, it may be a sentence that is worth keeping."""
        if name in ("btw", "side") and self.pi:
            return self.pi.run_command(name, text)
        if text and (name == "restore" or text not in LOCK_ARGUMENTS):
            return False
        if news := (self.restore() if name == "restore" else self.lock_command(text)):
            self.say(news)
        return True

    def lock_command(self, text: str) -> str:
        """Gives the news for the user, if the banner does not tell it."""
        lock = self.keyboard.lock
        if text and text not in LOCK_ARGUMENTS:
            return f"Use /lock [{'|'.join(LOCK_ARGUMENTS)}]"
        if text in ("enable", "disable"):
            lock.enable(text == "enable")
        elif not text and lock.state is not State.IDLE:
            self.keyboard.toggle(self.host.now)
            return ""
        key = key_label(self.settings["toggleKey"])
        return (
            f"Input lock is {'enabled' if lock.enabled else 'disabled'}: {lock.state.name} · {key}"
        )

    def restore(self) -> str:
        if self.keyboard.dialog is not Dialog.NONE:
            return "Answer the dialog first"
        text = self.keyboard.kept.take()
        if not text:
            return "No dropped text to restore"
        if self.keyboard.is_locked:
            self.keyboard.toggle(self.host.now)
        self.paste(text)
        self.typed += len(text)
        return ""

    def _current_banner(self, now: float) -> Row:
        keyboard, columns = self.keyboard, self.display.size.columns
        if self._command_line:
            return command_banner(self._command_line.text, columns)
        news = self.views.news if self.views else ""
        if now < self._notice_until:
            news = self._notice
        elif self.problems and not news and keyboard.lock.state is State.IDLE:
            news = "inputlock: " + self.problems[0].replace(
                f"{os.path.dirname(self.settings.path)}/", ""
            )
        hinting = now < keyboard.dropped_at + HINT_S
        key = self.settings["toggleKey"]
        facts = (
            keyboard.lock.state,
            keyboard.dialog,
            bool(keyboard.kept),
            key,
            news,
            hinting,
            columns,
        )
        if facts != self._banner[0]:
            self._banner = (
                facts,
                lock_banner(keyboard, key_label(key), one_line(news), hinting, columns),
            )
        return self._banner[1]


class PiViews:
    """What the Wrapper has only around Pi: the side chat, the form, the list, the commands."""

    def __init__(self, wrapper: Wrapper, places: Places, pi: Pi) -> None:
        self._wrapper, self._host, self._pi = wrapper, wrapper.host, pi
        self._settings, self._display = wrapper.settings, wrapper.display
        self._gate = wrapper.keyboard.gate
        assert wrapper.services.companion
        self._companion = wrapper.services.companion
        self.chat = SideChat(self._host, self._settings, places, pi, wrapper.keyboard)
        self.offspring: Offspring | None = None
        self._chat_view = ChatView(self.chat, self._display, self._gate)
        self._form = SettingsForm(self._settings)
        self._list = ProcessList(self._host, pi, self._companion.processes)
        self.has_keys = self._has_covered = False
        pi.greeters.append(self._greet)
        wrapper.services.handlers.update(hello=self._serve_bridge, merge=self._take_merge)

    @property
    def overlay(self) -> ChatView | SettingsForm | None:
        if self._form.showing:
            return self._form
        return self._chat_view if self._chat_view.showing else None

    @property
    def news(self) -> str:
        if self.overlay and self._wrapper.keyboard.dialog is Dialog.ASKED:
            return "close this view to answer it"
        merge = "merge waits for the agent" * self.chat.merges.waiting
        return " · ".join(filter(None, [self._chat_view.news, merge]))

    async def close(self) -> None:
        self._form.showing = self._chat_view.showing = False
        await self.chat.end()

    def refresh(self) -> Callable[[], Overlay] | None:
        """Gives what draws the overlay, if one shows."""
        rows, columns = self._display.agent_size[:2]
        self._chat_view.follow()
        self._list.follow(columns)
        if self._wrapper.keyboard.dialog is not Dialog.NONE:
            self._list.leave()
        self._watch_owner()
        if self._display.needs_repaint and not self.overlay:
            self._display.needs_repaint = False
            self._pi.tell("tui.requestRender", True)
        return functools.partial(self.overlay.frame, rows, columns) if self.overlay else None

    # ---- Input

    def owner_of(self, event: Event) -> Callable[[Event], None] | None:
        if self._form.showing:
            return self._taking(self._form.key)
        if (
            event.name in key_aliases(self._settings["sideChatKey"])
            and not self._pi.has_handed_over
        ):
            return self._taking(self._switch_chat)
        if self._chat_view.showing:
            return self._taking(self._chat_view.key)
        if self._list.is_active:
            unused = self._list.key(event, self._gate.begins_burst)
            self._watch_owner(guard=not unused)
            for earlier in unused[:-1]:
                self._wrapper.offer_to_agent(earlier)
            return None if unused else lambda _: None
        # Pi tells us of the editor's content a moment after the key that changed it.
        settled = self._gate.begins_burst or not self._wrapper.typed
        free = self._wrapper.keyboard.dialog is Dialog.NONE
        if event.name == "right" and self._list.can_enter and settled and free:
            return self._taking(lambda _: self._list.enter())
        return None

    def _taking(self, view_key: Callable[[Event], None]) -> Callable[[Event], None]:
        def take(event: Event) -> None:
            view_key(event)
            self._watch_owner()

        return take

    def _watch_owner(self, guard: bool = True) -> None:
        has_keys = bool(self.overlay) or self._list.is_active
        self._has_covered |= bool(self.overlay)
        if self.has_keys and not has_keys and guard:
            self._gate.open()
            self._gate.guard_closing(self._host.now)
            if self._wrapper.keyboard.dialog is Dialog.ASKED:
                self._gate.shut(self._host.now, DIALOG_GUARD_S)
        self.has_keys = has_keys

    def _switch_chat(self, event: Event) -> None:
        if event.repeat:
            return
        if self._chat_view.showing:
            self._chat_view.hide()
        elif self._pi.alive or self.chat.conversation:
            self._list.leave()
            self._chat_view.show()
        else:
            self._wrapper.say("The side chat needs Pi's bridge, which is not connected")

    def take_mouse(self, event: Event) -> bool:
        if self.overlay:
            self.overlay.mouse(event)
            return True
        # A report can be on its way when the overlay closes.
        return self._has_covered and not any(map(self._display.modes.private.get, MOUSE_MODES))

    def is_output_row(self, y: int) -> bool:
        """Whether y is above Pi's editor, which lies between the last two rules on the screen."""
        screen = self._display.mirror.current()
        rules = [row for row in range(screen.rows) if screen.line(row, 2) == "──"]
        return len(rules) >= 2 and y < rules[-2] and not self._pi.editor.completing

    # ---- Pi's commands

    async def _serve_bridge(self, link: Link, hello: Message) -> None:
        await (self._pi if hello.get("role") == "main" else self.chat).serve(link, hello)

    async def _greet(self, hello: Message) -> None:
        pi, wrapper = self._pi, self._wrapper

        def telling(action: Callable[[str], str]) -> Callable[[str], Job]:
            async def run(text: str) -> None:
                if news := action(text):
                    pi.notify(news)

            return run

        for name in ("lock", "input-lock"):
            pi.add_command(
                name, "[enable|disable|status]: the input lock", telling(wrapper.lock_command)
            )
        pi.add_command(
            "restore", "Insert the text that the lock dropped", telling(lambda _: wrapper.restore())
        )
        for name in ("btw", "side"):
            pi.add_command(name, "[QUESTION] | merge | pane | help: a side chat", self._btw)
        pi.add_command("herdr-config", "[reset]: inputlock's settings", telling(self._configure))
        if wrapper.problems:
            pi.notify("\n".join(f"inputlock: {problem}" for problem in wrapper.problems), "warning")
        if self.chat.merges.kept_for(pi.session) and not self.chat.merges.waiting:
            pi.notify("A side chat was kept for this conversation. /btw merge delivers it.")

    async def _btw(self, text: str) -> None:
        word, rest = first_word(text)
        self._list.leave()
        if word == "pane":
            await self._companion.open_chat(rest)
        elif (
            word == "merge" and self.offspring and self.offspring.is_side_chat and not self.overlay
        ):
            await self.offspring.merge(rest)
        else:
            self._chat_view.command(text)

    def _configure(self, text: str) -> str:
        if text == "reset":
            backup = self._settings.reset()
            return "The defaults are in force." + f" The old file is {backup}" * bool(backup)
        if text:
            raise Refusal("use it alone, or with reset")
        self._form.show()
        return ""

    async def _take_merge(self, link: Link, request: Message) -> None:
        session = Session(*list_in(request, "session", str)[:2])
        link.reply(request, await self.chat.merges.deliver(session))


class Control:
    """Serves `inputlock ctl`."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper, self._host, self._lock = wrapper, wrapper.host, wrapper.keyboard.lock
        self._sending = Turnstile()
        self._due: tuple[int, float, bool] | None = None  # runs so far; a deadline; queued or not

    async def serve(self, link: Link, request: Message) -> None:
        wrapper, action = self._wrapper, request.get("action")
        wrapper.follow(urgently=True)
        if action == "lock":
            self._lock.hold()
        elif action == "toggle" or (action == "unlock" and self._lock.state is State.WATCH):
            wrapper.keyboard.toggle(self._host.now)
        elif action == "state" and text_in(request, "text") in [a.value for a in Activity]:
            wrapper.signals.hook = Activity(request["text"])
            wrapper.follow(urgently=True)
        elif action == "send":
            await self._send(text_in(request, "text"), link)
        elif action == "wait":
            await self._wait(link)
        elif action not in ("status", "unlock"):
            raise Refusal("not an action that inputlock knows")
        if not wrapper.has_ended:  # the closed connection says so
            link.reply(request, self._status())

    def _status(self) -> Message:
        wrapper, environment = self._wrapper, self._host.environment
        panes = wrapper.services.launcher.panes
        pane = (
            panes.own if panes else environment.get("TMUX_PANE") or environment.get("HERDR_PANE_ID")
        )
        return {
            "id": str(os.getpid()),
            "command": re.sub(r"(--api-key[ =])\S+", r"\1...", " ".join(wrapper.launch.argv)),
            "directory": (wrapper.pi and wrapper.pi.cwd) or environment.get("PWD", ""),
            "state": self._lock.state.value,
            "activity": wrapper.reading.activity.value,
            "source": "nested" if wrapper.is_aside else wrapper.reading.source,
            "agent": wrapper.launch.agent or None,
            "pane": pane,
        }

    def _refuse_a_dialog(self) -> None:
        self._wrapper.follow(urgently=True)
        if self._wrapper.reading.dialog is not Dialog.NONE or self._wrapper.signals.expects_dialog:
            raise Refusal("a dialog is open; answer it first")

    def _is_ready(self) -> bool:
        wrapper = self._wrapper
        if wrapper.pi:
            return wrapper.pi.is_ready and wrapper.pi.alive and not wrapper.pi.compacting
        return wrapper.launch.agent not in AGENTS or wrapper.display.modes.private[PASTE_MODE]

    async def _send(self, text: str, link: Link) -> None:
        wrapper = self._wrapper
        if not text.strip():
            raise Refusal("there is no text to send")
        self._refuse_a_dialog()
        async with self._sending:
            await Until(lambda: not (wrapper.pi and wrapper.pi.alive and wrapper.pi.compacting))
            if not await Until(self._is_ready, RUN_START_WAIT_S):
                raise Refusal("the agent is not ready for a prompt")
            await keyboard_rest(self._host, wrapper.keyboard.gate)
            self._refuse_a_dialog()
            if link.alive:  # else the caller has given up
                runs, queued = self._lock.runs, self._lock.running
                await self._submit(printable(text).strip("\n"))
                self._due = runs, self._host.now + RUN_START_WAIT_S, queued
                # A second prompt that reached Pi before this one's run began would be refused.
                await Until(
                    lambda: queued or not wrapper.pi or self._lock.runs > runs, REPLY_WAIT_S
                )

    async def _submit(self, text: str) -> None:
        wrapper = self._wrapper
        if wrapper.pi:
            await wrapper.pi.send_prompt(text)
            return
        screen, agent = wrapper.display.mirror.current(), wrapper.signals.agent
        shows_draft = not agent.matches("emptyPrompt", screen.line(screen.y, screen.x))
        if wrapper.typed or (agent.row.get("emptyPrompt") and shows_draft):
            raise Refusal("the agent's input holds a draft; submit it, or clear it with Ctrl+U")
        wrapper.paste(text)
        wrapper.keyboard.gate.shut(self._host.now, 2 * ENTER_AFTER_PASTE_S)
        await Until(lambda: not wrapper.to_agent)
        await pause(ENTER_AFTER_PASTE_S)
        self._refuse_a_dialog()
        wrapper.to_agent += b"\r"

    async def _wait(self, link: Link) -> None:
        def has_paused() -> bool:
            return self._wrapper.reading.activity is not Activity.WORKING or not link.alive

        await Until(lambda: not self._sending.is_taken or not link.alive)
        if due := self._due:
            runs, deadline, queued = due
            if queued:  # the agent may look idle between the run and the prompt that it queued
                await Until(has_paused)
                idle = self._wrapper.reading.activity is Activity.IDLE
                deadline = self._host.now + QUEUED_RUN_WAIT_S * idle
            began = await Until(
                lambda: self._lock.runs > runs or not link.alive, deadline - self._host.now
            )
            if link.alive and self._due is due:
                self._due = None
            if not (began or queued):
                raise Refusal(f"no run followed the sent prompt within {RUN_START_WAIT_S:g} s")
        await Until(has_paused)


# ==== System ======================================================================================
# Descriptors, processes, signals and the clock. One loop on select does all the waiting.

READ_SIZE = 64 * 1024
CLIENT_LIMIT = 64
SETTLE_S = 0.003  # from moving bytes to bringing all else up to date
PARTING_WAIT_S = 2.0
PR_SET_CHILD_SUBREAPER = 36
WINDOW_SIZE = struct.Struct("HHHH")
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGTERM)
FORWARDED_SIGNALS = (*ENDING_SIGNALS, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
SOCKET_VARIABLE, TTY_VARIABLE = "INPUTLOCK_SOCKET", "INPUTLOCK_TTY"


class CannotStart(Refusal):
    def __init__(self, program: str, number: int) -> None:
        missing = number == errno.ENOENT
        super().__init__(f"{program}: {'command not found' if missing else os.strerror(number)}")
        self.number, self.status = number, 127 if missing else 126


def exit_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def become(argv: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    if not argv[0]:
        raise FileNotFoundError(errno.ENOENT, "")
    os.execvpe(argv[0], list(argv), environment)


def spawn(argv: Sequence[str], environment: Mapping[str, str], prepare: Callable[[], None]) -> int:
    """Runs prepare in the child, then the program. Gives its pid once it has started."""
    failure, report = os.pipe()
    with open(failure, "rb") as reader:
        with open(report, "wb", buffering=0) as writer:
            pid = os.fork()
            if pid == 0:
                try:
                    signal.set_wakeup_fd(-1)
                    prepare()
                    become(argv, environment)
                except Exception as error:
                    writer.write(b"%d" % (getattr(error, "errno", None) or errno.EINVAL))
                finally:
                    os._exit(127)
        if number := reader.read():
            os.waitpid(pid, 0)
            raise CannotStart(argv[0], int(number))
    return pid


class ErrorStream:
    """A real pipe, with a socket's manners. A git hook cannot open /dev/stderr on a socket."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def recv(self, size: int) -> bytes:
        return os.read(self._descriptor, size)

    def close(self) -> None:
        os.close(self._descriptor)


class Loop:
    """The Host. Each turn waits once, moves bytes for every Pipe, and resumes the jobs."""

    def __init__(self, environment: dict[str, str], log_path: str | None = None) -> None:
        self.environment = environment
        self.now = time.monotonic()
        self.jobs = Jobs(self.log)
        self.signals: list[int] = []  # caught, and not yet acted on
        self.log_path = log_path and os.path.abspath(log_path)
        self.serve: Callable[[Pipe], Job] | None = None
        self._pipes: dict[Any, Pipe] = {}
        self._clients: list[Pipe] = []
        self._processes: dict[int, Process] = {}
        self._listener: socket.socket | None = None
        self._woken, self._waker = socket.socketpair()
        # By number, which select takes sooner than a socket.
        self._own: dict[int, Callable[[], None]] = {self._woken.fileno(): self._wake}
        self._waker.setblocking(False)

    def catch(self, *numbers: int) -> None:
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *numbers):
            signal.signal(number, lambda caught, _: self.signals.append(caught))
            signal.siginterrupt(number, False)

    def log(self, text: str) -> None:
        if self.log_path:
            with contextlib.suppress(OSError), open(self.log_path, "ab") as file:
                file.write(f"{time.strftime('%F %T')} {printable(text)}\n".encode(errors="replace"))

    # ---- Connections

    def attach(self, connection: socket.socket, pipe: Pipe | None = None) -> Pipe:
        connection.setblocking(False)
        self._pipes[connection] = pipe or Pipe()
        return self._pipes[connection]

    def listen(self, path: str) -> None:
        listener = socket.socket(socket.AF_UNIX)
        with refusing(f"cannot listen at {path}"):
            listener.bind(path)
            listener.listen(CLIENT_LIMIT)
        listener.setblocking(False)
        self._listener = listener
        self._own[listener.fileno()] = functools.partial(self._accept, listener)

    def connect(self, path: str) -> Pipe:
        with refusing(f"cannot reach {path}"), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(path)
            return self.attach(connection.dup())

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listener.accept()
            self._clients = [client for client in self._clients if not client.closing]
            if len(self._clients) >= CLIENT_LIMIT:
                # Those that never said what they want must not crowd out one that will.
                next((c for c in self._clients if not c.has_spoken), Pipe()).closing = True
            if self.serve and len(self._clients) < 4 * CLIENT_LIMIT:
                self._clients.append(self.attach(connection))
                self.jobs.start(self.serve(self._clients[-1]))

    def drop_connections(self, lasting_too: bool) -> None:
        for connection, pipe in list(self._pipes.items()):
            if lasting_too or not pipe.lasting:
                self._close(connection)
        if self._listener:
            del self._own[self._listener.fileno()]
            self._listener.close()
            self._listener = None

    def _close(self, connection: socket.socket) -> None:
        self._pipes.pop(connection).ended = True
        connection.close()

    def _send(self, connection: socket.socket, pipe: Pipe) -> None:
        try:
            if pipe.outgoing:
                del pipe.outgoing[: connection.send(pipe.outgoing)]
            if pipe.input_done and not pipe.outgoing:
                pipe.input_done = False
                connection.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            pipe.outgoing.clear()
        if (pipe.closing or pipe.ended) and not pipe.outgoing:
            self._close(connection)

    def _receive(self, connection: socket.socket, pipe: Pipe) -> None:
        try:
            data = connection.recv(4 * READ_SIZE)
        except OSError:
            data = b""
        pipe.incoming += data
        if not data:
            pipe.ended = True
        elif len(pipe.incoming) > LINE_LIMIT:  # nobody reads it; the end is what matters
            del pipe.incoming[: LINE_LIMIT // 2]
            pipe.overflowed = True

    # ---- Processes

    def launch(
        self, argv: Sequence[str], cwd: str | None = None, extra: Mapping[str, str] | None = None
    ) -> Process:
        with refusing(f"cannot start {argv[0]}"):
            stdio, their_stdio = socket.socketpair()
            errors, their_errors = map(ErrorStream, os.pipe())

            def prepare() -> None:
                os.setsid()
                for source, target in (their_stdio, 0), (their_stdio, 1), (their_errors, 2):
                    os.dup2(source.fileno(), target)
                if cwd:
                    os.chdir(cwd)

            process = Process()
            self.attach(stdio, process.stdio)
            self._pipes[errors] = process.errors
            with their_stdio, contextlib.closing(their_errors):
                process.pid = spawn(argv, {**self.environment, **(extra or {})}, prepare)
        self._processes[process.pid] = process
        return process

    def kill(self, process: Process) -> None:
        process.stdio.outgoing.clear()
        process.stdio.closing = process.errors.closing = True
        if process.pid in self._processes:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def abandon_jobs(self) -> None:
        self._processes.clear()  # a git that is removing a worktree must not die with its job
        self.jobs.abandon()

    def _wake(self) -> None:
        self._woken.recv(READ_SIZE)
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if process := self._processes.pop(found[0], None):
                    process.status = exit_status(found[1])

    # ---- Waiting

    def turn(self, readers: list[Any], writers: list[Any], deadline: float | None) -> list[Any]:
        """Gives those of readers that are ready."""
        readers += self._own
        for connection, pipe in tuple(self._pipes.items()) if self._pipes else ():
            if pipe.outgoing or pipe.closing or pipe.ended or pipe.input_done:
                self._send(connection, pipe)
                writers += [connection] * bool(pipe.outgoing)
                deadline = deadline if connection in self._pipes else 0.0  # a job may wait for that
            if not pipe.ended:
                readers.append(connection)
        if self.jobs.deadline is not None and (deadline is None or self.jobs.deadline < deadline):
            deadline = self.jobs.deadline
        timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
        ready: list[Any] = select.select(readers, writers, [], timeout)[0]
        self.now = time.monotonic()
        if len(ready) == 1 and ready[0] not in self._own and ready[0] not in self._pipes:
            if self.jobs.deadline is None or self.now < self.jobs.deadline:
                return ready  # only one of the caller's descriptors: nothing new for the jobs
        for source in ready:
            if source in self._pipes:
                self._receive(source, self._pipes[source])
            elif source in self._own:
                self._own[source]()
        self.jobs.run(self.now)
        return ready

    def run(self, job: Job) -> Any:
        """Turns until the job has finished, and gives its result."""
        outcome: list[Any] = []

        async def capture() -> None:
            try:
                outcome.append(await job)
            except Refusal as refusal:
                outcome.append(refusal)

        self.now = time.monotonic()
        self.jobs.start(capture())
        self.jobs.run(self.now)
        while not outcome:
            self.turn([], [], None)
        if isinstance(outcome[0], Refusal):
            raise outcome[0]
        return outcome[0]


class Terminal:
    """The user's terminal."""

    def __init__(self) -> None:
        self.reader, self.writer = self._reopen(0), self._reopen(1)
        self.modes = termios.tcgetattr(self.reader)
        self._is_raw = False

    @staticmethod
    def _reopen(descriptor: int) -> int:
        """O_NONBLOCK on the descriptor that we were given would be set for the shell too."""
        try:
            return os.open(os.ttyname(descriptor), os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError:  # after su, the device is another user's
            return os.dup(descriptor)

    def size(self) -> Size:
        packed = bytes(WINDOW_SIZE.size)
        with contextlib.suppress(OSError):
            packed = fcntl.ioctl(self.writer, termios.TIOCGWINSZ, packed)
        return Size(*WINDOW_SIZE.unpack(packed))

    def make_raw(self) -> None:
        input_flags, output_flags, control, local, *speeds, characters = self.modes
        # Every byte arrives as typed: no CR to LF, no Ctrl+S, no signals, no echo, no lines.
        input_flags &= ~(termios.ICRNL | termios.INLCR | termios.IGNCR | termios.ISTRIP)
        input_flags &= ~(termios.IXON | termios.BRKINT | termios.PARMRK)
        local &= ~(termios.ECHO | termios.ECHONL | termios.ICANON | termios.ISIG | termios.IEXTEN)
        output_flags &= ~termios.OPOST  # the agent's pty has done that already
        characters = list(characters)
        characters[termios.VMIN], characters[termios.VTIME] = 1, 0
        self._set([input_flags, output_flags, control, local, *speeds, characters])
        self._is_raw = True

    def restore(self) -> None:
        if self._is_raw:  # a job in the background would be stopped for trying
            self._set(self.modes)
        self._is_raw = False

    def _set(self, modes: list[Any]) -> None:
        with contextlib.suppress(termios.error):  # it may have gone
            termios.tcsetattr(self.reader, termios.TCSANOW, modes)


class Child:
    """A command on a pty, under a small session leader.

    A command that led the session itself would be in an orphaned group, where the kernel drops
    SIGTSTP. The leader reports each stop and the exit status over a socket.
    """

    def __init__(self, loop: Loop, terminal: Terminal, size: Size) -> None:
        self._loop = loop
        self.master, self._slave = os.openpty()
        self.tty = os.ttyname(self._slave)
        termios.tcsetattr(self._slave, termios.TCSANOW, terminal.modes)
        os.set_blocking(self.master, False)
        self.size = Size(0, 0)
        self.resize(size)
        self.pid = self.leader = 0
        self.reports = -1
        self.status: int | None = None
        self.stopped_by = 0
        self.is_silent = False  # nothing holds the pty open any more

    def start(self, argv: Sequence[str], environment: Mapping[str, str], folder: str) -> None:
        self._reports, theirs = socket.socketpair()
        self.reports = self._reports.fileno()
        self.leader = os.fork()
        if self.leader == 0:
            try:
                self._reports.close()
                self._lead(argv, environment, theirs)
                remove_folder(folder)  # also when the wrapper was killed
            finally:
                os._exit(0)
        theirs.close()
        os.close(self._slave)
        self.read_report()
        if not self.pid:
            raise CannotStart(argv[0], self.status or errno.EINVAL)

    def _lead(
        self, argv: Sequence[str], environment: Mapping[str, str], reports: socket.socket
    ) -> None:
        def take_the_foreground() -> None:
            os.setpgid(0, 0)
            before = signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(0, os.getpid())
            signal.signal(signal.SIGTTOU, before)

        def tell(kind: bytes, number: int) -> None:
            with contextlib.suppress(OSError):
                reports.sendall(self.REPORT.pack(kind, number))

        signal.set_wakeup_fd(-1)
        self._loop.drop_connections(lasting_too=True)
        os.close(self.master)
        os.setsid()
        fcntl.ioctl(self._slave, termios.TIOCSCTTY, 0)
        for descriptor in filter(os.isatty, (0, 1, 2)):  # a redirected stderr stays so
            os.dup2(self._slave, descriptor)
        try:
            self.pid = spawn(argv, environment, take_the_foreground)
        except CannotStart as failure:
            tell(b"x", failure.number)
            return
        signal.signal(signal.SIGHUP, lambda *_: self.signal(signal.SIGHUP, signal.SIGCONT))
        tell(b"p", self.pid)
        while os.WIFSTOPPED(status := os.waitpid(self.pid, os.WUNTRACED)[1]):
            tell(b"s", os.WSTOPSIG(status))
        self.status = exit_status(status)
        tell(b"x", self.status)
        # On macOS the leader's exit revokes the pty, so it waits until the wrapper has read all.
        with contextlib.suppress(OSError):
            reports.recv(1)

    REPORT = struct.Struct("ci")

    def read_report(self) -> None:
        data = self._reports.recv(self.REPORT.size, socket.MSG_WAITALL)
        kind, number = self.REPORT.unpack(data) if data else (b"x", 128 + signal.SIGHUP)
        if kind == b"p":
            self.pid = number
        elif kind == b"s":
            self.stopped_by = number
        else:
            self.status = number

    def signal(self, *numbers: int) -> None:
        for number in numbers if self.status is None else ():
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    def resize(self, size: Size) -> None:
        self.size = size
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, WINDOW_SIZE.pack(*size))

    def line_discipline(self) -> tuple[bool, bool]:
        """Whether the pty echoes, and whether it reads whole lines."""
        local = termios.tcgetattr(self.master)[3]
        return bool(local & termios.ECHO), bool(local & termios.ICANON)

    def read(self) -> bytes:
        """A pty gives 4 KB at a time. Two reads halve the turns; more would starve the terminal."""
        data = b""
        try:
            data = os.read(self.master, READ_SIZE)
            self.is_silent = not data
            if len(data) >= 512:
                data += os.read(self.master, READ_SIZE)
        except BlockingIOError:
            pass
        except OSError:
            self.is_silent = True
        return data


class Pump:
    """Moves bytes among the terminal, a Relay and a Child, until the child ends."""

    def __init__(self, loop: Loop, terminal: Terminal, child: Child, relay: Relay) -> None:
        self._loop, self._terminal, self._child, self.relay = loop, terminal, child, relay
        self.recover: Callable[[], Relay] | None = None  # gives what to go on with after an error
        self.forwarded: Sequence[int] = FORWARDED_SIGNALS
        self.is_ending = self.terminal_gone = False
        self._deadline: float | None = 0.0
        self._unrelayed = b""

    def run(self, is_done: Callable[[], bool], patience: float | None = None) -> None:
        give_up = None if patience is None else time.monotonic() + patience
        while not is_done() and (give_up is None or time.monotonic() < give_up):
            try:
                self._turn(earliest(self._deadline, give_up) if give_up else self._deadline)
            except Exception:
                if not self.recover:
                    raise
                recover, self.recover = self.recover, None
                self.relay = recover()
                self.relay.from_agent(self._unrelayed)
                self._deadline = None

    def _turn(self, deadline: float | None) -> None:
        relay, child, terminal = self.relay, self._child, self._terminal
        readers: list[Any] = [child.reports] if child.status is None else []
        writers = [child.master] if relay.to_agent else []
        if len(relay.to_terminal) < OUTPUT_QUEUE_LIMIT and not child.is_silent:
            readers.append(child.master)
        if not self.terminal_gone:
            if len(relay.to_agent) < INPUT_QUEUE_LIMIT:
                readers.append(terminal.reader)
            if relay.to_terminal:
                writers.append(terminal.writer)
        # The order matters: no key is judged before the signals that came with it.
        ready = self._loop.turn(readers, writers, deadline)
        if self._loop.signals:
            self._take_signals()
        if child.master in ready:
            self._read_agent()
        if terminal.reader in ready:
            self._read_terminal()
        self._write()
        if child.reports in ready:
            self._take_report()
        # Bytes first: the echo of a key must not wait for our bookkeeping.
        now = self._loop.now
        if relay.only_typed and ready == [terminal.reader]:
            return  # even setting a timer delays the echo
        if ready and (self._deadline is None or now + SETTLE_S < self._deadline):
            self._deadline = now + SETTLE_S
        elif not ready or now >= (self._deadline or 0.0):
            self._refresh()

    def _refresh(self) -> None:
        self._deadline = self.relay.refresh()
        if self._loop.jobs.run(self._loop.now):
            self._deadline = 0.0
        if self.relay.agent_size != self._child.size:
            self._child.resize(self.relay.agent_size)
        self._write()

    def _read_agent(self) -> bool:
        data = self._unrelayed = self._child.read()
        self.relay.from_agent(data)
        self._unrelayed = b""
        return bool(data)

    def _read_terminal(self) -> None:
        try:
            data = os.read(self._terminal.reader, READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.relay.from_terminal(data)
        else:
            self.terminal_gone = True

    def _write(self) -> None:
        to_terminal, to_agent = self.relay.to_terminal, self.relay.to_agent
        if to_terminal:
            if self.terminal_gone or not self._send(self._terminal.writer, to_terminal):
                self.terminal_gone = True
                to_terminal.clear()
        if to_agent:
            self._send(self._child.master, to_agent)
            del to_agent[8 * INPUT_QUEUE_LIMIT :]  # answers to an agent that asks and never reads

    @staticmethod
    def _send(descriptor: int, queue: bytearray) -> bool:
        try:
            del queue[: os.write(descriptor, queue)]
        except BlockingIOError:
            pass
        except OSError:
            queue.clear()
            return False
        return True

    def _take_signals(self) -> None:
        caught = set(self._loop.signals)
        self._loop.signals.clear()
        self._child.signal(*caught.intersection(self.forwarded))
        self.is_ending |= not caught.isdisjoint(ENDING_SIGNALS)
        if signal.SIGCONT in caught:  # a shell resets the modes of a job that was stopped
            self._terminal.make_raw()
        if signal.SIGWINCH in caught:
            self.relay.resize(self._terminal.size())

    def _take_report(self) -> None:
        self._child.read_report()
        for _ in range(64):  # more than a pty holds; a grandchild could write for ever
            if not self._read_agent():
                break
        if self._child.stopped_by:
            self._suspend()

    def take_terminal(self) -> None:
        self._terminal.make_raw()
        self._loop.now = time.monotonic()
        self.relay.enter()

    def give_terminal_back(self) -> None:
        """Safe to run twice. It waits for a slow terminal, unless we have been told to end."""
        try:
            self.relay.leave()
            while self.relay.to_terminal and not self.terminal_gone:
                self._write()
                self.is_ending |= not set(self._loop.signals).isdisjoint(ENDING_SIGNALS)
                is_writable = select.select([], [self._terminal.writer], [], PARTING_WAIT_S)[1]
                if self.is_ending and not is_writable:
                    break
        finally:
            self._terminal.restore()

    def _suspend(self) -> None:
        child, signals = self._child, self._loop.signals
        cause, child.stopped_by = child.stopped_by, 0
        self.give_terminal_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(0, signal.SIGTSTP)  # does nothing where no shell could continue us
        signal.signal(signal.SIGTSTP, handler)
        if not set(signals).isdisjoint(ENDING_SIGNALS):  # `kill %1`: the shell keeps the terminal
            child.signal(*set(signals).intersection(ENDING_SIGNALS), signal.SIGCONT)
            signals.clear()
            self.terminal_gone = True
            return
        self.take_terminal()
        self.relay.resize(self._terminal.size())
        child.resize(self.relay.agent_size)
        if signal.SIGCONT in signals or cause != signal.SIGSTOP:
            child.signal(signal.SIGCONT)


class Fallback(Relay):
    """What is left after an error of ours. It cannot know the agent's modes, so it resets all."""

    def __init__(self, display: Display, notice: str) -> None:
        super().__init__(display.terminal_size)
        self.to_terminal, self.to_agent = display.to_terminal, display.to_agent
        self.agent_size = display.pty_size  # the notice has the last row until the next resize
        with contextlib.suppress(Exception):
            display.release()
        line = clip(one_line(notice), display.size.columns - 1)
        display.write(f"{SAVE}\x1b[{display.size.rows}H\x1b[m\x1b[K{line}{RESTORE}")
        self.to_terminal += display.unsent()

    def leave(self) -> None:
        modes = "".join(set_mode(mode, on) for mode, on in RESTING_MODES.items())
        # Unlike 1049, 1047 leaves the cursor alone where the agent is on the main screen already.
        alternate = "\x1b[<64u" + set_mode(1047, False)
        self.to_terminal += (
            f"{alternate}\x1b[<64u{SAVE}{modes}\x1b[r{RESTORE}{RESTING_PEN}".encode()
        )
        self.to_terminal += b"".join(SWITCHES.values())


def fall_back(loop: Loop, places: Places, display: Display) -> Relay:
    import traceback

    with contextlib.suppress(Refusal):
        loop.log_path = loop.log_path or places.lasting("error.log")
    loop.log(traceback.format_exc())
    loop.abandon_jobs()
    loop.drop_connections(lasting_too=False)
    return Fallback(display, f"inputlock failed; the lock is off. See {loop.log_path}")


def adopt_orphans() -> None:
    """On Linux a daemon then stays our descendant, so that `stop` finds it."""
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def detach(work: Callable[[], object]) -> None:
    """Runs work in a process that is not our child, and holds none of our standard streams."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nothing, descriptor)
            work()
    finally:
        os._exit(0)


# ==== Main ========================================================================================
# The command line, and one function for each way in which inputlock runs.

USAGE = """\
usage: inputlock [OPTION...] [--] COMMAND [ARG...]
       inputlock ctl [--target ID] [--json] ACTION

Runs COMMAND, and locks the keyboard while the agent in it works.
Ctrl+Alt+I unlocks, as does typing /lock and Enter. Around Pi, Alt+W opens a side chat.

  --watch           stay locked for the whole run, for any command
  --agent NAME      which agent COMMAND is: pi, claude, codex, opencode, gemini or your own
  --toggle-key KEY  another key to unlock with, such as f9
  --config FILE     settings, in place of ~/.config/inputlock/config.json
  --no-banner       leave the bottom row to COMMAND
  --log FILE        append states and errors, never keystrokes
  --doctor          show the settings in force, what was found, and each key pressed
  --help, --version

Actions of ctl:
  list                        the running wrappers
  status, lock, unlock, toggle
  state working|blocked|idle  report from an agent's hook
  send TEXT                   submit a prompt past the lock; - reads it from stdin
  wait [--timeout SECONDS]    return once the agent is idle or blocked, and say which
"""
# Whether each option takes a value. --pane is how inputlock starts itself in a new pane.
OPTIONS = {
    **dict.fromkeys(["--watch", "--no-banner", "--doctor", "--help", "-h", "--version"], False),
    **dict.fromkeys(["--agent", "--toggle-key", "--config", "--log", "--pane"], True),
}
CTL_OPTIONS = {"--target": True, "--timeout": True, "--json": False, "--help": False, "-h": False}
CTL_OPERANDS = {"state": 1, "send": 1}
CTL_OPERANDS.update(dict.fromkeys(["list", "status", "lock", "unlock", "toggle", "wait"], 0))
LIST_COLUMNS = ("id", "state", "activity", "pane", "directory", "command")
STATUS_WAIT_S = 2.0


class Exit(enum.IntEnum):
    REFUSED = 1
    USAGE = 2
    NO_TARGET = 3
    TIMED_OUT = 4
    ENDED = 5


class Failure(Refusal):
    def __init__(self, status: Exit, text: str) -> None:
        super().__init__(text)
        self.status = status


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"inputlock: {printable(text)}\n".encode(errors="replace"))


def parse_options(
    arguments: Sequence[str], known: Mapping[str, bool], anywhere: bool = False
) -> tuple[dict[str, str], list[str]]:
    options, operands, words = {}, [], deque(arguments)
    while words and (word := words.popleft()) != "--":
        name, equals, value = word.partition("=")
        if not re.fullmatch(r"--?[\w-]+", name):
            operands.append(word)
            if not anywhere:
                break
        elif name not in known or (equals and not known[name]):
            raise Failure(Exit.USAGE, f"unknown option {word}; see inputlock --help")
        elif known[name] and not (value if equals else words):
            raise Failure(Exit.USAGE, f"{name} needs a value")
        else:
            options[name] = words.popleft() if known[name] and not equals else value
    return options, [*operands, *words]


def users_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # In the C locale Python sets LC_CTYPE for itself, and turns its UTF-8 mode on (PEP 538, 540).
    coerced = sys.flags.utf8_mode and sys.version_info < (3, 15) and "PYTHONUTF8" not in environment
    if coerced and environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        del environment["LC_CTYPE"]
    return environment


class Invocation:
    """One run of a command under inputlock."""

    def __init__(
        self, options: dict[str, str], argv: list[str], environment: dict[str, str], spec: Message
    ) -> None:
        self._options, self._spec = options, spec
        try:
            toggle_key = "--toggle-key" in options and check_hotkey(options["--toggle-key"])
        except Refusal as refusal:
            raise Failure(Exit.USAGE, f"--toggle-key {refusal}") from refusal
        pi_folder = PiCommand(argv).flags.get("--agent-dir") if argv else None
        self.settings = Settings(
            environment, options.get("--config"), toggle_key or None, pi_folder
        )
        rows = self.settings["agents"]
        agent = options.get("--agent") or agent_for("".join(argv[:1]), rows)
        if agent and agent not in {**AGENTS, **rows}:
            names = ", ".join({**AGENTS, **rows})
            raise Failure(Exit.USAGE, f"--agent {agent} is not one of {names}")
        self.launch = Launch(argv, agent, "--watch" in options, "--no-banner" not in options)
        environment.pop("PI_INPUT_LOCK", None)
        self._herdr_agent = environment.pop("HERDR_AGENT", None)
        self.places, self.loop = Places(environment), Loop(environment, options.get("--log"))
        self.pi = Pi(self.loop, PiCommand(argv)) if agent == "pi" else None

    def run(self) -> int:
        pi, environment = self.pi, self.loop.environment
        has_terminal = os.isatty(0) and os.isatty(1)
        if has_terminal and (not pi or (pi.command.runs_an_agent and not pi.command.is_headless)):
            return self._wrap()
        argv = self.launch.argv
        in_panes = "TMUX_PANE" in environment or "HERDR_PANE_ID" in environment
        in_panes = in_panes and self.settings["process.backend"] != "off"
        if pi and pi.command.runs_an_agent and in_panes and BRIDGE_VARIABLE not in environment:
            with contextlib.suppress(Refusal, OSError):
                argv, environment = self._start_sidecar(pi)
        if self._herdr_agent is not None:
            environment = {**environment, "HERDR_AGENT": self._herdr_agent}
        try:
            become(argv, environment)
        except OSError as error:
            raise CannotStart(argv[0], error.errno or errno.EINVAL) from error

    def _open_socket(self, kind: str) -> tuple[list[str], dict[str, str]]:
        """Gives the command and the environment with which the agent reaches it."""
        self.places.claim(kind)
        self.loop.listen(self.places.socket)
        if not self.pi:
            return self.launch.argv, dict(self.loop.environment)
        self.pi.bridge_path = install_bridge(self.places)
        bridge = {BRIDGE_VARIABLE: f"main:{self.places.socket}"}
        return self.pi.command.with_bridge(self.pi.bridge_path), {**self.loop.environment, **bridge}

    def _start_sidecar(self, pi: Pi) -> tuple[list[str], dict[str, str]]:
        """We become Pi, so that its streams, signals and status are its own. A copy serves it."""
        command = self._open_socket("headless")
        watched, lifeline = socket.socketpair()

        def serve() -> None:
            lifeline.close()
            try:
                self.loop.catch()
                services = Services(self.loop, self.settings, self.places, pi)
                self.loop.serve = services.serve
                self.loop.jobs.start(services.report_on_pi())
                pi_exit = self.loop.attach(watched)
                self.loop.run(outlive(pi_exit, services))
            finally:
                remove_folder(self.places.own)

        async def outlive(pi_exit: Pipe, services: Services) -> None:
            await Until(lambda: pi_exit.ended)
            await services.reporter.withdraw()

        detach(serve)
        os.set_inheritable(lifeline.detach(), True)
        return command

    def _announce_to_herdr(self) -> None:
        """Herdr cannot see through a pty, and reads only the environment that we started with."""
        agent, given = self.launch.agent, os.environ
        if agent in AGENTS and given.get("HERDR_ENV") and not given.get("HERDR_AGENT"):
            restart = [sys.executable, os.path.abspath(__file__), *sys.argv[1:]]
            with contextlib.suppress(OSError):
                become(restart, {**users_environment(), "HERDR_AGENT": agent})

    def _displace_outer_wrapper(self) -> None:
        """It stands aside for as long as this connection lasts."""
        environment = self.loop.environment
        with contextlib.suppress(Refusal, OSError, KeyError):
            if environment[TTY_VARIABLE] == os.ttyname(0):
                outer = Link(self.loop.connect(environment[SOCKET_VARIABLE]))
                outer.pipe.lasting = True
                self.loop.run(outer.request("the outer inputlock", STATUS_WAIT_S, type="nested"))

    def _wrap(self) -> int:
        self._announce_to_herdr()
        self._displace_outer_wrapper()
        loop, places = self.loop, self.places
        with contextlib.suppress(OSError):
            loop.environment.setdefault("PWD", os.getcwd())
        try:
            argv, environment = self._open_socket("wrapper")
        except Refusal as refusal:
            self.settings.problems.append(f"{refusal}; ctl and the bridge to Pi are off")
            argv, environment, self.pi = self.launch.argv, dict(loop.environment), None
        try:
            if "fork" in self._spec:  # the wrapper that wrote it may end before we do
                argv += ["--session", take_file(self._spec["fork"], places.scratch(".jsonl"))]
            if self._spec:
                call_back(loop, self._spec)
            return self._run_on_pty(argv, environment)
        finally:
            loop.abandon_jobs()
            remove_folder(places.own)

    def _run_on_pty(self, argv: list[str], environment: dict[str, str]) -> int:
        loop, terminal = self.loop, Terminal()
        try:
            with refusing("--log"):
                open(loop.log_path or os.devnull, "ab").close()
        except Refusal as refusal:
            self.settings.problems.append(f"{refusal}: {loop.log_path}")
        for problem in self.settings.problems:
            warn(problem)
            loop.log(problem)
        loop.catch(*FORWARDED_SIGNALS, signal.SIGWINCH, signal.SIGCONT)
        display = Display(terminal.size(), Painter(environment), self.launch.banner)
        with refusing("cannot open a pty"):
            child = Child(loop, terminal, display.pty_size)
        if self.places.own:
            environment.update({SOCKET_VARIABLE: self.places.socket, TTY_VARIABLE: child.tty})
        child.start(argv, environment, self.places.own)
        pump = Pump(loop, terminal, child, Relay(display.pty_size))
        try:
            self._supervise(pump, child, display)
        finally:
            pump.give_terminal_back()
        return 128 + signal.SIGHUP if child.status is None else child.status

    def _supervise(self, pump: Pump, child: Child, display: Display) -> None:
        loop = self.loop
        recover = functools.partial(fall_back, loop, self.places, display)
        try:
            pump.relay = wrapper = self._assemble(child, display)
            pump.take_terminal()
            pump.recover = recover
        except Exception:
            pump.relay = recover()
            pump.take_terminal()
        pump.run(lambda: child.status is not None or pump.terminal_gone)
        if child.status is None:
            child.signal(signal.SIGHUP, signal.SIGCONT)
            pump.run(lambda: child.status is not None, PARTING_WAIT_S)
        if pump.recover:
            loop.jobs.start(parting := wrapper.finish())
            pump.run(lambda: parting not in loop.jobs, PARTING_WAIT_S)

    def _assemble(self, child: Child, display: Display) -> Wrapper:
        wrapper = Wrapper(self.loop, self.settings, self.places, self.launch, display, self.pi)
        wrapper.line_discipline = child.line_discipline
        self.loop.serve = wrapper.services.serve
        if self.pi and wrapper.views and wrapper.services.companion:
            passed_on = (
                {**self._options, "--config": self.settings.path}
                if "--config" in self._options
                else self._options
            )
            wrapper.services.companion.options = [
                f"{name}={value}" if value else name
                for name, value in passed_on.items()
                if name in ("--config", "--toggle-key", "--no-banner")
            ]
            if self._spec:
                wrapper.views.offspring = Offspring(
                    self.loop, self.pi, wrapper.views.chat.merges, self._spec
                )
        return wrapper


def take_file(source: str, target: str) -> str:
    import shutil

    with refusing(f"cannot move {source}"):
        shutil.move(source, target)
    return target


def call_back(loop: Loop, spec: Message) -> Link:
    owner = Link(loop.connect(spec["owner"]))
    owner.send(type="arrived", spec=spec["path"])
    return owner


def run_pane(path: str) -> int:
    """Does what the wrapper that opened this pane wrote down for it."""
    spec = {**read_document(path, LINE_LIMIT), "path": path}
    environment = {**pane_environment(spec["environment"], users_environment()), "PWD": spec["cwd"]}
    with refusing(spec["cwd"]):
        os.chdir(spec["cwd"])
    if "process" in spec:
        return keep_process(spec, environment)
    return Invocation(*parse_options(spec["argv"], OPTIONS), environment, spec).run()


def keep_process(spec: Message, environment: dict[str, str]) -> int:
    loop, places, terminal = Loop(environment), Places(environment), Terminal()
    plan = spec["process"]
    places.claim("process")
    loop.catch(*FORWARDED_SIGNALS, signal.SIGWINCH)
    loop.listen(places.socket)
    adopt_orphans()
    pane = environment.get("TMUX_PANE" if spec["backend"] == "tmux" else "HERDR_PANE_ID", "")
    keeper = Keeper(loop, {**plan, "pane": pane, "socket": places.socket}, plan["readyRegex"])
    child, relay = Child(loop, terminal, terminal.size()), Tee(terminal.size(), keeper.log)
    script = places.scratch(".sh")
    shell = ["bash"] if plan["shell"] == "bash" else [environment.get("SHELL") or "sh", "-i"]
    try:
        with refusing("cannot write the command"):
            create_file(script, f"{plan['command']}\n".encode(errors="replace"))
        child.start([*shell, script], environment, places.own)
    except Refusal as refusal:
        child.status = 127
        relay.from_agent(f"{one_line(str(refusal))}\r\n".encode(errors="replace"))
    loop.serve = lambda pipe: keeper.serve(Link(pipe))
    pump = Pump(loop, terminal, child, relay)
    pump.forwarded = ()
    try:
        loop.jobs.start(keeper.serve(call_back(loop, spec), is_owner=True))
        pump.take_terminal()

        def must_stop() -> bool:
            return keeper.stopping or pump.is_ending or pump.terminal_gone

        pump.run(lambda: child.status is not None or must_stop())
        keeper.status = child.status
        if not must_stop():
            relay.to_terminal += b"\r\n\x1b[m[exited with status %d]\r\n" % (child.status or 0)
        loop.jobs.run(loop.now)
        pump.run(must_stop)
    finally:
        with contextlib.suppress(Refusal):
            loop.run(keeper.end_tree(spared=child.leader))
        child.signal(signal.SIGKILL)
        remove_folder(places.own)
        terminal.restore()

    async def close_pane() -> None:
        if panes := await find_panes(loop, spec["backend"]):
            await panes.close(panes.own)

    if not (pump.is_ending or pump.terminal_gone):  # else the pane is closing already
        with contextlib.suppress(Refusal):
            loop.run(close_pane())
    return 0


class Controller:
    """`inputlock ctl`."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._loop, self._places = Loop(environment), Places(environment)

    def run(self, arguments: Sequence[str]) -> int:
        options, operands = parse_options(arguments, CTL_OPTIONS, anywhere=True)
        if "--help" in options or "-h" in options:
            print(USAGE, end="")
            return 0
        try:
            action, text, timeout = self._understand(options, operands)
            result = self._loop.run(self._perform(action, text, options.get("--target"), timeout))
        except Refusal as refusal:
            if "--json" in options:
                print(
                    json.dumps({"error": str(refusal), "code": int(getattr(refusal, "status", 1))})
                )
            raise
        if "--json" in options:
            print(json.dumps(result))
        elif action == "list":
            print(self._table(result))
        elif action == "wait":
            print(result["activity"])
        elif action not in ("state", "send"):  # an agent may show a hook's output to its model
            print(result["state"].upper(), result["activity"])
        return 0

    @staticmethod
    def _understand(options: dict[str, str], operands: list[str]) -> tuple[str, str, float | None]:
        action, text = [*operands, "", ""][:2]
        if action not in CTL_OPERANDS:
            raise Failure(Exit.USAGE, f"ctl needs one of {', '.join(sorted(CTL_OPERANDS))}")
        if len(operands) != 1 + CTL_OPERANDS[action]:
            raise Failure(
                Exit.USAGE, f"ctl {action} takes {('no', 'one')[CTL_OPERANDS[action]]} argument"
            )
        if action == "state" and text not in [activity.value for activity in Activity]:
            raise Failure(Exit.USAGE, "ctl state takes working, blocked or idle")
        if not re.fullmatch(r"\d{1,8}(\.\d*)?|\.\d+", options.get("--timeout", "0")):
            raise Failure(Exit.USAGE, "--timeout takes a number of seconds")
        data = sys.stdin.buffer.read(PROMPT_LIMIT + 1) if text == "-" else os.fsencode(text)
        if len(data) > PROMPT_LIMIT:
            raise Refusal(f"a prompt can be {PROMPT_LIMIT // 1024} KB at most")
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Refusal("the prompt is not UTF-8 text") from error
        return action, text, float(options["--timeout"]) if "--timeout" in options else None

    @staticmethod
    def _table(wrappers: list[Message]) -> str:
        rows = [[one_line(text_in(w, key) or "-", 80) for key in LIST_COLUMNS] for w in wrappers]
        rows.insert(0, [key.upper() for key in LIST_COLUMNS])
        widths = [max(map(width, column)) for column in zip(*rows)]
        padded = (
            [cell + " " * (room - width(cell)) for cell, room in zip(row, widths)] for row in rows
        )
        return "\n".join("  ".join(row).rstrip() for row in padded)

    async def survey(self) -> dict[str, Message]:
        """The status of each wrapper, by its socket. One that is suspended cannot give it."""
        found: dict[str, Message | None] = {}

        async def ask(path: str) -> None:
            link = None
            try:
                link = Link(self._loop.connect(path))
                found[path] = await link.request(path, STATUS_WAIT_S, type="ctl", action="status")
            except Refusal:
                number = os.path.dirname(path).rpartition("-")[2]
                silent = {**dict.fromkeys(LIST_COLUMNS), "id": number, "state": "unresponsive"}
                found[path] = (
                    {**silent, "source": None, "agent": None} if link and link.alive else None
                )

        paths = self._places.sockets("wrapper")
        for path in paths:
            self._loop.jobs.start(ask(path))
        await Until(lambda: len(found) == len(paths))
        return {p: status for p in paths if (status := found[p]) and status["source"] != "nested"}

    async def _find(self, target: str | None) -> str:
        if target is None and (inherited := self._loop.environment.get(SOCKET_VARIABLE)):
            return inherited
        for path in self._places.sockets("wrapper"):
            if os.path.dirname(path).endswith(f"/wrapper-{target}"):
                return path
        wrappers = await self.survey()
        paths = [path for path, status in wrappers.items() if target in (None, status["pane"])]
        if len(paths) == 1:
            return paths[0]
        if not wrappers:
            raise Failure(Exit.NO_TARGET, "no wrapper is running")
        problem = "several wrappers match" if paths else f"no wrapper is {target}"
        table = self._table(list(wrappers.values()))
        raise Failure(Exit.NO_TARGET, f"{problem}; choose one with --target ID\n{table}")

    async def _perform(
        self, action: str, text: str, target: str | None, timeout: float | None
    ) -> Any:
        if action == "list":
            return list((await self.survey()).values())
        path = await self._find(target)
        try:
            link = Link(self._loop.connect(path))
        except Refusal as refusal:
            raise Failure(Exit.NO_TARGET, str(refusal)) from refusal
        patience = timeout if timeout is not None or action in ("wait", "send") else REPLY_WAIT_S
        try:
            # Even a timeout of 0 leaves the wrapper time to answer at once.
            patience = patience if patience is None else max(patience, 0.1)
            return await link.request("the wrapper", patience, type="ctl", action=action, text=text)
        except Silence as silence:
            if link.alive:
                raise Failure(Exit.TIMED_OUT, f"timed out after {patience:g} s") from silence
            raise Failure(Exit.ENDED, "the wrapper has ended") from silence


def doctor(invocation: Invocation) -> int:
    import importlib.util
    import shutil

    settings, loop = invocation.settings, invocation.loop
    loop.catch()
    panes = loop.run(find_panes(loop, settings["process.backend"]))
    try:
        sockets = invocation.places.root()
    except Refusal as refusal:
        sockets = str(refusal)
    found = {
        "inputlock": f"{__version__}, on Python {sys.version.split()[0]}",
        "wcwidth": "installed"
        if importlib.util.find_spec("wcwidth")
        else "not installed (optional)",
        "TERM": loop.environment.get("TERM", "not set"),
        "panes": f"{panes.name}, {panes.own}" if panes else "none",
        "sockets": sockets,
        "settings": settings.path + " (no such file)" * (not os.path.exists(settings.path)),
        **{name: shutil.which(name) or "not found" for name in [*AGENTS, "git", "ps"]},
    }
    lines = [f"{name:10} {value}" for name, value in found.items()] + [""]
    for key in SCHEMA:
        origin = f"  ({settings.origins[key]})" if key in settings.origins else ""
        lines.append(f"{key} = {json.dumps(settings[key], ensure_ascii=False)}{origin}")
    problems = settings.problems + Prompts(settings).problems + ProjectLayer(".").problems
    print(
        printable("\n".join([*lines, *(f"PROBLEM: {problem}" for problem in problems)])), flush=True
    )
    if os.isatty(0) and os.isatty(1):
        show_keys(settings)
    return Exit.REFUSED if problems else 0


def show_keys(settings: Settings) -> None:
    terminal, decoder = Terminal(), InputDecoder()
    roles = {
        name: f"  <- {key}"
        for key in ("sideChatKey", "toggleKey")
        for name in key_aliases(settings[key])
    }
    terminal.make_raw()
    try:
        print("\r\nPress keys to see how they arrive. q or Ctrl+C ends.\r", flush=True)
        while True:
            wait = decoder.deadline and max(0.0, decoder.deadline - time.monotonic())
            is_ready = select.select([terminal.reader], [], [], wait)[0]
            data = os.read(terminal.reader, READ_SIZE) if is_ready else b""
            events = decoder.feed(data, time.monotonic())
            if (is_ready and not data) or any(e.text == "q" or e.name == "ctrl+c" for e in events):
                return
            for event in events:
                name = one_line(event.name or event.text, 40)
                print(
                    f"{event.kind.value:8}{name:20}{event.raw[:40]!r}{roles.get(name, '')}\r",
                    flush=True,
                )
    finally:
        terminal.restore()


def dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["ctl"]:
        return Controller(users_environment()).run(arguments[1:])
    options, argv = parse_options(arguments, OPTIONS)
    if "--help" in options or "-h" in options:
        print(USAGE, end="")
    elif "--version" in options:
        print(f"inputlock {__version__}")
    elif "--pane" in options:
        return run_pane(options["--pane"])
    elif "--doctor" in options:
        return doctor(Invocation(options, argv, users_environment(), {}))
    elif argv:
        return Invocation(options, argv, users_environment(), {}).run()
    else:
        raise Failure(
            Exit.USAGE, "name a command to run, such as: inputlock pi. See inputlock --help"
        )
    return 0


def main() -> int:
    try:
        return dispatch(sys.argv[1:])
    except Refusal as refusal:
        warn(str(refusal))
        return int(getattr(refusal, "status", Exit.REFUSED))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
