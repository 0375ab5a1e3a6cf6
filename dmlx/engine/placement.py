"""Which worker holds which partition of a fit's cached rows. Partitions count as equally large.

Neighbouring partitions should share a worker, since only neighbours' floating-point results may be combined early.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence


def deal(n_partitions: int, threads: Mapping[str, int]) -> list[str]:
    """Return a worker for each partition, given each worker's number of `threads`. Each gets a consecutive range."""
    quotas = _quotas(n_partitions, threads, Counter())
    return [worker for worker in threads for _ in range(quotas[worker])]


def rebalance(holders: Sequence[str], threads: Mapping[str, int]) -> list[str]:
    """Return a worker for each partition, with as few changes to `holders` as make a pass the quickest.

    A holder that is not among `threads` gives up all its partitions.
    """
    held = Counter(holders)
    quotas = _quotas(len(holders), threads, held)
    if held.keys() <= threads.keys() and _longest_share(held, threads) <= _longest_share(quotas, threads):
        return list(holders)
    vacancies = (quotas - held).elements()
    kept = Counter[str]()
    workers = []
    for holder in holders:
        kept[holder] += 1
        workers.append(holder if kept[holder] <= quotas[holder] else next(vacancies))
    return workers


def _longest_share(counts: Counter[str], threads: Mapping[str, int]) -> int:
    return max(math.ceil(count / threads[worker]) for worker, count in counts.items())


def _quotas(n_partitions: int, threads: Mapping[str, int], held: Counter[str]) -> Counter[str]:
    """Give each partition in turn to the thread that has the fewest. Among equals, a worker keeps what it holds."""
    quotas = Counter[str]()

    def rank(position: int, worker: str) -> tuple[int, bool, float, int, str]:
        quota = quotas[worker]
        return quota // threads[worker], quota >= held[worker], quota / threads[worker], position, worker

    queue = sorted(rank(position, worker) for position, worker in enumerate(threads))
    for _ in range(n_partitions):
        *_, position, worker = queue[0]
        quotas[worker] += 1
        heapq.heapreplace(queue, rank(position, worker))
    return quotas
