"""The five rules as properties: a seeded person, a poor link, and an agent that does as it likes.

The judge is a model of the agent's editor. What it submits must be whole sentences, as the person
typed them, and in the end none may be missing. The only exemptions are the rules for strays: the
person never rests for 15 s, and never pastes, straight after a typed letter or digit.
"""

import os
import random
import re

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE, pasted
from harness.world import write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 30))
TURNS = 14
LINK_DELAY_S = 0.12
WORDS = "do not drop the table yes 1 port 8000 build/old /lock /etc @notes 删除 né".split()
ESC = "\x1b[27u"
BACKSPACE = "\x7f"
LEFT = "\x1b[D"
RIGHT = "\x1b[C"
KEY = re.compile(r"(?s)\x1b\[200~.*?\x1b\[201~|\x1b\[(?:27u|C|D)|[^\x1b]")
REPORTS = {"idle": DONE, "working": WORKING, "blocked": WORKING + BLOCKED}


class Editor:
    def __init__(self):
        self.text = ""
        self._cursor = 0

    def take(self, key):
        before, after = self.text[: self._cursor], self.text[self._cursor :]
        if key == LEFT:
            self._cursor = max(0, self._cursor - 1)
        elif key == RIGHT:
            self._cursor = min(len(self.text), self._cursor + 1)
        else:
            typed = re.sub(r"\x1b\[20[01]~", "", key)
            before = before[:-1] if key == BACKSPACE else before + typed
            self.text = before + after
            self._cursor = len(before)


def keys_of_a_word(rng, word):
    way = rng.choice(["typed"] * 5 + ["pasted", "dictated", "corrected", "mended"])
    if way == "pasted":
        return [pasted(word).decode()]
    if way == "dictated":
        return [f"{word} and so on"]
    if way == "corrected":
        return [*word, "x", "x", "q", BACKSPACE, BACKSPACE, BACKSPACE]
    if way == "mended" and len(word) > 2:
        return [word[0], *word[2:], *[LEFT] * len(word[2:]), word[1], *[RIGHT] * len(word[2:])]
    return list(word)


def typed_sentence(rng, name, may_toggle):
    """Each key with the pause that follows it."""
    steps = [(key, 0.09) for key in name]
    for word in rng.choices(WORDS, k=rng.randint(1, 5)):
        steps.append((" ", rng.choice([0.35] * 6 + [3, 16, 70, 600])))
        if may_toggle and rng.random() < 0.15:
            steps.append((TOGGLE, 1.2))
        for key in keys_of_a_word(rng, word):
            steps.append((key, rng.uniform(1, 9) if rng.random() < 0.05 else 0.09))
    return [*steps, (".", 0.2)]


def held(rng, key):
    if rng.random() < 0.7:
        return [(key, 1.2)]
    return [(key, rng.uniform(0.25, 0.95)), *[(key, 0.033)] * rng.randint(2, 30), ("", 1.2)]


class Agent:
    """It keeps a draft, takes any key as part of an answer to a dialog, and checks the rules."""

    def __init__(self, rig):
        self._rig = rig
        self._unread = b""
        self._answer = Editor()
        self._answer_grew_at = float("-inf")
        self.state = "idle"
        self.editor = Editor()
        self.unsent_output = ""
        self.sentences = []  # all that the person has begun
        self.begun_before_the_dialog = 0
        self.arrived = []
        self.answers = 0

    def become(self, state, preamble=""):
        self.state = state
        self._answer = Editor()
        self.begun_before_the_dialog = len(self.sentences)
        self.unsent_output += preamble + REPORTS[state]

    def act_on_a_whim(self, rng):
        # A dialog that closed just after a digit or a first letter would have been answered by it,
        # for all that anyone could tell.
        if self._rig.loop.now > self._answer_grew_at + 1:
            choices = {"idle": ["working"], "working": ["idle", "blocked"]}
            state = rng.choice(choices.get(self.state, ["working", "blocked"]))
            self.become(state, "output\r\n" * rng.choice([0, 0, 200]))

    def hear(self, data):
        self._unread += data
        text = self._unread.decode(errors="replace")
        keys = KEY.findall(text)
        if "".join(keys) == text and "\ufffd" not in text:
            self._unread = b""
            for key in keys:
                self._take(key)

    def _take(self, key):
        if self.state == "blocked":
            self._take_answer(key)
        elif key == ESC:
            assert self._rig.state != "WATCH", "an interrupt reached a locked run"
        elif key == "\r":
            self._note_arrivals(self.editor.text)
            if self.editor.text and self.state == "idle":
                self.become("working")
            self.editor = Editor()
        else:
            self.editor.take(key)

    def _take_answer(self, key):
        if key == ESC:
            self.become("idle")
        elif key == "\r":
            self._note_arrivals(self._answer.text)
            self.answers += 1
            self.become("working")
        else:
            is_new = len(self.sentences) > self.begun_before_the_dialog
            assert is_new, "a dialog got a key of an earlier sentence"
            self._answer.take(key)
            self._answer_grew_at = self._rig.loop.now

    def _note_arrivals(self, text):
        for sentence in re.findall(r"[^\n.]+\.?", text):
            assert sentence in self.sentences, f"{text!r} is not what was typed"
            assert sentence not in self.arrived, f"{sentence!r} arrived twice"
            self.arrived.append(sentence)


class Play:
    def __init__(self, folder, seed, mode):
        write(folder / "inputlock/config.json", {"lockMode": mode})
        self.rng = random.Random(seed)
        self.rig = Rig(folder)
        self.rig.say("\x1b[?2004h")
        self.agent = Agent(self.rig)
        self.cleared = []  # by the person's own Esc, for all we know
        self._whim_at = self.rig.loop.now

    def _exchange(self, keys=b""):
        """As the pump does, it gives the wrapper the agent's output before the keys."""
        while self.agent.unsent_output or keys:
            output, self.agent.unsent_output = self.agent.unsent_output, ""
            self.rig.wrapper.from_agent(output.encode())
            self.agent.hear(self.rig.type(keys))
            keys = b""

    def _pass_time(self, until, is_stalled=False):
        loop = self.rig.loop
        while loop.now < until - 1e-5:
            stop = min(until, self._whim_at)
            if is_stalled:
                loop.now = max(loop.now, stop)
            else:
                self.rig.wait(min(self.rig.wrapper.refresh() or stop, stop) - loop.now)
                self.agent.hear(self.rig.passed())
            if loop.now >= self._whim_at:
                self.agent.act_on_a_whim(self.rng)
                self._whim_at = loop.now + self.rng.expovariate(1 / max(3, (until - loop.now) / 3))
            if not is_stalled:
                self._exchange()

    def _reads(self, steps):
        """Each read's time and bytes, and whether the wrapper stalled before it."""
        rng = self.rng
        now = self.rig.loop.now
        reads = []
        for key, pause in steps:
            data = key.encode()
            # A stall in the middle of a held key would look like a second press.
            stall = rng.uniform(0.3, 3) if key not in ("\r", ESC) and rng.random() < 0.02 else 0
            arrives = now + rng.uniform(0, LINK_DELAY_S) + stall
            cut = rng.randrange(len(data)) if key not in (TOGGLE, "") and rng.random() < 0.2 else 0
            if reads and arrives <= reads[-1][0]:
                reads[-1][1] += data
            elif cut:
                reads += [arrives, data[:cut], False], [arrives + 0.01, data[cut:], False]
            else:
                reads.append([arrives, data, stall and rng.random() < 0.5])
            now += pause
        return [*reads, [max(now, reads[-1][0] + 1.2), b"", False]]

    def act(self, steps, sentence=""):
        for at, data, is_stalled in self._reads(steps):
            self._pass_time(at, is_stalled)
            if sentence and sentence not in self.agent.sentences:
                self.agent.sentences.append(sentence)
            self._exchange(data)

    def type_a_sentence(self, name):
        # With an earlier draft in the row, the toggle asks for that, also in mid-sentence.
        steps = typed_sentence(self.rng, name, may_toggle="›" not in self.rig.banner())
        meant = Editor()
        for key, _ in steps:
            if key != TOGGLE:
                meant.take(key)
        if self.rng.random() < 0.4:
            steps.append((TOGGLE, self.rng.choice([0.1, 1.0])))
        self.act(steps + held(self.rng, "\r"), meant.text)

    def prompt_by_script(self, name):
        prompt = f"{name} run the tests."
        self.act([(pasted(prompt).decode(), 0.3), ("\r", 1.2)], prompt)

    def brush_a_key(self):
        """Anywhere but in WATCH with nothing under way, it would be typing, as it is bare."""
        hint = self.rig.banner()
        is_watching = "WATCH" in hint and (hint.endswith("unlocks") or "not sent" in hint)
        if is_watching and not self.agent.editor.text:
            self.agent.hear(self.rig.type("j"))
            assert not self.agent.editor.text, "a stray key reached a working agent"
            self.act([("", 16)])

    def take_a_turn(self, name):
        kind = self.rng.choice(["sentence"] * 5 + ["script", "stray", "enter", "enter", "escape"])
        self.act([("", self.rng.choice([0.1, 1.0, 2.5, 20.0]))])
        if kind == "sentence":
            self.type_a_sentence(name)
        elif kind == "script":
            self.prompt_by_script(name)
        elif kind == "stray":
            self.brush_a_key()
        elif kind == "enter":
            self.act(held(self.rng, "\r"))
        elif not self.agent.editor.text:
            self.cleared += self.agent.sentences
            self.act(held(self.rng, ESC))

    def send_what_waits(self):
        self._whim_at = float("inf")
        for keys in [TOGGLE, "\r"] * 2:
            self.agent.become("idle")
            self._exchange()
            self.act([("", 2), (keys, 2)])


@pytest.mark.parametrize("mode", ["all", "interrupts"])
def test_the_rules_hold(tmp_path, mode):
    arrived = 0
    answers = 0
    for seed in range(ROUNDS):
        print("seed", seed)
        play = Play(tmp_path, seed, mode)
        for turn in range(TURNS):
            play.take_a_turn(f"s{turn}x")
        play.send_what_waits()
        agent = play.agent
        assert set(agent.sentences) - set(agent.arrived) - set(play.cleared) == set(), "lost"
        arrived += len(agent.arrived)
        answers += agent.answers
    # A wrapper that passed nothing would keep most of the rules above.
    assert arrived > 4 * ROUNDS and answers > ROUNDS / 4
