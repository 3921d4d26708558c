"""Call a user's fn(t, y), which may itself call `torch.autograd.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odel2o.solver.state import Layout


class _KeepGraph(TorchFunctionMode):
    """A gradient taken without create_graph would silently cut the solution's own gradient."""

    intervened = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad and not kwargs.get("create_graph"):
            self.intervened = True
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        return func(*args, **kwargs)


class UserFunction:
    """The first calls show what the function needs; a plain one then costs nothing extra."""

    def __init__(self, function: Callable[..., Any], layout: Layout) -> None:
        self.function = function
        self.layout = layout
        self.differentiates_input = False
        self.may_drop_graph = True

    def __call__(self, t: Tensor, y: Tensor) -> Any:
        if not (self.may_drop_graph and torch.is_grad_enabled()):
            return self._call(t, y)
        with _KeepGraph() as mode:
            result = self._call(t, y)
        self.may_drop_graph = mode.intervened
        return result

    def _call(self, t: Tensor, y: Tensor) -> Any:
        if not self.differentiates_input:
            try:
                return self.function(t, self.layout.unflatten(y))
            except RuntimeError as error:
                if "require grad" not in str(error):
                    raise
                self.differentiates_input = True
        with torch.enable_grad():
            t, y = (x.view_as(x) if _in_graph(x) else x.detach().requires_grad_() for x in (t, y))
            return self.function(t, self.layout.unflatten(y))


def _in_graph(tensor: Tensor) -> bool:
    return tensor.requires_grad and (tensor.grad_fn is not None or tensor._base is None)
