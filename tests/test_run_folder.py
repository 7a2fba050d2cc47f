"""Whatever is done to a run, in whatever order, its best weights and the user's files survive."""

import os
import random
import shutil
import threading
from pathlib import Path

import pytest

import gpt1_jax
from gpt1_jax.storage.checkpoints import Checkpoints
from gpt1_jax.storage.run_folder import RunFolder

NAMES = ["run[2]", "my run", "#1", "a*b", "春眠", "[x] y"]
SEQUENCES, ACTIONS = int(os.environ.get("GPT1_SEQUENCES", 4)), 14


class World:
    """A user, a run, and what that user knows to be true of it."""

    def __init__(self, gpt1, tiny, root, seed, monkeypatch):
        self.gpt1, self.root, self.rng, self.monkeypatch = (
            gpt1,
            root,
            random.Random(seed),
            monkeypatch,
        )
        (root / "val.txt").write_text("the fox hid near a hill.\nthe cat sat on a mat.\n" * 2)
        (root / "t.csv").write_text("text,label\n" + "the cat,a\nthe dog,b\n" * 4)
        # So high a rate makes the best step another than the last.
        self.settings = tiny | {"train.steps": 6, "train.eval_every": 2, "optim.lr": 0.3}
        self.settings["data.val_path"] = root / "val.txt"
        self.out, self.best, self.mine = self.new_name(), None, {}

    def new_name(self):
        names = (self.root / self.rng.choice(NAMES) / self.rng.choice(NAMES) for _ in range(999))
        path = next(path for path in names if not path.exists())
        path.parent.mkdir(exist_ok=True)
        return path

    def command(self, *words, refusal=None, **settings):
        status, _, log = self.gpt1(*words, **settings)
        assert status == (2 if refusal else 0), log
        assert not refusal or (
            log.splitlines()[-1].startswith("error: ") and refusal in log.splitlines()[-1]
        ), log

    def is_stuck(self):
        return RunFolder(self.out).weights_file.exists() and not self.whole_steps()

    def whole_steps(self):
        folders = [
            self.out / "checkpoints" / str(n) for n in RunFolder(self.out).checkpoints.steps()
        ]
        return [int(x.name) for x in folders if (x / "manifest.json").read_bytes() != b"?"]

    def has_model(self):
        return RunFolder(self.out).weights_file.exists() or bool(self.whole_steps())

    def train(self):
        refusal = "no whole checkpoint" if self.is_stuck() else None
        self.command("train", refusal=refusal, out=self.out, **self.settings)

    def extend(self):
        self.settings["train.steps"] += 4
        self.train()

    def kill(self):
        """The folder goes back to how it stood before some rename, as a kill would have left it."""
        countdown, frozen, lock = [self.rng.randrange(12)], self.root / "frozen", threading.Lock()

        def watched(rename):
            def renaming(path, target):
                with lock:
                    countdown[0] -= self.out.resolve() in Path(target).resolve().parents
                    if countdown[0] == -1 and not frozen.exists():
                        shutil.copytree(self.out, frozen, ignore=shutil.ignore_patterns("*.lock"))
                return rename(path, target)

            return renaming

        with self.monkeypatch.context() as patch:
            for name in "rename", "replace":
                patch.setattr(Path, name, watched(getattr(Path, name)))
            self.extend()
        if frozen.exists():
            shutil.rmtree(self.out)
            frozen.rename(self.out)

    def delete_checkpoint(self, harm=shutil.rmtree):
        if steps := RunFolder(self.out).checkpoints.steps():
            harm(self.out / "checkpoints" / str(self.rng.choice(steps)))
            if not RunFolder(self.out).weights_file.exists():
                self.best = None  # the user may have destroyed its only copy

    def damage_checkpoint(self):
        self.delete_checkpoint(lambda folder: (folder / "manifest.json").write_bytes(b"?"))

    def move(self, how=shutil.move):
        if self.out.exists():
            old, self.out = self.out, Path(how(self.out, self.new_name()))
            self.mine = {
                self.out / x.name if x.parent == old else x: t for x, t in self.mine.items()
            }

    def copy(self):
        self.move(shutil.copytree)

    def add_own_file(self):
        if self.has_model():
            self.mine[self.out / "notes.txt"] = text = str(self.rng.random())
            (self.out / "notes.txt").write_text(text)

    def load_while_training(self):
        if not self.whole_steps():
            return
        errors, done = [], threading.Event()

        def load():
            while not done.is_set():
                try:
                    RunFolder(self.out).best_checkpoint()
                    RunFolder(self.out).read_model()
                except Exception as error:
                    errors.append(error)

        loader = threading.Thread(target=load)
        loader.start()
        try:
            self.extend()
        finally:
            done.set()
            loader.join()
        assert not errors

    def finetune(self):
        if self.has_model():
            words = (
                "finetune",
                self.out,
                "--task=classification",
                "--train=t.csv",
                "--train.steps=1",
            )
            self.command(*words, out=self.out, refusal="starts from")
            self.command(*words, out=self.new_name())

    def export(self):
        if self.has_model():
            self.command("export", self.out, self.out, refusal="not empty")
            self.command("export", self.out, self.new_name())

    def change_a_setting(self):
        if self.has_model():
            self.settings["train.seed"] = self.settings.get("train.seed", 0) + 1
            self.command("train", refusal="--fresh", out=self.out, **self.settings)
            before, self.best = set(self.out.parent.iterdir()), self.loss_of(self.out)
            self.command("train", "--fresh", out=self.out, **self.settings)
            [aside] = set(self.out.parent.iterdir()) - before
            assert self.loss_of(aside) == self.best
            self.best = None

    def loss_of(self, folder):
        return gpt1_jax.load(folder).evaluate(self.root / "val.txt")["loss"]

    def check(self):
        assert {path: path.read_text() for path in self.mine} == self.mine
        if not self.has_model():
            assert self.best is None
            return
        run, loss = RunFolder(self.out), self.loss_of(self.out)
        claimed = run.published() or run.best_checkpoint()[0]
        assert loss == pytest.approx(claimed["val_loss"], rel=1e-4)
        kept = [r["val_loss"] for r in run.records() if r["step"] in self.whole_steps()]
        assert loss <= min([*kept, self.best or loss]) * (1 + 1e-4)
        self.best = loss


DEEDS = """train extend kill kill delete_checkpoint damage_checkpoint move copy add_own_file
load_while_training finetune export change_a_setting"""


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_any_sequence_of_deeds(gpt1, tiny, tmp_path, monkeypatch, seed):
    world = World(gpt1, tiny, tmp_path, seed, monkeypatch)
    for deed in ["kill", *world.rng.choices(DEEDS.split(), k=ACTIONS)]:
        print(deed, world.out)
        getattr(world, deed)()
        world.check()


def test_a_checkpoint_that_is_pruned_as_it_is_read(run_copy, monkeypatch, caplog):
    (run_copy / "model.safetensors").unlink()
    read = Checkpoints.read

    def pruned_first(self, step, prefix=""):
        if step == 20:
            shutil.rmtree(self.folder / "20")
        return read(self, step, prefix)

    monkeypatch.setattr(Checkpoints, "read", pruned_first)
    assert RunFolder(run_copy).best_checkpoint()[0]["step"] == 10 and not caplog.records


def test_fresh_starts_the_same_run_again(gpt1, tiny, tmp_path):
    for words in [], ["--fresh"]:
        status, _, log = gpt1("train", *words, **tiny)
    assert status == 0 and "Moved the earlier run" in log and "step 20/20" in log
    new, old = sorted((tmp_path / "runs").iterdir())
    assert old.name == f"{new.name}.old1" and gpt1("generate", old)[0] == 0


@pytest.mark.parametrize(
    "file, content, message",
    [("metrics.jsonl", b'{"step": 1\n', "line 1 is damaged"), ("metrics.jsonl", b"3\n", "line 1")]
    + [("config.yaml", b"\0\0", "config.yaml is missing or damaged")],
)
def test_a_damaged_file_is_named(gpt1, tiny, run_copy, file, content, message):
    (run_copy / file).write_bytes(content)
    status, _, log = gpt1("train", out=run_copy, **tiny)
    assert status == 2 and message in log and (run_copy / file).read_bytes() == content


def test_models_that_differ_in_one_weight_get_two_runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = {"task.name": "classification", "train.steps": 1}
    task["task.train"] = [{"text": "cat", "label": 0}, {"text": "dog", "label": 1}]
    other, up = gpt1_jax.load(trained.name), trained.params["blocks_0"]["mlp"]["up"]
    other.params["blocks_0"]["mlp"]["up"]["weight"] = up["weight"].at[1, 1].add(1)
    assert gpt1_jax.finetune(trained, task).name != gpt1_jax.finetune(other, task).name
