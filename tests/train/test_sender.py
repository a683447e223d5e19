import threading

from raypower.protocol.messages import Receipt, Verdict
from raypower.train.sender import Sender
from tests.builders import eventually


def test_a_stuck_agent_never_blocks_the_loop_and_costs_the_oldest_steps():
    entered, release, steps = threading.Event(), threading.Event(), []

    def post(batch):
        entered.set()
        release.wait()
        steps.extend(batch.steps)
        return Receipt(done=batch.ended)

    sender = Sender(None, post)
    sender.start()
    entered.wait()
    for number in range(5000):
        sender.put(number)
    release.set()
    sender.close(30)
    assert steps == list(range(5000 - 1024, 5000))


def test_a_failing_agent_is_named_and_tried_again():
    alive = threading.Event()

    def post(batch):
        if not alive.is_set():
            raise OSError("agent is gone")
        return Receipt(verdict=Verdict(controlled=True), done=batch.ended)

    sender = Sender(None, post)
    sender.start()
    assert eventually(lambda: sender.failure) == "OSError: agent is gone"
    alive.set()
    assert sender.wait_for_verdict(30).controlled
    sender.close(30)
