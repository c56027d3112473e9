"""The five rules as properties: a seeded person, a poor link, and an agent that does as it likes.

The person types sentences and prompts, and has accidents while the lock is shut: a brushed key, or
a command that was meant for another pane. The judge is a model of the agent, and demands that:

- nothing typed at the shut lock reaches it, unless the person has used the toggle or /restore;
- a prompt arrives alone and whole, at its first Enter;
- any other sentence arrives whole, or the toggle or /restore brings it back whole;
- no key answers a dialog that opened after its sentence began.

The first demand has no exemption. The others yield to the three limits of docs/lock.md, which are
marked "Limit" below. Also, what the lock cuts off from a sentence in the agent's editor is an
ordinary line, so those two halves need only fit if the sentence has no pause and no correction.
"""

import os
import random
import re
from typing import NamedTuple

import pytest

from harness.puppet import BLOCKED, DONE, WORKING
from harness.rig import Rig
from harness.terminals import TOGGLE, pasted
from harness.world import write

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 30))
TURNS = 14
LINK_DELAY_S = 0.12
# These two are a little short of 2 s and 60 s, since a key can arrive in two reads.
PAUSE_S = 1.95
SEAM_LASTS_S = 59.9
WORDS = "do not drop the table yes 1 port 8000 build/old /lock /etc @notes 删除 né".split()
# Only accidents have capitals or a "!", so the judge knows them wherever they turn up.
ACCIDENTAL = re.compile("[A-Z!]")
STRAYS = [["J"], ["!"], [*"ASDF"], ["J"] * 12, [pasted("GHP_TOKEN").decode()]]
COMMANDS = [[*"GIT RESET --HARD\r"], [*"LS\r"], [pasted("RM -RF BUILD").decode(), "\r"]]
HELLO_WORLD = [*"HELLO WORLD"]
UNFINISHED = [HELLO_WORLD, HELLO_WORLD, [*"GIT ADD ."], [*"CD "]]
ESC = "\x1b[27u"
BACKSPACE = "\x7f"
LEFT = "\x1b[D"
RIGHT = "\x1b[C"
CORRECTIONS = (BACKSPACE, LEFT, RIGHT)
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
        if rng.random() < 0.1:
            steps[-1] = (steps[-1][0], rng.choice([3, 16]))
        steps.append((" ", rng.choice([0.35] * 15 + [3, 3, 16, 50, 600])))
        if may_toggle and rng.random() < 0.15:
            steps.append((TOGGLE, 1.2))
        for key in keys_of_a_word(rng, word):
            steps.append((key, rng.uniform(1, 9) if rng.random() < 0.01 else 0.09))
    return [*steps, (".", 0.2)]


def dictated_prompt(rng, name):
    """It is pasted, or it comes in one read, as from `tmux send-keys`."""
    prompt = f"{name} run the tests."
    return [rng.choice([(pasted(prompt).decode(), 0.3), (prompt, 0)])]


def text_of(steps):
    editor = Editor()
    for key, _ in steps:
        if key not in (TOGGLE, "\r", ESC):
            editor.take(key)
    return editor.text


def held(rng, key):
    if rng.random() < 0.7:
        return [(key, 1.2)]
    return [(key, rng.uniform(0.25, 0.95)), *[(key, 0.033)] * rng.randint(2, 30), ("", 1.2)]


def has_a_seam(text, key):
    """Whether this key, after a pause, plainly goes on with the text."""
    if key.startswith(" ") or key in ("\r", "", BACKSPACE):
        return True
    is_one_word = " " not in text
    if is_one_word:
        return False
    return text.endswith((" ", ".")) or key in (TOGGLE, LEFT, RIGHT) or text[-1] + key == "删除"


class Read(NamedTuple):
    at: float
    data: bytes
    follows_our_stall: bool = False
    follows_a_pause: bool = False
    begins_anew: bool = False  # It follows a pause with no seam.


class Sentence:
    """What the person is typing, and what has befallen it."""

    def __init__(self, text, has_corrections=False):
        self.text = text
        self.is_plain = not has_corrections  # It has had no pause either.
        self.has_begun = False
        self.is_older_than_the_dialog = False
        self.is_cut_by_the_lock = False
        self.has_met_the_open_lock = False
        self.meets_a_limit = False

    @property
    def must_be_whole(self):
        return not self.meets_a_limit and (self.is_plain or not self.is_cut_by_the_lock)


class Agent:
    """It has an editor, takes any key as part of an answer to a dialog, and checks the rules."""

    def __init__(self, rig):
        self._rig = rig
        self._unread = b""
        self._answer = Editor()
        self._answer_grew_at = float("-inf")
        self.state = "idle"
        self.editor = Editor()
        self.unsent_output = ""
        self.sentence = Sentence("")
        self.locked_out = set()  # the first word of each sentence that began at the shut lock
        self.arrived = []
        self.answers = 0

    def become(self, state, preamble=""):
        self.state = state
        self._answer = Editor()
        self.sentence.is_older_than_the_dialog = self.sentence.has_begun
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
            self._note_arrival(self.editor.text)
            if self.editor.text and self.state == "idle":
                self.become("working")
            self.editor = Editor()
        else:
            self.editor.take(key)

    def _take_answer(self, key):
        may_answer = self.sentence.meets_a_limit or not self.sentence.is_older_than_the_dialog
        assert may_answer, f"a dialog got {key!r} of an earlier sentence"
        if key == ESC:
            self.become("idle")
        elif key == "\r":
            self._note_arrival(self._answer.text)
            self.answers += 1
            self.become("working")
        else:
            self._answer.take(key)
            self._answer_grew_at = self._rig.loop.now

    def _note_arrival(self, text):
        if not text:
            return
        assert not ACCIDENTAL.search(text), f"an accident was sent: {text!r}"
        for word in self.locked_out:
            assert word not in text, f"what was typed at the shut lock was sent: {text!r}"
        if self.sentence.must_be_whole:
            assert text == self.sentence.text, f"{text!r} is not what was typed"
            assert text not in self.arrived, f"{text!r} arrived twice"
            self.arrived.append(text)


class Play:
    def __init__(self, folder, seed, mode):
        write(folder / "inputlock/config.json", {"lockMode": mode})
        self.rng = random.Random(seed)
        self.rig = Rig(folder)
        self.rig.say("\x1b[?2004h")
        self.agent = Agent(self.rig)
        self.prompts_after_accidents = 0
        self._is_watching = mode == "all"
        self._has_whims = True
        self._whim_at = self.rig.loop.now

    @property
    def _is_shut(self):
        return self._is_watching and self.rig.state == "WATCH"

    # ---- The link and the clock

    def _exchange(self, keys=b""):
        """As the pump does, it gives the wrapper the agent's output before the keys."""
        agent = self.agent
        while agent.unsent_output or keys:
            output, agent.unsent_output = agent.unsent_output, ""
            self.rig.wrapper.from_agent(output.encode())
            agent.hear(self.rig.type(keys))
            keys = b""
        if self._is_shut and agent.editor.text:
            agent.sentence.is_cut_by_the_lock = True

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
                if self._has_whims:
                    self.agent.act_on_a_whim(self.rng)
                self._whim_at = loop.now + self.rng.expovariate(1 / max(3, (until - loop.now) / 3))
            if not is_stalled:
                self._exchange()

    def _wait(self, seconds):
        self._pass_time(self.rig.loop.now + seconds)

    def _make_agent(self, state):
        """It stays so until the person's turn is over."""
        self._has_whims = False
        self.agent.become(state)
        self._exchange()

    def _reads(self, steps, link_stalls):
        rng = self.rng
        now = self.rig.loop.now
        reads = []
        for index, (key, pause) in enumerate(steps):
            data = key.encode()
            # A stall in the middle of a held key would look like a second press.
            stall = rng.uniform(0.3, 3) if key not in ("\r", ESC) and rng.random() < 0.02 else 0
            is_our_stall = bool(stall) and (rng.random() < 0.5 or not link_stalls)
            arrives = now + rng.uniform(0, LINK_DELAY_S) + stall
            now += pause
            if reads and arrives <= reads[-1].at:
                reads[-1] = reads[-1]._replace(data=reads[-1].data + data)
                continue
            # A link that stalls cannot be told from a person who pauses. Our own stall can.
            gap = arrives - reads[-1].at if reads and key else 0
            is_a_pause = gap >= PAUSE_S and not is_our_stall
            goes_on = gap < SEAM_LASTS_S and has_a_seam(text_of(steps[:index]), key)
            read = Read(arrives, data, is_our_stall, is_a_pause, is_a_pause and not goes_on)
            may_be_cut = len(data) > 1 and key != TOGGLE and not is_our_stall
            if may_be_cut and rng.random() < 0.2:
                cut = rng.randrange(1, len(data))
                reads += [read._replace(data=data[:cut]), Read(arrives + 0.01, data[cut:])]
            else:
                reads.append(read)
        return [*reads, Read(max(now, reads[-1].at + 1.2), b"")]

    def _act(self, steps, link_stalls=True):
        agent = self.agent
        sentence = agent.sentence
        first_word = set(sentence.text.split()[:1])
        for read in self._reads(steps, link_stalls):
            self._pass_time(read.at, read.follows_our_stall)
            if read.follows_a_pause:
                sentence.is_plain = False
            # Limit: text that follows a pause with no seam is a new prompt.
            if read.begins_anew and not agent.editor.text:
                sentence.meets_a_limit = True
            if first_word and not sentence.has_begun:
                sentence.has_begun = True
                if self._is_shut and agent.state == "working" and not agent.unsent_output:
                    agent.locked_out |= first_word
            if TOGGLE.encode() in read.data:
                agent.locked_out -= first_word
            if read.data and not self._is_shut:
                sentence.has_met_the_open_lock = True
            self._exchange(read.data)

    # ---- The person

    def _say(self, steps, meets_a_limit=False):
        has_corrections = any(key in CORRECTIONS for key, _ in steps)
        sentence = Sentence(text_of(steps), has_corrections)
        sentence.meets_a_limit = meets_a_limit
        self.agent.sentence = sentence
        self._act(steps + held(self.rng, "\r"))
        return sentence

    def _tidy_up(self):
        """After a limit, the row empties by itself, and Enter empties the agent's editor."""
        self._make_agent("idle")
        self._wait(61)
        self._act([("\r", 1.2)])

    def _send_after_all(self, sentence):
        agent = self.agent
        uses_restore = self._is_watching and not agent.editor.text and self.rng.random() < 0.5
        self._make_agent("idle")
        self._wait(1)
        agent.locked_out -= set(sentence.text.split()[:1])
        if uses_restore:
            self._make_agent("working")
            self._wait(self.rng.choice([2.5, 15, 600]))
            agent.hear(self.rig.spell("/restore\r"))
        elif agent.editor.text != sentence.text:
            agent.hear(self.rig.type(TOGGLE))
        self._wait(15)  # The editing keys of a rest are replayed one by one.
        self._act(held(self.rng, "\r"))
        assert sentence.text in agent.arrived, f"{sentence.text!r} was lost"

    def talk(self, name):
        """A sentence at any moment, whatever the agent is doing."""
        rng = self.rng
        # With an earlier line in the row, the toggle asks for that, also in mid-sentence.
        may_toggle = "›" not in self.rig.banner()
        steps = typed_sentence(rng, name, may_toggle)
        if rng.random() < 0.15:
            steps = dictated_prompt(rng, name)
        elif may_toggle and rng.random() < 0.4:
            steps.append((TOGGLE, rng.choice([0.1, 1.0])))
        sentence = self._say(steps)
        if not sentence.must_be_whole:
            self._tidy_up()
        elif sentence.text in self.agent.arrived:
            return
        elif self.agent.editor.text or rng.random() < 0.6:
            self._send_after_all(sentence)
        else:  # The person tries Enter once more, and gives up.
            self._make_agent("idle")
            self._wait(1)
            self._act([("\r", 1.2)])

    def _have_an_accident(self, keys):
        """Its first key meets the shut lock. The run may end, or a dialog open, under the rest."""
        self._make_agent("idle")
        self._make_agent("working")
        self._wait(0.5)
        self.agent.sentence = Sentence("")
        self.agent.sentence.has_begun = True
        self._exchange(keys[0].encode())
        self._has_whims = True
        steps = [(key, 0.09) for key in keys[1:] if key != "\r"]
        ending = held(self.rng, "\r") if keys[-1] == "\r" else [("", 0)]
        self._act(steps + ending, link_stalls=False)

    def prompt_after_accidents(self, name):
        rng = self.rng
        accidents = []
        if self._is_watching:  # In GUARD, typing is meant to pass.
            accidents += rng.choices(COMMANDS, k=rng.randint(0, 2))
            accidents += rng.choices(STRAYS * 2 + COMMANDS + UNFINISHED)
        for keys in accidents:
            self._have_an_accident(keys)
        self._make_agent("idle")
        wait_s = rng.choice([0, 2.1, 2.1, 5, 30, 61])
        self._wait(wait_s)
        last_key = accidents[-1][-1] if accidents else "\r"
        # Limit: a prompt that starts within 2 s of a stray lands in the row.
        is_too_soon = last_key != "\r" and wait_s < 2
        # Limit: so does one that follows a seam within 60 s.
        # A line that went on after the lock had opened keeps the keys just as a seam does.
        has_gone_on = accidents[-1:] == [HELLO_WORLD] and self.agent.sentence.has_met_the_open_lock
        follows_a_seam = (last_key in (" ", ".") or has_gone_on) and wait_s < 60
        steps = rng.choice(
            [typed_sentence(rng, name, may_toggle=False), dictated_prompt(rng, name)]
        )
        sentence = self._say(steps, meets_a_limit=is_too_soon or follows_a_seam)
        if is_too_soon or follows_a_seam:
            self._tidy_up()
        else:
            assert sentence.text in self.agent.arrived, "a prompt was not sent by its Enter"
            self.prompts_after_accidents += bool(accidents)

    def take_a_turn(self, name):
        self._has_whims = True
        self.agent.sentence = Sentence("")
        self._wait(self.rng.choice([0.1, 1.0, 2.5, 20.0]))
        kind = self.rng.choice(["talk"] * 6 + ["prompt"] * 3 + ["enter", "enter", "escape"])
        if kind == "talk":
            self.talk(name)
        elif kind == "prompt":
            self.prompt_after_accidents(name)
        else:
            self._act(held(self.rng, "\r" if kind == "enter" else ESC))
        assert self.agent.editor.text == "", "the next prompt would not be alone"


def play_through(folder, seed, mode):
    play = Play(folder, seed, mode)
    for turn in range(TURNS):
        play.take_a_turn(f"s{turn}x")
    assert not os.path.exists(play.rig.error_log)
    return play


@pytest.mark.parametrize("mode", ["all", "interrupts"])
def test_the_rules_hold(tmp_path, mode):
    arrived = 0
    answers = 0
    prompts_after_accidents = 0
    for seed in range(ROUNDS):
        print("seed", seed)
        play = play_through(tmp_path, seed, mode)
        arrived += len(play.agent.arrived)
        answers += play.agent.answers
        prompts_after_accidents += play.prompts_after_accidents
    # The exemptions must leave the judge plenty to do.
    assert arrived > 4 * ROUNDS and answers > ROUNDS / 4
    assert prompts_after_accidents > ROUNDS or mode == "interrupts"
