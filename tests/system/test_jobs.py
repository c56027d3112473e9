"""Jobs, tasks and features, on a host whose clock the test moves."""

import json

import pytest

from inputlock import (
    Feature,
    Jobs,
    Link,
    Mutex,
    Pipe,
    Process,
    Refusal,
    Until,
    output_of,
    pause,
    yield_to_loop,
)


class FakeHost:
    def __init__(self):
        self.now = 100.0
        self.environment = {}
        self.logged = []
        self.jobs = Jobs(self.logged.append)
        self.process = Process(1, Pipe(), Pipe())
        self.killed = []

    def log_error(self):
        self.logged.append("a traceback")
        return "error.log"

    def launch(self, argv, cwd, environment):
        return self.process

    def kill(self, process):
        self.killed.append(process)

    def wait(self, seconds=0):
        self.jobs.run(self.now)
        self.now += seconds
        self.jobs.run(self.now)


@pytest.fixture
def host():
    return FakeHost()


async def result_of(wait):
    return await wait


async def raising(error):
    raise error


async def forever(trail):
    try:
        await Until(lambda: False)
        trail.append("went on")
    finally:
        trail.append("cleared up")


# ---- Waiting


def test_a_job_goes_on_once_its_condition_holds_and_asks_for_no_wake_up(host):
    flags = []
    task = host.jobs.start(result_of(Until(lambda: flags)))
    host.wait(1000)
    assert not task.is_done
    assert host.jobs.deadline is None
    flags.append("set")
    host.wait()
    assert task.outcome() is True


def test_the_loop_is_woken_at_the_earliest_timeout(host):
    late = host.jobs.start(result_of(pause(5)))
    early = host.jobs.start(result_of(Until(lambda: False, 2)))
    host.wait()
    assert host.jobs.deadline == 102
    host.wait(2)
    assert early.outcome() is False
    assert not late.is_done
    assert host.jobs.deadline == 105


def test_sliced_work_takes_one_slice_in_each_turn(host):
    slices = []

    async def work():
        for number in range(5):
            slices.append(number)
            await yield_to_loop()

    host.jobs.start(work())
    host.wait(0.001)
    assert slices == [0, 1]


def test_a_mutex_admits_the_next_job_when_the_first_is_cancelled(host):
    mutex = Mutex()
    entered = []

    async def enter(name):
        async with mutex:
            entered.append(name)
            await forever([])

    first = host.jobs.start(enter("first"))
    host.jobs.start(enter("second"))
    host.wait()
    assert entered == ["first"]
    first.cancel()
    host.wait()
    assert entered == ["first", "second"]


# ---- Tasks


def test_a_cancelled_task_clears_up_and_frees_whoever_joined_it(host):
    trail = []
    task = host.jobs.start(forever(trail))
    joiner = host.jobs.start(task.join())
    host.wait()
    task.cancel()
    host.wait()
    assert trail == ["cleared up"]
    assert joiner.is_done


def test_a_task_can_cancel_itself(host):
    trail = []

    async def job():
        task.cancel()
        await forever(trail)

    task = host.jobs.start(job())
    host.wait()
    assert trail == ["cleared up"]


def test_a_refusal_reaches_whoever_joined_and_the_log(host):
    task = host.jobs.start(raising(Refusal("no room")))
    joiner = host.jobs.start(task.join())
    host.wait()
    with pytest.raises(Refusal, match="no room"):
        joiner.outcome()
    assert "gave up: no room" in host.logged


def test_an_error_outside_any_feature_reaches_the_loop(host):
    host.jobs.start(raising(KeyError()))
    with pytest.raises(KeyError):
        host.wait()


# ---- Features

FAILURE = "The chat failed, and is off. See error.log"


@pytest.mark.parametrize("place", ["job", "condition", "call"])
def test_an_error_ends_its_feature_once_and_no_other(host, place):
    notices = []
    trail = []
    chat = Feature("The chat", host, notices.append)
    chat.on_failure(lambda: 1 / 0)
    chat.on_failure(lambda: trail.append("hidden"))
    chat.start(forever(trail))
    other = Feature("The list", host, notices.append).start(forever([]))
    host.wait()
    for _ in range(2):
        if place == "job":
            chat.start(raising(KeyError()))
        elif place == "condition":
            chat.start(result_of(Until(lambda: host.now > 100 and 1 / 0)))
        else:
            chat.call(lambda: 1 / 0)
    host.wait(1)
    assert trail == ["cleared up", "hidden"]
    assert notices == [FAILURE]
    assert host.logged == ["a traceback"]
    assert not other.is_done


def test_a_refusal_ends_no_feature(host):
    chat = Feature("The chat", host, print)
    chat.start(raising(Refusal("not now")))
    host.wait()
    assert not chat.failure


def test_a_feature_that_has_ended_does_nothing_more(host):
    trail = []
    chat = Feature("The chat", host, print)
    chat.call(lambda: 1 / 0)
    chat.call(trail.append, "called")
    task = chat.start(forever(trail))
    host.wait()
    assert task.is_done
    assert trail == []


def test_a_caller_from_another_feature_gets_a_refusal_and_lives_on(host):
    chat = Feature("The chat", host, print)
    bridge = Feature("The bridge", host, print)
    caller = bridge.start(chat.run(raising(KeyError())))
    host.wait()
    assert str(caller.refusal) == FAILURE
    assert not bridge.failure


# ---- Other processes


def test_a_programs_failure_is_told_in_its_own_words(host):
    task = host.jobs.start(output_of(host, "git"))
    host.process.errors.note_received(b"not a repository\n")
    host.process.note_exit(128)
    host.wait(1)
    assert str(task.refusal) == "git: not a repository"


def test_a_program_that_never_ends_is_killed(host):
    task = host.jobs.start(output_of(host, "git", timeout=3))
    host.wait(3)
    assert str(task.refusal) == "git did not finish in 3 s"
    assert host.killed == [host.process]


def test_replies_find_their_requests_however_the_lines_are_cut(host):
    link = Link(Pipe())
    tasks = [host.jobs.start(link.request("Pi", 5, {})) for _ in range(2)]
    host.wait()
    first, second = (json.loads(line)["id"] for line in link.pipe.outgoing.splitlines())
    replies = [{"re": second, "value": "b"}, [], {"re": first, "value": "a"}]
    for byte in "".join(f"{json.dumps(reply)}\n" for reply in replies).encode():
        link.pipe.note_received(bytes([byte]))
        host.wait()
    assert [task.outcome() for task in tasks] == ["a", "b"]


def test_a_silent_peer_is_told_from_one_that_has_gone(host):
    links = [Link(Pipe()), Link(Pipe())]
    tasks = [host.jobs.start(link.request("Pi", 5, {})) for link in links]
    links[1].pipe.note_received(b"")
    host.wait(5)
    assert [str(task.refusal) for task in tasks] == ["Pi did not answer", "Pi has gone"]
