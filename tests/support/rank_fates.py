"""Ranks with no model, which start quickly: `python -m rank_fates FATE`."""

import os
import signal
import subprocess
import sys
import time

import torch

from hotblocks.cli.ranks import run_as_rank
from hotblocks.parallel.ranks import explaining_lost_contact, join


def attend_in_parts():
    """Uneven lengths, with more heads than ranks and with fewer."""
    from hotblocks.parallel import ulysses

    ranks = join()
    for seed, (heads, queries, keys) in enumerate([(4, 7, 11), (2, 5, 3), (3, 6, 6)]):
        torch.manual_seed(seed)
        query, key, value = (torch.randn(2, tokens, heads, 8) for tokens in (queries, keys, keys))
        mask = torch.randn(2, keys, heads, 1)
        by_head = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        want = torch.nn.functional.scaled_dot_product_attention(*by_head, mask.permute(0, 2, 3, 1), scale=0.3)
        parts = [tensor.tensor_split(ranks.size, 1)[ranks.rank] for tensor in (query, key, value, mask)]
        got = ulysses.gather(torch.ops.hotblocks.ulysses_attention(*parts, 0.3, "", True), 1)
        torch.testing.assert_close(got, want.transpose(1, 2))
    print("matched", flush=True)


def command(fate):
    """Stands for `main`. The last rank meets its fate while the others are busy, each with a child, as a compiler."""
    ranks = join()
    if fate == "freezes":
        attend_in_parts()
    if ranks.rank < ranks.size - 1 and fate != "dies":
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    ranks.gather_numbers([0])
    if ranks.rank == ranks.size - 1:
        time.sleep(0.5)
        if fate == "fails":
            print("error: Out of luck.", file=sys.stderr)
            return 2
        if fate == "raises":
            raise KeyError("a bug")
        victim = os.getppid() if fate == "loses torchrun" else os.getpid()
        os.kill(victim, signal.SIGSTOP if fate == "freezes" else signal.SIGKILL)
    if fate == "dies":
        with explaining_lost_contact():
            ranks.gather_numbers([0])
    time.sleep(600)


if __name__ == "__main__":
    if sys.argv[1] == "fails":
        raise SystemExit(run_as_rank(lambda _: command("fails"), ["generate", "--parallel"]))
    command(sys.argv[1])
