"""Ending a run when one of its ranks has frozen.

A collective's timeout cannot tell a frozen rank from one that decodes images for hours. So a thread in each rank
exchanges a beat with the others, in a gloo group of its own, whatever its main thread does.
"""

import atexit
import os
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

LONGEST_SILENCE = timedelta(minutes=5)
_SECONDS_BETWEEN_BEATS = 0.5  # also the longest that a rank's exit is held up


def start_heartbeat() -> None:
    """Every rank must call this, once it has joined the others."""
    assert dist.group.WORLD is not None
    store = dist.PrefixStore("heartbeat", dist.group.WORLD.get_group_store())
    # Not from `new_group`, or a config that calls `destroy_process_group` would end it.
    group = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), LONGEST_SILENCE)
    leaving = threading.Event()
    thread = threading.Thread(target=_beat, args=(group, leaving), name="heartbeat", daemon=True)
    thread.start()
    atexit.register(thread.join)
    atexit.register(leaving.set)  # this one runs first


def _beat(group: "dist.ProcessGroupGloo", leaving: threading.Event) -> None:
    """Until any rank leaves: the others must not take its silence for a fault."""
    ranks_leaving = torch.zeros(1, device="cpu")
    while not ranks_leaving:
        ranks_leaving.fill_(leaving.wait(_SECONDS_BETWEEN_BEATS))
        try:
            group.allreduce([ranks_leaving]).wait()  # type: ignore[attr-defined]
        except RuntimeError:
            print(
                f"error: Rank {group.rank()} stops, because another rank has died or has not answered for "
                f"{LONGEST_SILENCE.total_seconds() / 60:.2g} minutes. Run the same command again to continue.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)  # the main thread may be in a collective, where no exception reaches it
