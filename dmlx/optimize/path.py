"""What a sequence of fits on the same rows can share, such as the candidates of a search over one penalty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlx import engine
from dmlx.optimize.objective import ObjectiveValue


@dataclass(eq=False)
class SolutionPath:
    """Each fit uses what the earlier ones left here. They must run one at a time, and have the same terms and target.

    Only `point` can change a result, within the solver's tolerance. So a fixed order of the fits gives one answer.
    """

    point: np.ndarray | None = None  # the latest solution, from which the next fit starts
    rows: engine.Blocks | None = None  # the cached `ProblemRows`
    normal_equations: ObjectiveValue | None = None  # the sums of least squares at the origin
    terms: Any = None  # whatever the estimator has worked out from the profile
    text_penalties: np.ndarray | None = None  # as chosen on held-out rows

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep only the point, which is all that a checkpoint of the next fit depends on."""
        return SolutionPath, (self.point,)
