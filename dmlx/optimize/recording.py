"""Resuming and watching the solvers that take whole passes."""

import math

import numpy as np

from dmlx import engine
from dmlx.engine.replay import Replay
from dmlx.optimize.objective import Curvature, Objective, Sums
from dmlx.optimize.problem import Problem


class RecordedObjective(Objective):
    """It reports the least objective so far, since a line search also tries points that it rejects."""

    def __init__(self, problem: Problem, blocks: engine.Blocks) -> None:
        super().__init__(problem, blocks)
        self._replay, self._n_passes, self._least = Replay("linear-passes"), 0, math.inf

    def _pass(self, point: np.ndarray, curvature: Curvature) -> Sums:
        sums, problem = self._replay(super()._pass, point, curvature), self.problem
        self._least = min(self._least, sums.value / problem.total_weight + problem.ridge(point) + problem.lasso(point))
        engine.report_point("training loss", self._n_passes, problem.reported(self._least))
        self._n_passes += 1
        return sums
