import re
from pathlib import Path

import nbclient
import nbformat


def test_the_tour_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    shown = "".join(x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs)
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 2
    assert "sample:" in shown and "JAX and PyTorch agree" in shown, shown
    assert re.findall(r"(?m)^(\w+) \(\d+%\): ", shown) == ["code", "prose"]
    assert re.findall(r"'label': '(\w+)'", shown) == ["code", "prose"]
