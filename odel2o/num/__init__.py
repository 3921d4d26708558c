"""Network rate allocation with a certificate: ADMM, and networks that unroll it."""

from odel2o.num.allocation import Allocation
from odel2o.num.commands import admm, load_model, solve, train
from odel2o.num.comparison import compare
from odel2o.num.demands import read_demands
from odel2o.num.inputs import network
from odel2o.num.model import Model, model_from_run
from odel2o.problems.num.builtin import gravity_demands
from odel2o.problems.num.network import Network

__all__ = [
    "Allocation",
    "Model",
    "Network",
    "admm",
    "compare",
    "gravity_demands",
    "load_model",
    "model_from_run",
    "network",
    "read_demands",
    "solve",
    "train",
]
