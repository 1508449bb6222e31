"""ONNX Runtime's telemetry is disabled in every process that runs emovote.

No test runs ONNX Runtime with telemetry enabled: an import hook in each child process rejects such an import.
"""

import os
import subprocess
import sys

import pytest

IMPORT_HOOK = """
import os, sys

class ImportGuard:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime":
            if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
                raise SystemExit("onnxruntime was about to start with telemetry enabled")
            with open(os.environ["IMPORT_LOG"], "a") as log:
                print(os.getpid(), file=log)

sys.meta_path.insert(0, ImportGuard())
"""


@pytest.fixture
def run_python(tmp_path):
    """Run Python without ORT_DISABLE_TELEMETRY, and return its result and the PIDs that imported onnxruntime."""
    home, import_log = tmp_path / "home", tmp_path / "imports.log"
    home.mkdir()
    import_log.touch()
    (tmp_path / "sitecustomize.py").write_text(IMPORT_HOOK)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    environment |= {
        "HOME": str(home),
        "IMPORT_LOG": str(import_log),
        "EMOVOTE_CACHE": str(tmp_path / "cache"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
    }

    def run_process(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=300)
        assert not [*home.rglob("*onnxruntime*"), *home.rglob("deviceid*")]
        return result, set(import_log.read_text().split())

    return run_process


def test_the_import_guard_rejects_onnxruntime_without_emovote(run_python):
    # find_spec consults the guard, and loads nothing even if the guard is broken.
    result, _ = run_python("-c", "import importlib.util; importlib.util.find_spec('onnxruntime')")
    assert "about to start with telemetry enabled" in result.stderr


def test_the_command_line_disables_telemetry(run_python, speech, tmp_path):
    result, pids = run_python("-m", "emovote", "check", speech.parent, "--jobs", 1, ORT_DISABLE_TELEMETRY="0")
    assert (result.returncode, len(pids)) == (0, 1), result.stderr


def test_a_caller_that_imports_onnxruntime_after_emovote_has_no_telemetry(run_python):
    result, pids = run_python("-W", "error", "-c", "import emovote, onnxruntime")
    assert (result.returncode, len(pids)) == (0, 1), result.stderr


@pytest.mark.parametrize(
    "start_executor",
    [
        "from joblib.externals.loky import get_reusable_executor; executor = get_reusable_executor(1)",
        "from distributed import Client; executor = Client(n_workers=1, host='127.0.0.1', dashboard_address=None)",
    ],
    ids=["joblib", "dask"],
)
def test_a_worker_that_did_not_inherit_the_variable_disables_telemetry(run_python, start_executor):
    code = f"""
import os
{start_executor}
assert executor.submit(os.getenv, "ORT_DISABLE_TELEMETRY").result() is None
import numpy as np
from emovote.audio.segmentation.vad import FRAME_SAMPLES, VoiceActivityDetector
frames = np.zeros((2, FRAME_SAMPLES), np.float32)
executor.submit(VoiceActivityDetector().predict_frames, frames, np.zeros(2)).result()
print(executor.submit(os.getpid).result())
executor.shutdown()
"""
    result, pids = run_python("-c", code)
    assert pids == {result.stdout.strip()}, result.stderr


@pytest.mark.parametrize("variables", [{}, {"ORT_DISABLE_TELEMETRY": "1"}])
def test_a_caller_that_imported_onnxruntime_first_is_warned_if_telemetry_is_enabled(run_python, variables):
    code = """
import sys, types
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: print("events disabled"))
import emovote
"""
    result, _ = run_python("-c", code, **variables)
    assert result.returncode == 0
    assert ("events disabled" in result.stdout) == ("Import emovote first" in result.stderr) == (not variables)
