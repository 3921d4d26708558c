import signal
import subprocess
import sys
import time

import pytest
import torch

import odel2o

EAGER_CHECKPOINTS = """
from odel2o.training import loop
loop.SECONDS_BETWEEN_CHECKPOINTS = 0
from odel2o.cli.main import main
main()
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_command_resumes_to_the_same_result(stop, command, tmp_path):
    arguments = ["train", "digits", "--rows", "50", "--steps", "25", "--out"]
    child = subprocess.Popen(
        [sys.executable, "-c", EAGER_CHECKPOINTS, *arguments, tmp_path / "run"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while child.poll() is None and not (tmp_path / "run.checkpoint").exists():
        time.sleep(0.005)
    child.send_signal(stop)
    assert "Traceback" not in child.communicate()[1]
    assert child.returncode != 0 and not (tmp_path / "run").exists()
    assert command(*arguments, tmp_path / "run", "--resume").returncode == 0
    assert command(*arguments, tmp_path / "whole").returncode == 0
    resumed, whole = (odel2o.load(tmp_path / name).run.tensors for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
