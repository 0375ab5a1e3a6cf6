"""How often each sampling unit, a row or a group of rows, counts in each replicate of a statistic.

Replicate 0 is the sample itself. The next `n_resamples` each draw every stratum's N units N times. The last `n_slots`
are a grouped jackknife. A *cell* is one combination of the values of ``by``, and gets a result of its own. Its units
are divided into *slots*, and each of those replicates leaves out one slot of every cell.

Counts depend on the key and the unit's number alone, so every block, task and model sees the same resamples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dmlx.data.sources import offsets_of
from dmlx.jit import kernel
from dmlx.sampling.bootstrap import PICKING, STRIPE, Resample, deal_draws
from dmlx.sampling.holdout import shuffled_within
from dmlx.sampling.poisson_stripes import StripeSpace, count_draws
from dmlx.sampling.streams import word_at

_BATCH_BYTES = 2**20


class Draws(NamedTuple):
    """All that defines the replicates."""

    key: int
    n_resamples: int
    sizes: np.ndarray  # int64 (strata,): the units in each
    cells: np.ndarray  # int64 (strata,), ascending: the cell of each
    n_slots: int = 0

    @property
    def n_replicates(self) -> int:
        return 1 + self.n_resamples + self.n_slots

    @property
    def n_cells(self) -> int:
        return int(self.cells[-1]) + 1

    @property
    def cell_offsets(self) -> np.ndarray:
        """The first unit of each cell, and last the number of units."""
        return offsets_of(self.sizes)[np.searchsorted(self.cells, np.arange(self.n_cells + 1))]

    def cells_of(self, units: np.ndarray) -> np.ndarray:
        return _bins_of(units, self.cell_offsets)

    def strata_of(self, units: np.ndarray) -> np.ndarray:
        return _bins_of(units, offsets_of(self.sizes))

    def slots_of(self, units: np.ndarray) -> np.ndarray:
        """Return each unit's slot. A slot is consecutive units of a cell, once each stratum is shuffled."""
        offsets = self.cell_offsets
        cells = self.cells_of(units)
        sizes = np.diff(offsets)[cells]
        places = shuffled_within(units, offsets_of(self.sizes), self.key)
        return (places - offsets[cells]) * np.minimum(sizes, self.n_slots) // sizes

    def slot_strata(self, cell: int) -> np.ndarray:
        """Return the stratum in which each of the cell's slots starts."""
        first, stop = self.cell_offsets[cell : cell + 2]
        n_used = min(stop - first, self.n_slots)
        return self.strata_of(first - (-np.arange(n_used) * (stop - first) // n_used))


def _bins_of(units: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.zeros(len(units), np.int64) if len(offsets) == 2 else np.searchsorted(offsets, units, "right") - 1


class Window(NamedTuple):
    """The units whose counts a task must generate for its rows: the whole stripes that they lie in, end to end."""

    spans: np.ndarray  # int64 (strata that occur, 5): the stratum, its size, its first stripe, and [start, stop) here
    slots: np.ndarray  # int16 (width,), or empty without a jackknife

    @property
    def width(self) -> int:
        return int(self.spans[-1, -1]) if len(self.spans) else 0


def window_of(units: np.ndarray, draws: Draws) -> tuple[Window, np.ndarray]:
    """Return the window for rows with these `units`, and each row's position in it."""
    offsets = offsets_of(draws.sizes)
    strata = _bins_of(units, offsets)
    lowest = offsets[1:].copy()
    highest = offsets[:-1] - 1
    np.minimum.at(lowest, strata, units)
    np.maximum.at(highest, strata, units)
    occurs = lowest <= highest
    first = (lowest - offsets[:-1]) // STRIPE
    stops = np.minimum(draws.sizes, ((highest - offsets[:-1]) // STRIPE + 1) * STRIPE)
    ends = offsets_of(np.where(occurs, stops - first * STRIPE, 0))
    positions = units + (ends[:-1] - offsets[:-1] - first * STRIPE)[strata]
    slots = np.zeros(ends[-1] if draws.n_slots else 0, np.int16)
    if draws.n_slots:
        slots[positions] = draws.slots_of(units)
    spans = np.column_stack([np.arange(len(first)), draws.sizes, first, ends[:-1], ends[1:]])
    return Window(spans[occurs], slots), positions


def counts_in(window: Window, draws: Draws, replicates: range, min_size: int = 1) -> Iterator[np.ndarray]:
    """Yield uint8 (some replicates, width), in batches that fit the CPU's cache. Each overwrites the one before."""
    size = max(min_size, _BATCH_BYTES // max(1, window.width))
    buffer = np.empty((min(size, len(replicates)), window.width), np.uint8)
    stripe_draws = np.empty(window.width // STRIPE + 1, np.int64)
    space = StripeSpace.allocate()
    first_slot = 1 + draws.n_resamples
    for start in replicates[::size]:
        counts = buffer[: min(size, replicates.stop - start)]
        # Before `low` is the sample itself, and from `high` on the jackknife.
        low, high = (min(max(edge - start, 0), len(counts)) for edge in (1, first_slot))
        counts[:low] = 1
        _draw(draws.key, start + low, window.spans, stripe_draws, space, counts[low:high])
        for i in range(high, len(counts)):
            counts[i] = window.slots != start + i - first_slot
        yield counts


@kernel(writes=("stripe_draws", "space", "counts"))
def _draw(
    key: int, first_replicate: int, spans: np.ndarray, stripe_draws: np.ndarray, space: StripeSpace, counts: np.ndarray
) -> None:
    for i in range(len(counts)):
        for span in spans:
            stratum = span[0]
            size = span[1]
            first = span[2]
            span_counts = counts[i][span[3] : span[4]]
            resample = Resample(word_at(word_at(key, first_replicate + i), stratum), size, size)
            n_stripes = (len(span_counts) + STRIPE - 1) // STRIPE
            deal_draws(resample, first, stripe_draws[:n_stripes])
            for stripe in range(n_stripes):
                stripe_key = word_at(word_at(resample.key, PICKING), first + stripe)
                count_draws(
                    stripe_key, stripe_draws[stripe], space, span_counts[stripe * STRIPE : (stripe + 1) * STRIPE]
                )


def replicate_counts(units: np.ndarray, draws: Draws, replicate: int) -> np.ndarray:
    """Return how often each row counts in one replicate."""
    window, positions = window_of(units, draws)
    return next(counts_in(window, draws, range(replicate, replicate + 1)))[0][positions]
