"""`gpt1 parity`: the one command that reaches into the PyTorch reference."""

import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpt1_jax.cli.user_code import import_class
from gpt1_jax.errors import RunError, require


def parity(flags: dict[str, Any]) -> None:
    require(bool(flags["MODEL"]) != bool(flags["config"]), "Give a MODEL or --config, not both.")
    require(find_spec("torch"), "gpt1 parity needs PyTorch. Install the torch extra.")
    from gpt1_torch.parity import compare_model

    classes = import_class(flags["network"]), import_class(flags["reference"])
    rows = compare_model(flags["MODEL"], flags["config"], flags["data"], *classes)
    width = max(len(row.name) for row in rows)
    print(f"{'compared':10}{'':{width}}  largest error  tolerance")
    for row in rows:
        verdict = "" if row.agrees else "  differs"
        print(f"{row.kind:10}{row.name:{width}}  {row.error:13.1e}  {row.tolerance:9.0e}{verdict}")
    if flags["json"]:
        results = [asdict(row) | {"agrees": row.agrees} for row in rows]
        Path(flags["json"]).expanduser().write_text(json.dumps(results, indent=1), encoding="utf-8")
    if first := next((row for row in rows if not row.agrees), None):
        raise RunError(f"JAX and PyTorch first differ in the {first.kind} of {first.name}.")
    print(f"JAX and PyTorch agree in all {len(rows)}.")
