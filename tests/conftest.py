import pytest

from harness.world import World


@pytest.fixture
def world():
    with World() as world:
        yield world
        # The wrapper survives its own errors, so a test could otherwise pass over one.
        assert not world.error_log.exists(), world.error_log.read_text()
