"""Two gloo ranks on loopback, each as if on a node of its own: no common torchrun ends one when the other fails."""

import os
import subprocess
import sys

import pytest
from torch.distributed import TCPStore

RANK = """
import datetime, os, signal, time
from hma_monai.core import distributed, heartbeat

heartbeat.LONGEST_SILENCE = datetime.timedelta(seconds=3)
distributed.select_device("cpu")

def work():
    end = time.monotonic() + 5
    while time.monotonic() < end:  # with the GIL
        pass
    return "worked"

print(distributed.on_main_rank(work), flush=True)
if distributed.rank() == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
distributed.gather(None)
"""
LEAVING_APART = """
import time
from hma_monai.core import distributed

distributed.select_device("cpu")
time.sleep(2 * distributed.rank())
"""


@pytest.fixture
def start():
    store, ranks = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def both(code):
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for rank in "01":
            environment = os.environ | shared | {"RANK": rank}
            ranks.append(subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes))
        return ranks

    yield both
    for process in ranks:
        process.kill()
        process.communicate()


def test_a_busy_rank_is_waited_for_and_a_frozen_one_is_not(start):
    healthy, _ = start(RANK)
    output, errors = healthy.communicate(timeout=120)
    assert output.endswith("worked\n") and healthy.returncode == 1
    assert "Rank 0 stops, because another rank has died or has not answered" in errors


def test_a_rank_may_go_on_after_another_has_finished(start):
    for process in start(LEAVING_APART):
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
