"""`tensorferry doctor`."""

import json
import os
import subprocess
import sys

import pytest

from helpers import PATIENCE, WINDOWS
from test_staging import AS_USERS_HAVE_IT, contexts_in


def doctor(*arguments, **environment):
    command = [sys.executable, "-m", "tensorferry", "doctor", *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stderr == ""
    return result.returncode, json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_it_says_why_memory_is_staged_and_tests_only_the_gpus_asked_for(tmp_path):
    environment = AS_USERS_HAVE_IT | {"SIMULATED_PROFILE": "import-zeros", "SIMULATED_LOG": str(tmp_path / "log")}
    code, report = doctor("--json", "--gpu", "cuda:2", **environment)
    assert code == 0 and report["healthy"] and report["platform"]["system"] == ("Windows" if WINDOWS else "WSL2")
    assert report["driver"]["cuda_version"] == "13.0" and report["limits"]["pin_budget_bytes"] > 0
    assert [gpu.get("self_test") for gpu in report["gpus"]] == [None, None, "passed", None]
    gpu = report["gpus"][2]
    assert (gpu["transport"], gpu["sharing"], gpu["driver_claims_sharing"]) == ("staged", False, True)
    assert "held zeros" in gpu["sharing_reason"] and gpu["uuid"].startswith("GPU-a2a2")
    assert len(contexts_in(tmp_path / "log")) == (tmp_path / "log").read_text().count("context 2") == 4


def test_it_fails_where_a_forced_transport_gives_zeros():
    environment = AS_USERS_HAVE_IT | {"SIMULATED_PROFILE": "import-zeros", "TENSORFERRY_CUDA_TRANSPORT": "shared"}
    code, text = doctor(**environment)
    assert (
        code == 1 and "failed: ValueError: a received tensor holds zeros" in text and "Simulated GPU, 1.0 GiB" in text
    )


def test_it_works_without_a_driver_and_names_a_gpu_that_is_not_there():
    code, text = doctor(TENSORFERRY_CUDA_DRIVER="no such driver \N{SNOWMAN}", PYTHONIOENCODING="ascii")
    assert code == 0 and "Self-test    passed" in text and "no usable CUDA driver" in text
    code, report = doctor("--json", "--gpu", "7", **AS_USERS_HAVE_IT)
    assert code == 1 and report["problems"] == ["there is no cuda:7: this process sees 4 GPU(s)"]


@pytest.mark.gpu
def test_the_two_process_test_passes_on_a_real_gpu():
    code, report = doctor("--json", WSL_DISTRO_NAME="test", TENSORFERRY_CUDA_TRANSPORT="auto")
    gpu = report["gpus"][0]
    assert (code, gpu["transport"], gpu["sharing_reason"]) == (0, "staged", "the two-process test passed")
