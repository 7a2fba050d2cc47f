"""Imports run one way, and the framework-free modules stay so."""

import ast
import subprocess
import sys
from pathlib import Path

import gpt1_jax

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"errors"},
    {"config"},
    {"runtime"},
    {"model", "data", "storage"},
    {"inference"},
    {"training"},
    {"api"},
    {"cli", "__main__", "__init__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "gpt1_jax").rglob("*.py"):
        layer = path.relative_to(ROOT / "gpt1_jax").parts[0].removesuffix(".py")
        for package, *rest in imports(path):
            assert package not in ("torch", "transformers", "pickle"), path
            assert package != "gpt1_torch" or path == ROOT / "gpt1_jax/cli/parity.py"
            if package == "gpt1_jax" and rest:
                assert RANK[rest[0]] <= RANK[layer], f"{path} imports {rest}"
            if layer == "model" and rest[:2] != ["data", "batch"]:
                assert not {package, *rest[:1]} & {"optax", "orbax", "data", "storage"}, path
            if layer in ("config", "data"):
                assert package not in ("jax", "flax", "optax"), path


def test_only_the_names_that_users_import_lie_loose():
    loose = {path.stem for path in (ROOT / "gpt1_jax").glob("*.py")}
    assert loose == {"__init__", "__main__", "api", "errors", "runtime"}


def test_the_model_file_knows_no_fast_path():
    assert not any("fast" in name for name in imports(ROOT / "gpt1_jax/model/gpt.py"))


def test_the_reference_the_data_and_the_parser_load_no_jax():
    code = "import sys, gpt1_jax.cli.main, gpt1_torch.train; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_every_public_name_exists():
    assert all(getattr(gpt1_jax, name).__name__ == name for name in gpt1_jax.__all__)
