import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/check_gpu.py"


def test_the_rehearsal_goes_on_after_a_failure_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")

    def check(*flags):
        command = [sys.executable, SCRIPT, "--small", f"--out={tmp_path}", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        results = json.loads((tmp_path / "results.json").read_text())
        return done, [each["verdict"] for each in results.values()]

    done, verdicts = check("--only", "generate", "machine")  # with no model to generate from
    assert done.returncode == 1 and verdicts[:4] == ["passed", "not run", "not run", "failed"]
    done, verdicts = check("--minutes=0.001")
    assert done.returncode == 1 and verdicts[1] == "out of time"
    done, verdicts = check()
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and set(verdicts) == {"passed"}, report
    assert "machine" not in done.stdout and "torch eager" in report
