"""Makes the README's animation, docs/demo.gif, from real Pi in tmux with a scripted model.

It needs Pillow and two fonts, which the tests do not. From the project's root, on Debian:

    sudo apt-get install fonts-dejavu-core fonts-noto-color-emoji
    tests/run --setup
    python3 -m venv /tmp/pictures
    /tmp/pictures/bin/pip install pillow -r tests/requirements.txt
    PYTHONPATH=.:tests /tmp/pictures/bin/python tests/pictures/make.py

Each frame is a capture of the pane. Only the caption below it, and how long it stays, are added.
"""

import os
from functools import cache
from typing import NamedTuple

import pyte
from PIL import Image, ImageDraw, ImageFont

from harness import PROJECT, TOOLS, hands_off
from harness.model import Call
from harness.pi import ALT_W, TITLE
from harness.world import World, write

ROWS, COLUMNS = 23, 84
FONT_PX, CELL_WIDTH, CELL_HEIGHT = 15, 9, 18
MARGIN, CAPTION_HEIGHT = 12, 40
EMOJI_PX = 109  # Noto's emoji are bitmaps of this one size.
FIRST_EMOJI = "\U0001f300"
FOREGROUND, BACKGROUND, CAPTION_BACKGROUND = "#d8dee4", "#14171c", "#f0e6c8"
# These are pyte's names, in which "brown" is yellow.
COLOURS = {
    "black": BACKGROUND,
    "red": "#f47067",
    "green": "#57ab5a",
    "brown": "#e3b341",
    "blue": "#539bf5",
    "magenta": "#b083f0",
    "cyan": "#39c5cf",
    "white": FOREGROUND,
}
ESC = "\x1b"

TASK = "Move the orders to the new schema"
QUESTION = "is the old table kept?"
ANSWER = "Yes. `migrate.sh` only copies rows, so `orders` stays as it is."
# record() feeds this script through a pipe, so the frames show the same batches every time.
MIGRATION = """#!/bin/sh
exec 3< ../batches
while read -r batch <&3; do echo "orders -> orders_v2: batch $batch copied"; done
"""


class Frame(NamedTuple):
    rows: list  # as tmux prints them, with their styles
    caption: str
    seconds: float


class Recorder:
    """Types into a pane, and keeps what the pane shows."""

    def __init__(self, pane):
        self.pane = pane
        self.caption = ""
        self.frames = []

    def keep(self, seconds):
        hands_off(0.15)  # A program can draw one change in several writes.
        capture = self.pane.tmux("capture-pane", "-p", "-e", "-N", "-t", self.pane.id)
        self.frames.append(Frame(capture.split("\n")[:ROWS], self.caption, seconds))

    def type(self, text):
        for start in range(0, len(text), 3):
            self.pane.send(text[start : start + 3])
            self.pane.shows(text[: start + 3].strip())
            self.keep(0.12)


def record(world):
    project = world.home / "shop"  # Pi shows it as ~/shop.
    write(project / "migrate.sh", MIGRATION).chmod(0o755)
    os.mkfifo(world.home / "batches")
    world.env["COLORTERM"] = "truecolor"
    world.set_up_pi(model={"id": "scripted"}, defaultModel="scripted", theme="dark")
    migrate = Call("bash", {"command": "./migrate.sh"})
    world.model.on(TASK, migrate, "All the orders are in the new schema.")
    world.model.on(QUESTION, Call("read", {"path": "migrate.sh"}), ANSWER)

    pane = world.pi(cwd=project, rows=ROWS, columns=COLUMNS)
    recorder = Recorder(pane)
    pane.submit(TASK)
    pane.banner_shows("WATCH")
    pane.shows("./migrate.sh")
    numbers = iter(range(1, 100))

    with open(world.home / "batches", "w") as batches:

        def work(steps, is_visible=True):
            for _ in range(steps):
                number = next(numbers)
                print(number, file=batches, flush=True)
                if is_visible:
                    pane.shows(f"batch {number} copied")
                recorder.keep(0.8)

        recorder.caption = "Pi is working, so the keyboard is locked."
        work(3)

        recorder.caption = "You hit Esc by accident. It is dropped, and the run goes on."
        pane.press(ESC)
        pane.banner_shows("Esc ignored")
        work(2)
        recorder.keep(2)

        recorder.caption = "Alt+W asks a question on the side."
        pane.send(ALT_W)
        pane.shows(TITLE)
        recorder.keep(1.2)
        recorder.type(QUESTION)
        pane.send("\r")
        pane.shows("stays as it is", "Esc closes")
        work(2, is_visible=False)
        recorder.keep(2)

        recorder.caption = "Esc closes the chat. The run was never disturbed."
        pane.press(ESC)
        pane.lacks(TITLE)
        work(3)

    recorder.caption = "The run ends, and the lock opens."
    pane.shows("All the orders")
    pane.unlocks()
    recorder.keep(3)
    return recorder.frames


@cache
def font(name, size=FONT_PX):
    return ImageFont.truetype(f"{name}.ttf", size)


def colour(name, default):
    if name == "default":
        return default
    return COLOURS.get(name.removeprefix("bright"), f"#{name}")


def draw_emoji(image, char, left, top):
    emoji_font = font("NotoColorEmoji", EMOJI_PX)
    large = Image.new("RGBA", emoji_font.getbbox(char)[2:])
    ImageDraw.Draw(large).text((0, 0), char, font=emoji_font, embedded_color=True)
    small = large.resize((2 * CELL_WIDTH, CELL_HEIGHT - 1), Image.LANCZOS)
    image.paste(small, (left, top), small)


def cells(frame):
    """Yields the position, the cell and its two colours, for the whole screen."""
    screen = pyte.Screen(COLUMNS, ROWS)
    pyte.Stream(screen).feed("\r\n".join(frame.rows))
    for row in range(ROWS):
        for column in range(COLUMNS):
            cell = screen.buffer[row][column]
            ink, paper = colour(cell.fg, FOREGROUND), colour(cell.bg, BACKGROUND)
            if cell.reverse:
                ink, paper = paper, ink
            yield MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT, cell, ink, paper


def draw(frame):
    width = COLUMNS * CELL_WIDTH + 2 * MARGIN
    height = ROWS * CELL_HEIGHT + 2 * MARGIN
    image = Image.new("RGB", (width, height + CAPTION_HEIGHT), BACKGROUND)
    pen = ImageDraw.Draw(image)
    screen = list(cells(frame))
    # The backgrounds go first, because a wide character reaches into the next cell.
    for left, top, _, _, paper in screen:
        pen.rectangle((left, top, left + CELL_WIDTH - 1, top + CELL_HEIGHT - 1), paper)
    for left, top, cell, ink, _ in screen:
        if cell.data >= FIRST_EMOJI:
            draw_emoji(image, cell.data, left, top)
            continue
        name = "DejaVuSansMono-Bold" if cell.bold else "DejaVuSansMono"
        if "\u2800" <= cell.data <= "\u28ff":
            name = "DejaVuSans"  # The monospaced font has no Braille, of which spinners are made.
        pen.text((left, top), cell.data, ink, font(name))
    pen.rectangle((0, height, width, image.height), CAPTION_BACKGROUND)
    centre = width / 2, height + CAPTION_HEIGHT / 2
    pen.text(centre, frame.caption, BACKGROUND, font("DejaVuSans-Bold", 17), anchor="mm")
    return image


def save(frames, path):
    """With one palette for all the frames, the GIF stores only what changes between them."""
    images = [draw(frame) for frame in frames]
    width, height = images[0].size
    strip = Image.new("RGB", (width, height * len(images)))
    for index, image in enumerate(images):
        strip.paste(image, (0, index * height))
    palette = strip.quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    durations = [round(frame.seconds * 1000) for frame in frames]
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


def main():
    os.environ["PATH"] = os.pathsep.join([str(TOOLS / "conda/bin"), *os.get_exec_path()])
    with World() as world:
        frames = record(world)
    for frame in frames:
        screen = "\n".join(frame.rows)
        assert world.root.name not in screen, f"a frame shows a temporary path:\n{screen}"
    path = PROJECT / "docs/demo.gif"
    save(frames, path)
    print(f"{path.name}: {len(frames)} frames, {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main()
