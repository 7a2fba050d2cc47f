import json

from benchmarks import paper


def test_an_interrupted_study_runs_only_what_is_left(tmp_path, monkeypatch, capsys):
    (tmp_path / "glue/SST-2").mkdir(parents=True)
    (tmp_path / "glue/SST-2/train.tsv").write_text("sentence\tlabel\n" + "good\t1\n" * 9)
    trained = []

    def gpt1(command, *words):
        if command == "eval":
            return json.dumps({"accuracy": len(trained) / 10, "interval": [0, 1]})
        assert not any("dev.tsv" in word for word in words)
        trained.append(words)
        if len(trained) == 3:
            raise KeyboardInterrupt
        [out] = [word.removeprefix("--out=") for word in words if word.startswith("--out=")]
        (tmp_path / out).mkdir()
        return out

    monkeypatch.setattr(paper, "_gpt1", gpt1)
    flags = [f"--data={tmp_path}", f"--out={tmp_path}/out", "--only=ablations", "--sst2_rows=5"]
    assert [paper.main(flags) for _ in range(2)] == [130, 0]
    assert len(trained) == 1 + len(paper.ABLATIONS) and trained[2] == trained[3]
    assert capsys.readouterr().out.count("| No auxiliary loss | 20.0 |") == 2
    assert (tmp_path / "out/ablations.png").exists()
