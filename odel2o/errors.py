"""The errors that a user can cause. The command line prints them as one line."""

import importlib
from types import ModuleType


class Odel2oError(Exception):
    """A failure whose message names its cause."""


class InputError(Odel2oError, ValueError):
    """A file, array or setting that cannot be used."""


class SolveError(Odel2oError, RuntimeError):
    """A solve or a training that could not finish."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Odel2oError(f"this needs {module}: run pip install 'odel2o[{extra}]'") from error
