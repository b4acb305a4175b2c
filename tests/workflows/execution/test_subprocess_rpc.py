import os
import subprocess
import sys

import pytest

from tomolens.io.error_log import get_log_path
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess

pytestmark = pytest.mark.slow

PARENT_SCRIPT = """
import os
from job import report_until_cancelled
from tomolens.workflows.execution.subprocess_rpc import WorkerProcess

WorkerProcess().call(report_until_cancelled, progress=lambda: os._exit(0))
"""
JOB_MODULE = """
from tomolens.core.errors import Cancelled

def report_until_cancelled(progress):
    try:
        progress()
    except Cancelled:
        print("cancelled", flush=True)
"""


def test_worker_exception_is_raised_in_the_parent_and_logged_by_the_worker():
    with WorkerProcess() as worker, pytest.raises(TypeError):
        worker.call(int, "Doe")
    text = get_log_path().read_text()
    assert "TypeError" in text
    assert f"process {os.getpid()}\n" not in text


def test_worker_is_cancelled_and_exits_when_its_parent_exits(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    # The worker inherits stderr, so `run` returns only when the worker has exited too.
    result = subprocess.run([sys.executable, "-c", PARENT_SCRIPT], capture_output=True, text=True, timeout=60)
    assert result.stderr.split() == ["cancelled"]
