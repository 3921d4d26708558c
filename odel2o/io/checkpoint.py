"""A trainer's nested state in one safetensors file, with no pickle."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from odel2o.errors import InputError
from odel2o.io.files import atomic_write


def write_checkpoint(path: Path, state: Any) -> None:
    """Save dicts, lists and tuples of tensors and JSON scalars, such as a `state_dict()`."""
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[str(len(tensors))] = value.detach().cpu().contiguous().clone()
            return {"tensor": str(len(tensors) - 1)}
        if isinstance(value, dict):  # as pairs, since JSON would turn integer keys into text
            return {"dict": [[key, pack(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [pack(item) for item in value]}
        return [pack(item) for item in value] if isinstance(value, list) else value

    layout = json.dumps(pack(state))
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata={"layout": layout}))


def read_checkpoint(path: Path) -> Any:
    def unpack(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return file.get_tensor(name).clone()
            case {"dict": pairs}:
                return {key: unpack(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(unpack(item) for item in items)
            case list():
                return [unpack(item) for item in value]
        return value

    try:
        with safe_open(path, framework="pt") as file:
            return unpack(json.loads(file.metadata()["layout"]))
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {path} is damaged: delete it to start again") from error
