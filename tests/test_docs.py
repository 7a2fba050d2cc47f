import re
import shlex
from pathlib import Path

import pytest

from gpt1_jax.cli.arguments import parse_config, parse_model_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())
    exec("\n".join(blocks), {})
    assert "'probabilities': {'False'" in capsys.readouterr().out


def test_a_layer_is_added_as_the_page_says(gpt1, tmp_path):
    page = (ROOT / "docs/changing.md").read_text()
    for name, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", page):
        (tmp_path / name).write_text(code)
    commands = re.findall(r"(?m)^gpt1 (.*mine.*)$", page)
    results = [gpt1(*shlex.split(command)) for command in commands]
    assert [status for status, _, _ in results] == [0, 0, 0]
    assert "extra.weight" in results[0][1]


def test_every_command_in_the_docs_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"(?m)^gpt1 (\w+) ?(.*)$", text)
    assert len(commands) > 15
    for command, rest in commands:
        words = shlex.split(rest.partition(" > ")[0], comments=True)
        trains = command in ("train", "finetune", "prepare")
        (parse_config if trains else parse_model_command)(command, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_poem_recipe_picks_quatrains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    poem = "床前明月光，疑是地上霜。举头望明月，低头思故乡。"
    rows = [f'"静夜思","唐","李白","{text}"\n' for text in (poem, poem, poem * 2, poem[:12])]
    Path("Poetry").mkdir()
    Path("Poetry/唐.csv").write_text("".join(rows), "utf-8")
    [recipe] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/data.md").read_text())
    exec(recipe, {})
    assert Path("poems.txt").read_text("utf-8") == re.sub("[，。]", "", poem)
