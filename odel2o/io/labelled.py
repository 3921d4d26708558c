"""Labelled rows from LIBSVM, CSV, TSV and .npz files, in one agreed set of columns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from odel2o.errors import InputError
from odel2o.io.arrays import read_archive
from odel2o.io.libsvm import read_libsvm

USUAL_LABEL_NAMES = ("label", "labels", "target", "class", "y")


@dataclass
class Rows:
    features: Any  # a NumPy array or a SciPy CSR array
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Any) -> "Rows":
        return Rows(self.features[chosen], self.labels[chosen])


@dataclass
class Columns:
    """What a run must know to read another file as it read its training data."""

    count: int
    first_index: int | None = None  # of a LIBSVM file
    names: list[str] | None = None  # of a table with a header
    label: str | None = None


def read_labelled(
    files: list[Path], label: str | None = None, known: Columns | None = None
) -> tuple[list[Rows], Columns]:
    """Read files that belong together. Their columns are decided once, or `known` already."""
    label = known.label if label is None and known is not None else label
    suffix = Path(files[0].name.removesuffix(".t")).suffix.lower()
    if suffix not in (".csv", ".tsv", ".npz"):
        return _read_sparse(files, known)
    parts = []
    for file in files:
        table = _archive_table(file) if suffix == ".npz" else _text_table(file)
        rows, names = _split_label(table, label, file)
        known = known or Columns(rows.features.shape[1], names=names, label=label)
        if names is not None and known.names is not None:
            rows.features = rows.features[:, _positions(known.names, names, file)]
        if rows.features.shape[1] != known.count:
            raise InputError(f"{file} has dimension {rows.features.shape[1]}, not {known.count}")
        parts.append(rows)
    assert known is not None
    return parts, known


def _read_sparse(files: list[Path], known: Columns | None) -> tuple[list[Rows], Columns]:
    parsed = [read_libsvm(file) for file in files]
    first = None if known is None else known.first_index
    if first is None:
        first = 0 if any((features.indices == 0).any() for features, _ in parsed) else 1
    count = known.count if known else max(features.shape[1] for features, _ in parsed) - first
    parts = []
    for file, (features, labels) in zip(files, parsed, strict=True):
        if features.nnz == 0:
            raise InputError(f"{file} has labels but no features")
        if features.indices.min() < first:
            raise InputError(f"{file} counts features from 0, but the run's data counted from 1")
        if features.shape[1] - first > count:
            raise InputError(f"{file} has dimension {features.shape[1] - first}, not {count}")
        shifted = features.data, features.indices - first, features.indptr
        parts.append(Rows(scipy.sparse.csr_array(shifted, shape=(len(labels), count)), labels))
    return parts, known or Columns(count, first_index=first)


def _text_table(file: Path) -> dict[Any, Any]:
    from odel2o.io.tables import read_table  # pandas is slow to import

    return dict(read_table(file).items())


def _archive_table(file: Path) -> dict[Any, Any]:
    """A matrix and a label vector, or one vector for each column."""
    table = read_archive(file)
    if len({array.shape[:1] for array in table.values()}) != 1 or any(
        a.ndim == 0 for a in table.values()
    ):
        raise InputError(f"the arrays in {file} must all have one row for each example")
    # A matrix is never the label, so it goes before the vectors.
    return dict(sorted(table.items(), key=lambda item: item[1].size == len(item[1])))


def _split_label(
    table: dict[Any, Any], label: str | None, file: Path
) -> tuple[Rows, list[str] | None]:
    import pandas as pd

    from odel2o.io.tables import numeric_columns

    by_name = {(n.casefold() if isinstance(n, str) else str(n + 1)): n for n in table}
    if label is not None and label.casefold() not in by_name:
        raise InputError(f"{file} has no column {label!r}; it has {', '.join(list(by_name)[:12])}")
    usual = [name for name in USUAL_LABEL_NAMES if name in by_name]
    column = table.pop(by_name[label.casefold() if label else (usual or list(by_name)[-1:])[0]])
    if not table or np.size(column) != len(column):
        raise InputError(f"{file} needs one label column and at least one feature column")
    labels = column if isinstance(column, pd.Series) else pd.Series(np.ravel(column))
    if labels.isna().any():
        raise InputError(
            f"{file}, {labels.index.name or 'row'} {labels.isna().idxmax()} has no label"
        )
    if any(np.ndim(values) > 1 for values in table.values()):
        frame = pd.DataFrame(np.column_stack([v.reshape(len(v), -1) for v in table.values()]))
    else:
        frame = pd.DataFrame(table)
    names = list(frame.columns) if isinstance(frame.columns[0], str) else None
    numeric = pd.api.types.is_numeric_dtype(labels)
    values = labels.to_numpy(float) if numeric else labels.astype(str).str.casefold().to_numpy(str)
    return Rows(np.array(numeric_columns(frame, file), order="C"), values), names


def _positions(wanted: list[str], found: list[str], file: Path) -> list[int]:
    places = {name.casefold(): place for place, name in enumerate(found)}
    different = {name.casefold() for name in wanted} ^ set(places)
    if different:
        raise InputError(f"{file} and the training data differ in the column {min(different)!r}")
    return [places[name.casefold()] for name in wanted]
