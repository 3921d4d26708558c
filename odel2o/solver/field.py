"""Fields that tell the solver more than a plain function can."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor


class Iteration:
    """The iteration y+ = layer(k, y), as the field y' = layer(floor(t), y) - y.

    Forward Euler with step 1 takes each layer's result as it is. With `subset`, the call is
    `layer(k, y[rows], rows)` on the unfinished samples only; `rows` is an index tensor or a slice.
    """

    def __init__(self, layer: Callable[..., Any], subset: bool = False) -> None:
        self.layer = layer
        self.subset = subset


class FusedField(ABC):
    """A field y' = f(c(t), y) on a (B, D) float64 CPU state, with its own pullback in NumPy arrays.

    Only the coefficients c may depend on tensors that need gradients. The stored and checkpointed
    adjoints then build no graph for the steps, and one for all coefficients together.
    Rows that are not `active` may be skipped, but must stay finite.
    """

    @abstractmethod
    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        """The same field in differentiable PyTorch."""

    @abstractmethod
    def coefficients(self, t: Any) -> Any:
        """c at times of any shape, with its own axes last: a tensor for a tensor, else an array."""

    @abstractmethod
    def evaluate(self, c: np.ndarray, y: np.ndarray, active: np.ndarray, out: np.ndarray) -> Any:
        """Write y' to `out`, and return what `pullback` needs besides its arguments."""

    @abstractmethod
    def pullback(
        self,
        c: np.ndarray,
        y: np.ndarray,
        memo: Any,
        active: np.ndarray,
        cotangent: np.ndarray,
        c_cotangent: np.ndarray,
        y_cotangent: np.ndarray,
    ) -> None:
        """Write the cotangents of c and y, given that of y'."""
