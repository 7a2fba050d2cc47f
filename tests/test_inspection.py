import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import gpt1_jax
from gpt1_jax import GPT, Model, ModelConfig, Tokenizer, UserError

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- & 春 @DATA@'


def test_inspect_agrees_with_logits_and_score(trained):
    seen = trained.inspect("the cat sat")
    assert seen.tokens == list("the cat sat")
    assert (seen.hidden_states.shape, seen.attention.shape) == ((2, 11, 32), (1, 2, 11, 11))
    np.testing.assert_allclose(seen.attention.sum(-1), 1, rtol=1e-5)
    assert not np.triu(seen.attention, 1).any() and np.isnan(seen.log_probs[0])
    assert seen.log_probs[1:].sum() == pytest.approx(trained.score("the cat sat")[0], rel=1e-5)
    likeliest = trained.tokenizer.decode(trained.logits([seen.ids])[0].argmax(-1))
    assert "".join(guesses[0][0] for guesses in seen.guesses[-1]) == likeliest


@pytest.mark.parametrize("lines", [False, True])
def test_embed_is_the_mean_last_hidden_state(trained, lines):
    model = Model(trained.network, trained.params, trained.tokenizer, lines)
    room = 32 - lines
    texts = ["t", "the cat sat", ("the dog ran on a hill. " * 3)[: room + 5], "the cat sat"]
    expected = []
    for text in texts:
        parts = filter(None, [text[:room], text[room:]])
        states = [model.inspect(part).hidden_states[-1, lines:] for part in parts]
        expected.append(np.concatenate(states).mean(0))
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-5)
    assert model.embed([]).shape == (0, 32)
    with pytest.raises(UserError, match="Text 2 is empty"):
        model.embed(["a", ""])


def test_the_command_prints_surprise_and_likely_tokens(gpt1, trained):
    status, printed, _ = gpt1("inspect", trained.name, "--prompt", "the\n")
    _, first, second, *rest = printed.splitlines()
    bits = -trained.inspect("the\n").log_probs[1] / np.log(2)
    assert status == 0 and second.split()[:2] == ["'h'", f"{bits:.1f}"]
    assert first.count("%") == 3 and rest[-1].startswith(r"'\n'")


def test_the_page_works_in_a_browser_and_keeps_text_as_text(gpt1, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    # Whole words as tokens, so that markup reaches the page in one piece.
    tokenizer = Tokenizer.train_bpe([HOSTILE] * 2, 300)
    tokenizer.pipeline.add_tokens(HOSTILE.split(" ")[:3])
    tokenizer = Tokenizer(tokenizer.pipeline)
    config = ModelConfig(2, 12, 3, 64, vocab_size=tokenizer.vocab_size, init_std=0.5)
    model = Model(GPT(config), gpt1_jax.init(config), tokenizer)
    model.export(tmp_path / "model")
    assert gpt1("inspect", "model", "--prompt", HOSTILE, "--out", "page.html")[0] == 0

    # The test plays the reader: it chooses the second layer, its third head and the fourth token.
    with (tmp_path / "page.html").open("a") as page:
        page.write("""<script>
            byId("layer").value = 1; byId("layer").dispatchEvent(new Event("change"));
            byId("maps").children[2].click(); byId("surprise").children[3].click();
        </script>""")
    flags = "headless disable-gpu no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update disable-quic dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/b"]
    command.append((tmp_path / "page.html").as_uri())
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout

    assert "<title>Inside the model</title>" in dom and "<img" not in dom
    [row] = re.findall(r'(?s)<div id="attention">(.*?)</div>', dom)
    shares, tokens = zip(*re.findall(r'title="(\d+)%"[^>]*>([^<]*)</button>', row))
    assert "".join(map(html.unescape, tokens)) == HOSTILE
    expected = 100 * model.inspect(HOSTILE).attention[1, 2, 3]
    np.testing.assert_allclose(np.array(shares, int), expected, atol=1)
    assert dom.count("<canvas") == 3 and dom.count("<tr>") == 3
