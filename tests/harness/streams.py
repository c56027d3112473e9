"""Random output of a program, made to fit a small screen."""

ROWS = 12
COLUMNS = 24
WORDS = ["a", "word ", "a longer run of text ", "é", "─│", "x" * COLUMNS]
WIDE = ["你", "好世界", "e\u0301", "🔒"]
STYLES = ["", "0", "1", "7", "22", "4", "24", "31", "42", "39;49", "38;5;200", "48;2;1;2;3"]


def random_stream(rng, wide):
    """tmux 3.3 leaves half of a wide character behind in edits, so the two are tried apart."""

    def number():
        return rng.choice(["", 1, 2, 3, 5, 11, 30])

    makers = [
        *[lambda: rng.choice(WORDS + WIDE * wide)] * 6,
        lambda: rng.choice(["\r\n", "\r\n", "\x1bE"]),
        lambda: f"\x1b[{rng.choice(STYLES)}m",
        lambda: f"\x1b[{rng.randint(1, 5)};{rng.randint(6, ROWS)}r\x1b[2K",
        lambda: f"\x1b[{number()}H\x1b[2K",
        lambda: f"\r\x1b[{number()}{rng.choice('ST')}\x1b[2K",
        lambda: "\r\x1bM\x1b[K",
    ]
    edits = [
        lambda: f"\x1b[{number()};{number()}H",
        lambda: f"\x1b[{number()}{rng.choice('ABCDEFGdXP')}",
        lambda: f"\x1b[r\x1b[{number()}H\x1b[{number()}{rng.choice('LM')}",
        lambda: f"\r\x1b[{rng.randint(1, 5)}@",
        lambda: f"\x1b[{rng.choice(['', 1, 2])}{rng.choice('KKJ')}",
        lambda: rng.choice(
            ["\n", "\r", "\t", "\x1bD", "\x1b7", "\x1b8", "x\b", "\x1b[Z", "\rx\x1b[3b"]
        ),
        lambda: rng.choice(["", "\x1b[r"]) + "\x1b[H",
    ]
    if wide:  # and it blanks nothing that a wrap writes over
        makers = makers[:8] + [lambda: f"\x1b[2J\x1b[{rng.randint(1, 5)};{rng.randint(6, ROWS)}r"]
    return "".join(rng.choice(makers + edits * (not wide))() for _ in range(150)).encode()
