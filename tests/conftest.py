import os
import subprocess
import sys
from pathlib import Path

import pytest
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
