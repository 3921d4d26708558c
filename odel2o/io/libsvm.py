"""Files in the LIBSVM format, plain or compressed."""

import bisect
import bz2
import codecs
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from odel2o.errors import InputError

MAX_TEXT_BYTES = 2**31
MAX_COLUMNS = 4 * 10**6
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PIECE_BYTES = 2**24


def read_libsvm(path: Path) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Features and labels. Column j holds index j, so a file that counts from 1 leaves 0 empty."""
    text = _contents(path)
    parsed = _parse(text)
    if isinstance(parsed, str):
        lines = text.split(b"\n")
        bad = _first_bad_line(lines)
        shown = lines[bad][:60].decode(errors="replace").strip()
        raise InputError(f"{path}, line {bad + 1}: {_parse(lines[bad])} in {shown!r}")
    if len(parsed[1]) == 0:
        raise InputError(f"{path} has no rows of data")
    return parsed


def _contents(path: Path) -> bytes:
    opener = OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            # Measured piece by piece first, so that refusing a huge file takes no memory.
            while file.read(PIECE_BYTES):
                if file.tell() > MAX_TEXT_BYTES:
                    raise InputError(f"{path} expands past the limit of {MAX_TEXT_BYTES >> 30} GiB")
            file.seek(0)
            text = file.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return b"\n".join(text.removeprefix(codecs.BOM_UTF8).splitlines())


def _parse(text: bytes) -> tuple[scipy.sparse.csr_array, np.ndarray] | str:
    """The data, or what is wrong with it."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    too_wide = f"a feature index is past the limit of {MAX_COLUMNS:,}"
    try:
        features, labels = load_svmlight_file(io.BytesIO(text), zero_based=True)
    except OverflowError:
        return too_wide
    except ValueError as error:
        if "sorted" in str(error):
            return "sort the feature indices and remove repeats"
        return "expected 'label index:value index:value ...'"
    if features.shape[1] > MAX_COLUMNS + 1:
        return too_wide
    if not (np.isfinite(features.data).all() and np.isfinite(labels).all()):
        return "there is a NaN or an infinity"
    return scipy.sparse.csr_array(features), labels


def _first_bad_line(lines: list[bytes]) -> int:
    first = 0

    def fails_by(last: int) -> bool:
        nonlocal first
        failed = isinstance(_parse(b"\n".join(lines[first : last + 1])), str)
        first = first if failed else last + 1  # good lines are parsed only once
        return failed

    return bisect.bisect_left(range(len(lines)), True, key=fails_by)
