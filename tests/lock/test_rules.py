"""The five rules as properties: a seeded person, a poor link, and an agent that does as it likes.

Each sentence is made of characters that no other has, so that every byte can be traced.
"""

import heapq
import itertools
import os
import random
import re

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE
from harness.world import write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 30))
SENTENCES = 12
LETTERS_EACH = 40
FIRST_LETTER = 0x4E00
LINK_DELAY_S = 0.12


class Sentence:
    def __init__(self, number, rng):
        first = FIRST_LETTER + number * LETTERS_EACH
        self.text = "".join(map(chr, range(first, first + rng.randint(2, 25))))
        self.is_pasted = rng.random() < 0.15
        self.begun_at = None
        self.begun_locked = False
        self.was_let_in = False
        self.went_to_a_dialog = False


def person(rng, sentences):
    """Each key, as its time, its bytes and the sentence that it belongs to."""
    now = 0.0
    for sentence in sentences:
        now += rng.choice([0.4, 1.0, 2.5, 20.0])
        if rng.random() < 0.3:
            yield now, TOGGLE, None
            now += 0.5
        keys = [f"\x1b[200~{sentence.text}\x1b[201~"] if sentence.is_pasted else sentence.text
        for key in keys:
            yield now, key, sentence
            now += rng.uniform(1, 10) if rng.random() < 0.08 else rng.choice([0.09, 0.09, 0.35])
        if rng.random() < 0.2:
            yield now, TOGGLE, None
            now += rng.choice([0.1, 1.0])
        ending = rng.choice(["\r", "\r", "\r", "\x1b[27u"])
        yield now, ending, sentence
        if rng.random() < 0.3:
            now += rng.uniform(0.25, 0.95)
            for _ in range(rng.randint(1, 30)):
                yield now, ending, sentence
                now += 0.033
        now += 1.2


def over_a_link(rng, keys):
    """Each read, as its time and its bytes with the sentence of each. Keys bunch, and split."""
    reads = []
    for at, key, sentence in keys:
        data = [(byte, sentence) for byte in key.encode()]
        arrives = at + rng.uniform(0, LINK_DELAY_S)
        if reads and arrives <= reads[-1][0]:
            reads[-1][1].extend(data)
            continue
        cut = rng.randrange(len(data)) if key != TOGGLE and rng.random() < 0.2 else 0
        if cut:
            reads.append((arrives, data[:cut]))
        reads.append((arrives + 0.01 if cut else arrives, data[cut:]))
    return reads


class Agent:
    """It keeps a draft and takes any key as the answer to a dialog, and checks the rules."""

    def __init__(self, rig, sentences, locks_all):
        self._rig = rig
        self._sentences = sentences
        self._locks_all = locks_all
        self.state = "idle"
        self._dialog_since = None
        self._first_letter_at = float("-inf")
        self._letter_at = float("-inf")
        self._draft = ""
        self._unread = b""
        self.submitted = []
        self.answers = 0

    def become(self, state):
        self.state = state
        if state == "blocked":
            self._dialog_since = self._rig.loop.now
        self._rig.say({"idle": DONE, "working": WORKING, "blocked": WORKING + BLOCKED}[state])

    @property
    def is_mid_sentence(self):
        """Text that the toggle inserted has no Enter yet, so what is typed next continues it."""
        return self._rig.loop.now < self._letter_at + 15

    def act_on_a_whim(self, rng):
        # A dialog that closed just after one letter would have been answered by it, for all
        # that anyone could tell.
        if self._rig.loop.now > self._first_letter_at + 1:
            choices = {"idle": ["working"], "working": ["idle", "blocked"]}
            self.become(rng.choice(choices.get(self.state, ["working", "blocked"])))

    def _sentence_of(self, letter):
        return self._sentences[(ord(letter) - FIRST_LETTER) // LETTERS_EACH]

    def hear(self, data, typing):
        """typing is the sentence that the person's latest key belonged to."""
        self._unread += data
        whole = re.sub(rb"\x1b\[20[01]~", b"", self._unread)
        try:
            keys = re.findall(r"\x1b\[27u|[^\x1b]", whole.decode())
        except UnicodeDecodeError:
            return
        if "".join(keys) == whole.decode():
            self._unread = b""
            for key in keys:
                self._take(key, self._sentence_of(key) if key >= "\u4e00" else typing)

    def _take(self, key, sentence):
        is_letter = key >= "\u4e00"
        self._letter_at = self._rig.loop.now if is_letter else float("-inf")
        if self.state == "blocked":
            assert sentence.begun_at >= self._dialog_since, "a dialog got an earlier sentence's key"
            if not is_letter:
                self.answers += 1
                self.become("working")
            elif not sentence.went_to_a_dialog:
                sentence.went_to_a_dialog = True
                self._first_letter_at = self._rig.loop.now
        elif is_letter:
            is_shut = self._rig.state == "WATCH" and self._locks_all
            is_stray = is_shut and sentence.begun_locked and not sentence.was_let_in
            assert not is_stray, "a sentence begun in WATCH arrived while the lock was shut"
            sentence.was_let_in = True
            self._draft += key
        elif key == "\r":
            self._submit()
        else:
            assert self._rig.state != "WATCH", "an interrupt reached a locked run"

    def _submit(self):
        for sentence in {self._sentence_of(letter) for letter in self._draft}:
            assert sentence.text in self._draft, "a part of a sentence was submitted"
            self.submitted.append(sentence)
        if self._draft and self.state == "idle":
            self.become("working")
        self._draft = ""


def play(folder, seed, mode):
    rng = random.Random(seed)
    write(folder / "inputlock/config.json", {"lockMode": mode})
    rig = Rig(folder)
    rig.say("\x1b[?2004h")
    start = rig.loop.now
    sentences = [Sentence(number, rng) for number in range(SENTENCES)]
    agent = Agent(rig, sentences, locks_all=mode == "all")
    reads = over_a_link(rng, person(rng, sentences))
    whims = itertools.takewhile(
        lambda at: at < reads[-1][0],
        itertools.accumulate(rng.expovariate(1 / 4) for _ in itertools.count()),
    )
    typing = None
    for at, read in heapq.merge(reads, ((at, None) for at in whims), key=lambda step: step[0]):
        while rig.loop.now < start + at - 1e-5:
            deadline = rig.wrapper.refresh()
            rig.wait(min(deadline or float("inf"), start + at) - rig.loop.now)
            agent.hear(rig.passed(), typing)
        if read is None:
            agent.act_on_a_whim(rng)
            agent.hear(rig.passed(), typing)
            continue
        for _, sentence in read:
            if sentence and sentence.begun_at is None:
                sentence.begun_at = rig.loop.now
                has_toggle = TOGGLE.encode() in bytes(byte for byte, _ in read)
                sentence.begun_locked = rig.state == "WATCH" and not (
                    has_toggle or agent.is_mid_sentence
                )
            typing = sentence or typing
        agent.hear(rig.type(bytes(byte for byte, _ in read)), typing)
    return agent


@pytest.mark.parametrize("mode", ["all", "interrupts"])
def test_the_rules_hold(tmp_path, mode):
    submitted = 0
    answers = 0
    for seed in range(ROUNDS):
        print("seed", seed)
        agent = play(tmp_path, seed, mode)
        submitted += len(agent.submitted)
        answers += agent.answers
    # A wrapper that passed nothing would keep every rule above.
    assert submitted > 2 * ROUNDS and answers > ROUNDS / 4
