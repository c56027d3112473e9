"""Pi's command line, and that of a second Pi made from it."""

import pytest

from inputlock import PiCommand, PiSetup, Refusal, find_agent

SETUP = PiSetup(
    "p/m", "high", is_trusted=False, tools=[], system_prompt="", compat={}, definitions=[]
)
LONG = "npx --yes pi -c --api-key K -e x.js --plan fast --name n -ne --flag=1 hello -- -e no"
SHARED = "-e x.js --plan fast -ne --flag=1 --model p/m --thinking high"


def command(words):
    return PiCommand(find_agent(words.split(), "", {}))


def test_the_side_pi_shares_extensions_but_not_the_session_or_the_key():
    side = command(LONG).side(SETUP, "BRIDGE", "FORK")
    own = "-e BRIDGE --mode rpc --session FORK --no-approve"
    assert " ".join(side) == f"npx --yes pi {own} {SHARED}"


def test_so_does_a_pi_in_a_pane():
    second = command(LONG).in_a_pane(SETUP, is_same_folder=True)
    assert " ".join(second) == f"npx --yes pi --no-approve {SHARED}"


def test_there_is_no_second_pi_without_a_model():
    with pytest.raises(Refusal, match="no model yet"):
        command("pi").side(SETUP._replace(model=""), "BRIDGE", "FORK")


def test_the_bridge_comes_after_the_launcher():
    assert command(LONG).with_bridge("B")[:5] == ["npx", "--yes", "pi", "-e", "B"]


@pytest.mark.parametrize(
    ("words", "is_headless"),
    [("pi -p hello", True), ("pi --mode rpc", True), ("pi --name -p", False), ("pi -- -p", False)],
)
def test_headless_uses_are_told_from_values_that_look_like_them(words, is_headless):
    assert command(words).is_headless == is_headless
