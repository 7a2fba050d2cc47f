"""The class that FILE.py:CLASS names. Code is imported only when the user names it so."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from gpt1_jax.errors import require


def import_class(name: str | None) -> Any:
    if name is None:
        return None
    file, _, class_name = name.rpartition(":")
    path = Path(file).expanduser()
    require(path.suffix == ".py", f"Name a class as FILE.py:CLASS, not as {name}.")
    require(path.is_file(), f"There is no file {file}.")
    # As for a script, the file may import those beside it.
    sys.path.append(str(path.resolve().parent))
    spec: Any = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = getattr(module, class_name, None)
    require(isinstance(found, type), f"{file} has no class {class_name}.")
    return found
