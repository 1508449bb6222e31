"""Workers exit with their parent on every platform."""

import subprocess
import sys

import psutil
import pytest

WORKER_SCRIPT = """
import os, sys, time
from emovote.core.runtime.process import initialize_worker
parent_pid = int(sys.argv[1])
os.getppid = lambda: parent_pid  # as on Windows, where it never changes
initialize_worker(parent_pid)
print("ready", flush=True)
time.sleep(120)
"""


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_worker_exits_after_its_parent_is_killed_although_getppid_is_constant(is_reaped):
    with (
        psutil.Popen([sys.executable, "-c", "import time; time.sleep(120)"]) as parent,
        subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, str(parent.pid)], stdout=subprocess.PIPE) as worker,
    ):
        try:
            worker.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(0.7)
            parent.kill()
            if is_reaped:
                parent.wait()
            assert worker.wait(30) == 1
        finally:
            worker.kill()
            if parent.is_running():
                parent.kill()
