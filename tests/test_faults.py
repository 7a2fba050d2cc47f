"""Real processes, killed and starved. GPT1_KILLS sets how many times each kind of run is killed."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from gpt1_jax.storage.run_folder import RunFolder
from gpt1_jax.storage.stored_model import read_weights

resource = pytest.importorskip("resource", reason="Windows has none of these signals and limits")

KILLS = int(os.environ.get("GPT1_KILLS", 3))
STEPS = 200 + 20 * KILLS


@pytest.fixture
def start():
    """Starts a command on `devices` CPU devices, and leaves no process behind."""
    processes = []

    def start(words, devices=1, **variables):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-m", "gpt1_jax", *map(str, words)]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, env=environment | variables, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(params=["train", "finetune"])
def command(request, tiny, trained, corpus_file, tmp_path):
    loop = f"--train.steps={STEPS}", "--train.checkpoint_every=5", "--train.eval_every=20"
    if request.param == "train":
        return ["train", *flags(tiny), *loop]
    rows = [f"{line[:11]},{'cat' in line}" for line in corpus_file.read_text().splitlines()]
    (tmp_path / "t.csv").write_text("\n".join(["text,label", *rows]))
    return ["finetune", trained.name, "--task=classification", f"--train={tmp_path}/t.csv", *loop]


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def finish(process, status=0):
    log = process.communicate(timeout=200)[1]
    assert process.returncode == status and "Traceback" not in log, log
    return log


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def newest(folder):
    return max(RunFolder(folder).checkpoints.steps(), default=0)


def outcome(folder):
    run = RunFolder(folder)
    records = [
        {k: v for k, v in r.items() if k not in ("time", "tokens_per_s")} for r in run.records()
    ]
    return records, run.checkpoints.read(newest(folder)), read_weights(run.weights_file)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux limits another process")
def test_kills_signals_and_a_full_disk_change_nothing(start, command, tmp_path):
    began = time.monotonic()
    finish(start([*command, f"--out={tmp_path / 'calm'}"]))
    out, rng, seconds = tmp_path / "troubled", random.Random(0), time.monotonic() - began
    command = [*command, f"--out={out}"]

    def running():
        before, process = newest(out), start(command)
        wait_until(lambda: newest(out) > before, process)
        return process

    for kill in range(KILLS):
        if kill % 3 == 0:  # somewhere in start-up or in restoring
            process = start(command)
            time.sleep(rng.uniform(0, min(1.5, seconds / 4)))
        elif kill % 3 == 1:  # in the middle of a save
            process = running()
            time.sleep(0.02)
            wait_until(lambda: any((out / "checkpoints").glob(".*.partial*")), process)
        else:
            process = running()
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        finish(process, -signal.SIGKILL)

    for number in signal.SIGINT, signal.SIGTERM:
        process = running()
        process.send_signal(number)
        log = finish(process, 128 + number)
        assert f"Saved step {newest(out):,}." in log

    process = running()
    process.send_signal(signal.SIGSTOP)
    limit = ((out / "metrics.jsonl").stat().st_size + 8000,) * 2  # room for all but a checkpoint
    assert "Another process" in finish(start(command), 2)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limit)
    process.send_signal(signal.SIGCONT)
    assert "File too large" in finish(process, 1)

    assert "damaged" not in finish(start(command))
    assert [record["step"] for record in outcome(out)[0]] == list(range(1, STEPS + 1))
    np.testing.assert_equal(outcome(out), outcome(tmp_path / "calm"))


def test_divergence_stops_the_run(start, command, tmp_path):
    wild = "--optim.lr=1e9", "--optim.weight_decay=1e3", f"--out={tmp_path / 'run'}"
    assert "Try a lower optim.lr" in finish(start([*command, *wild]), 1)


@pytest.mark.parametrize(
    "layout, slurm", [("--train.shard=true", False), ("--train.parallel=pmap", True)]
)
def test_two_hosts_equal_one_device_and_survive_a_kill(start, tiny, tmp_path, layout, slurm):
    steady = {"model.dropout": 0, "train.steps": 50, "train.batch_size": 7, "optim.lr": 1e-3}
    command, out = ["train", *flags(tiny | steady)], tmp_path / "two"

    def start_hosts():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words = [*command, layout, f"--out={out}"]
        if slurm:  # JAX derives the coordinator's port from the job's id
            job = {"SLURM_JOB_ID": str(port), "SLURM_STEP_NODELIST": "127.0.0.1"}
            job |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
            job |= {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
            return [start(words, 2, **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
        words += [f"--cluster.coordinator=127.0.0.1:{port}", "--cluster.processes=2"]
        return [start([*words, f"--cluster.process_id={n}"], 2) for n in "01"]

    first, second = start_hosts()
    wait_until(lambda: newest(out), first)
    second.kill()
    assert first.wait(120) != 0 and newest(out) < 50
    logs = [finish(host) for host in start_hosts()]
    assert "on 4 x cpu" in logs[0] and "Resuming" in logs[0] and "step" not in logs[1]

    finish(start([*command, f"--out={tmp_path / 'one'}"]))
    for two, one in zip(outcome(out)[0], outcome(tmp_path / "one")[0], strict=True):
        assert two == pytest.approx(one, rel=1e-3)
    assert "Resuming" in finish(start([*command, f"--out={out}", "--train.steps=51"]))
