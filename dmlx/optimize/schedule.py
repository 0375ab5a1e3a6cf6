"""Step sizes of the gradient methods, and what counts as diverging."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dmlx.errors import ParameterError

_BLOWN_UP = 1e3


class Schedule(NamedTuple):
    learning_rate: str
    eta0: float | None

    def step(self, automatic: float, epoch: int, n_halvings: int) -> float:
        """The step size in `epoch`, counted from 0."""
        shares = {"constant": 1.0, "invscaling": 1 / math.sqrt(epoch + 1), "adaptive": 0.5**n_halvings}
        return (self.eta0 or automatic) * shares[self.learning_rate]

    def check(self, history: Sequence[float], *, is_final: bool = False) -> None:
        """Raise if the user's step size has blown the objective up, or has left it worse than it began."""
        if self.eta0 is not None and not history[-1] <= history[0] * (1 + 1e-9 if is_final else _BLOWN_UP):
            raise ParameterError(
                f"Training diverged with the step size eta0={self.eta0:g}: by epoch {len(history) - 1} the loss was "
                f"{history[-1] / history[0]:.3g} times what it began as. Lower eta0, or leave it to be chosen.",
                "eta0",
            )
