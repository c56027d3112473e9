"""What programs print, people paste and models answer. Each is the same in every run."""

import random
import re

import inputlock
from harness.recordings import FOLDER, recording

STATUS_REPORT = rb"\x1b\]7501;[^\x07\x1b]*(\x07|\x1b\\)"
WORDS = "error warning compiling the src/main.rs of a finished in 0.42s target".split()


def plain():
    rng = random.Random(1)
    lines = (" ".join(rng.choices(WORDS, k=rng.randint(3, 12))) for _ in range(20_000))
    return "".join(f"{line}\r\n" for line in lines).encode()


def cursor_addressed():
    rng = random.Random(1)

    def word():
        place = f"\x1b[{rng.randint(1, 28)};{rng.randint(1, 80)}H"
        colour = f"\x1b[38;5;{rng.randrange(256)}m"
        return f"{place}{colour}{'x' * rng.randint(4, 19)}\x1b[0m"

    return "".join(word() for _ in range(40_000)).encode()


def recorded():
    """The six recordings, less the start-up of each, whose queries nobody here would answer."""
    names = sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.json.gz"))
    data = b"".join(data for name in names for _, data in recording(name)[1:])
    without_queries = re.sub(inputlock.URGENT, b"", data)
    return re.sub(STATUS_REPORT, b"", without_queries)


OUTPUTS = {"plain": plain, "cursor-addressed": cursor_addressed, "recorded": recorded}


def repeated(sample, size):
    """Whole copies of the sample, of about this size in all."""
    return sample * max(1, size // len(sample))


def as_paste(text):
    return f"\x1b[200~{text}\x1b[201~".encode()


def odd_markdown():
    """Ten pieces of 100 KB. Each is hard on a renderer that searches ahead, or measures."""
    wide_table = "|a" * 400 + "|\n" + "|-" * 400 + "|\n" + ("|b" * 400 + "|\n") * 20 + "\n"
    nested_list = "".join(f"{'  ' * depth}- item\n" for depth in range(100))
    samples = [
        "*",
        "**a _b ~~c ",
        "[",
        "[a](",
        "` `` ``` ",
        "> ",
        "\n",
        "e\u0301\u0302你🔒",
        wide_table,
        nested_list,
    ]
    return [sample * (100_000 // len(sample.encode())) + "\n\n" for sample in samples]
