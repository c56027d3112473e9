"""What terminals send, each with what it means."""

KEYS = {
    b"\x1b\t": "alt+tab",
    b"\x1b[105;7u": "ctrl+alt+i",
    b"\x1b[105;71u": "ctrl+alt+i",
    b"\x1b[105;135:1u": "ctrl+alt+i",
    b"\x1b[27;7;105~": "ctrl+alt+i",
    b"\x1b[1096::105;7u": "ctrl+alt+i",  # a Cyrillic layout
    b"\x1b[99::105;7u": "ctrl+alt+c",  # Dvorak
    b"\x1b[9;3u": "alt+tab",
    b"\x1bw": "alt+w",
    b"\x1bW": "alt+shift+w",
    b"\x14": "ctrl+t",
    b"\x00": "ctrl+space",
    b"\r": "enter",
    b"\n": "ctrl+j",
    b"\x7f": "backspace",
    b"\x1b[13;2u": "shift+enter",
    b"\x1b[57414u": "enter",
    b"\x1b[27u": "escape",
    b"\x1b[99;6u": "ctrl+shift+c",
    b"\x1bOA": "up",
    b"\x1b[1;2B": "shift+down",
    b"\x1b[5~": "pageup",
    b"\x1b[20~": "f9",
    b"\x1b[Z": "shift+tab",
    b"\x1b\xc3\xa9": "alt+é",
}
REPLIES = [
    *(b"\x1b[?1;2c", b"\x1b[>0;276;0c", b"\x1bP!|00\x1b\\", b"\x1b[0n", b"\x1b[?997;1n"),
    *(
        b"\x1b[12;40R",
        b"\x1b[?12;40R",
        b"\x1b[?2026;2$y",
        b"\x1b[4;1$y",
        b"\x1b[?7u",
        b"\x1b[>4;2m",
    ),
    *(b"\x1b]11;rgb:0000/0000/0000\x07", b"\x1b]52;c;aGk=\x1b\\", b"\x1b]ltitle\x1b\\"),
    *(b"\x1bP>|tmux 3.3a\x1b\\", b"\x1bP1+r54\x1b\\", b"\x1b_Gi=1;OK\x1b\\", b"\x1b[?1;0;256S"),
    *(b"\x1b[6;16;8t", b"\x1b[I", b"\x1b[O"),
]
MOUSE = {
    b"\x1b[<0;3;4M": "press",
    b"\x1b[<32;3;4M": "drag",
    b"\x1b[<0;3;4m": "release",
    b"\x1b[<35;3;4M": "move",
    b"\x1b[<2;3;4M": "button",
    b"\x1b[<65;3;4M": "wheeldown",
    b"\x1b[M`#$": "wheelup",
    b"\x1b[M##$": "release",
}
TEXT = {
    "é你🔒".encode(): "é你🔒",
    b"\x1b[97u": "a",
    b"\x1b[47:63;2u": "?",
    b"\x1b[97;65u": "A",
    b"\x1b[32;1:2u": " ",
    b"\x1b[27;2;65~": "A",
}
PASTE = b"\x1b[200~a\r\n\x1b\t\x03\x1b[20 \xe4\xbd\xa0\x1b[201~"
