"""Counts the bytes and messages of one float32 all-reduce on many GPUs, ours and a ring's, and prints CSV.

It is arithmetic, not a measurement. The all-gathers are taken to be rings, and the all-to-all to be direct sends.
For another bucket and other numbers of ranks: python benchmarks/distributed_model.py ELEMENTS RANKS ...
"""

import sys
from typing import NamedTuple

from samebits.distributed.pieces import ALIGNMENT

BUCKET, GPUS_PER_NODE = (25 << 20) // 4, 8
# What each rank gives to the all-gather that compares the calls.
KEY_BYTES = 8


class Traffic(NamedTuple):
    # Bytes and messages that one rank sends, and the ranks that it exchanges them with.
    sent: int
    messages: int
    peers: int
    # Messages in the longest chain in which each waits for the one before.
    chain: int
    # Bytes that leave one node.
    off_node: int


def ring(elements, ranks):
    sent = 2 * (ranks - 1) * 4 * -(-elements // ranks)
    # It visits a node's GPUs in turn, so it leaves each node once.
    return Traffic(sent, 2 * (ranks - 1), min(ranks - 1, 2), 2 * (ranks - 1), sent if ranks > GPUS_PER_NODE else 0)


def ours(elements, ranks):
    shard = 4 * ALIGNMENT * -(-elements // (ranks * ALIGNMENT))
    gathered = (ranks - 1) * (shard + KEY_BYTES)
    off_node = GPUS_PER_NODE * (ranks - GPUS_PER_NODE) * shard + gathered if ranks > GPUS_PER_NODE else 0
    return Traffic((ranks - 1) * shard + gathered, 3 * (ranks - 1), ranks - 1, 2 * (ranks - 1) + 1, off_node)


if __name__ == "__main__":
    print("algorithm", "bytes", "ranks", *Traffic._fields, sep=",")
    elements, *sizes = map(int, sys.argv[1:] or (BUCKET, 2, 8, 16, 64, 256, 1024))
    for ranks in sizes:
        for name, traffic in (("ring", ring), ("samebits", ours)):
            print(name, 4 * elements, ranks, *traffic(elements, ranks), sep=",")
