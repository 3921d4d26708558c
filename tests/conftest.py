import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Find a file or folder under ODEL2O_DATA, or skip the test."""

    def find(relative):
        root = os.environ.get("ODEL2O_DATA")
        if root is None or not (Path(root) / relative).exists():
            pytest.skip(f"needs {relative} in the folder that ODEL2O_DATA names")
        return Path(root) / relative

    return find


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the odel2o command in this process, and return its exit status and output."""
    from odel2o.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["odel2o", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        if isinstance(code, str):
            code, err = 1, f"{err}{code}\n"
        return subprocess.CompletedProcess(arguments, code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def random_rows():
    """Seeded (features, labels) lists for a batch of classification tasks of uneven size."""

    def make(seed=0, tasks=3, rows=60, columns=7, density=1.0):
        rng = np.random.default_rng(seed)
        features, labels = [], []
        for task in range(tasks):
            shape = rows + task, columns
            matrix = rng.normal(size=shape) * (rng.random(shape) < density)
            features.append(matrix if density == 1 else scipy.sparse.csr_array(matrix))
            noisy = matrix.sum(axis=1) + 2 * rng.normal(size=len(matrix))
            labels.append(np.where(noisy > 0, 1.0, -1.0))
        return features, labels

    return make
