"""A fixed positive definite matrix P that stands in front of every gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Metric:
    """P = diag(diagonal) + basis' diag(weights) basis. A basis of n rows makes it a full matrix."""

    def __init__(self, diagonal: Tensor, basis: Tensor, weights: Tensor) -> None:
        self.diagonal, self.basis, self.weights = diagonal, basis, weights
        self.dimension = len(diagonal)
        self._factors: tuple[Tensor, ...] = (
            diagonal,
            basis.T.contiguous(),
            weights[:, None] * basis,
        )
        if 2 * len(basis) >= self.dimension:
            self._factors = (torch.diag(diagonal) + self._factors[1] @ self._factors[2],)
        self._copies: dict[Any, Any] = {}

    def __call__(self, g: Any) -> Any:
        """P g for each row of a tensor or a NumPy array."""
        key = g.device, g.dtype
        if key not in self._copies:
            host = isinstance(g, np.ndarray)
            self._copies[key] = [f.numpy() if host else f.to(g) for f in self._factors]
        factors = self._copies[key]
        return g @ factors[0] if len(factors) == 1 else g * factors[0] + g @ factors[1] @ factors[2]

    def tensors(self) -> dict[str, Tensor]:
        return {f"metric.{name}": getattr(self, name) for name in ("diagonal", "basis", "weights")}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Metric | None":
        if "metric.diagonal" not in tensors:
            return None
        return cls(*(tensors[f"metric.{name}"] for name in ("diagonal", "basis", "weights")))
