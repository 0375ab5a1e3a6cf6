"""Resuming and watching the solvers that take whole passes.

A solver's course follows from the results of its passes. So the journal keeps those, and a resumed solver starts from
the beginning and gets its earlier passes without reading a row.
"""

import math
from itertools import chain

import numpy as np

from dmlx import engine
from dmlx.models.linear.objective import Curvature, Objective, Sums
from dmlx.models.linear.problem import Problem

_MOST_BYTES = 2**28  # later passes are not kept, and a resumed fit takes them again


class RecordedObjective(Objective):
    def __init__(self, problem: Problem, blocks: engine.Blocks) -> None:
        super().__init__(problem, blocks)
        self._journal = engine.journal("linear-passes")
        self._earlier = chain.from_iterable(self._journal.entries)
        self._unwritten: list[Sums] = []
        self._n_bytes, self._n_passes, self._least = 0, 0, math.inf

    def _pass(self, point: np.ndarray, curvature: Curvature) -> Sums:
        earlier, problem = next(self._earlier, None), self.problem
        sums = earlier or super()._pass(point, curvature)
        self._n_bytes += sums.gradient.nbytes + sums.curvature.nbytes
        if earlier is None and self._journal.is_on and self._n_bytes <= _MOST_BYTES:
            self._unwritten.append(sums)
        if self._unwritten and self._journal.is_due:
            self._journal.append(self._unwritten)
            self._unwritten = []
        # The least so far, since a line search also tries points that it rejects.
        self._least = min(self._least, sums.value / problem.total_weight + problem.ridge(point) + problem.lasso(point))
        engine.report_point("training loss", self._n_passes, self._least * problem.loss_unit)
        self._n_passes += 1
        return sums
