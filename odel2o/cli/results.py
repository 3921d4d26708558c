"""How a command prints its results."""

from collections.abc import Callable
from typing import Any


def show(results: Any, print_table: Callable[[Any], None], as_json: bool, footer: str = "") -> None:
    from odel2o.io.files import to_json

    if as_json:
        print(to_json(results))
        return
    print_table(results)
    if footer:
        print(footer)
