"""The wrapper stalls, the agent opens a dialog meanwhile, and the user types on."""

import signal
import threading

import pytest

from harness import INPUTLOCK, hands_off, until
from harness.puppet import BLOCKED, WORKING, Puppet

KILOBYTE = "output.\r\n" * 113


# A pty holds about 11 KB. With more, the agent is blocked before it has reported its dialog.
@pytest.mark.parametrize("kilobytes", [1, 10, 12, 100])
def test_keys_typed_during_a_stall_do_not_answer_the_dialog(world, kilobytes):
    puppet = Puppet(world)
    terminal = world.pty(*INPUTLOCK, "--lock-mode", "interrupts", *puppet.argv)
    puppet.say(WORKING)
    terminal.expect("GUARD")
    terminal.send("and ")
    until(lambda: puppet.heard() == b"and ")

    terminal.process.send_signal(signal.SIGSTOP)
    # The puppet's own pipe can fill too, so a thread does the writing.
    output = KILOBYTE * kilobytes + BLOCKED
    threading.Thread(target=puppet.say, args=[output], daemon=True).start()
    hands_off()
    terminal.send("then yes\r")
    terminal.process.send_signal(signal.SIGCONT)

    until(lambda: b"then yes" in terminal.read() or puppet.heard() != b"and ")
    hands_off()
    assert puppet.heard() == b"and "
    assert world.status()["activity"] == "blocked"
