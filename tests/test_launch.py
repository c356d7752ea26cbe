"""Tests the launch scripts with mocks of Python, nvidia-smi and Slurm."""

import os
import signal
import subprocess
import time

import pytest

from tests.helpers import ROOT

MOCK_PYTHON = """
if [[ $2 == venv ]]; then mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; exit; fi
if [[ $1 == -c ]]; then echo 0; exit; fi
echo "$*" >>"$LOG"
if [[ $2 == pip ]]; then sleep 0.3; exit; fi
if [[ $2 == benchmarks.compare ]]; then exit; fi
trap '' TERM
echo $$ >>"$LOG.workers"
exec sleep 60
"""


@pytest.fixture
def launch(tmp_path):
    def start_script(script, *arguments, tools=(), **environment):
        bin_directory = tmp_path / f"bin-{'-'.join(tools)}"
        mock_scripts = {
            "python3": MOCK_PYTHON,
            "nvidia-smi": "exit 1",
            "srun": 'echo "srun $*" >>"$LOG"',
            "scontrol": "echo node1",
        }
        for name, body in (mock_scripts | dict.fromkeys(tools, "echo 0")).items():
            if not (bin_directory / name).exists():
                bin_directory.mkdir(exist_ok=True)
                (bin_directory / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
                (bin_directory / name).chmod(0o755)
        base_environment = {
            "PATH": f"{bin_directory}:/usr/bin:/bin",
            "RANKMATCH_VENV": str(tmp_path / "venv"),
            "LOG": str(tmp_path / "log"),
        }
        return subprocess.Popen(
            ["bash", f"launch/{script}", *arguments], cwd=ROOT, env=base_environment | environment
        )

    return start_script


def test_setup_on_slurm_installs_once_with_cuda(launch, tmp_path):
    assert [p.wait() for p in [launch("setup.sh", tools=["sbatch"]) for _ in range(3)]] == [0, 0, 0]
    assert launch("setup.sh").wait() == 0
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node1", "SLURM_CPUS_PER_TASK": "8"}
    assert launch("slurm.sh", tools=["nvidia-smi"], **job).wait() == 0
    install, run = (tmp_path / "log").read_text().splitlines()
    assert "[cuda," in install and "--cpus-per-task=8" in run


@pytest.mark.parametrize("flag", ["--help", "--list"])
def test_benchmark_help_flags_skip_peer_install(launch, tmp_path, flag):
    assert launch("benchmark.sh", flag).wait(20) == 0
    _, *calls = (tmp_path / "log").read_text().splitlines()
    assert calls == [f"-m benchmarks.compare {flag}"]


def test_local_more_workers_than_gpus_shares_gpus(launch, tmp_path):
    assert launch("setup.sh").wait() == 0
    record = 'echo "$CUDA_VISIBLE_DEVICES $XLA_PYTHON_CLIENT_PREALLOCATE" >>"$LOG.gpus"'
    (tmp_path / "venv/bin/python").write_text(f"#!/usr/bin/env bash\n{record}\n")
    environment = {"CUDA_VISIBLE_DEVICES": "2,5", "WORKERS": "3"}
    assert launch("local.sh", "main", **environment).wait(20) == 2
    assert launch("local.sh", "sweep", **environment).wait(20) == 0
    workers = sorted((tmp_path / "log.gpus").read_text().splitlines())
    assert workers == ["2 false", "2 false", "5 false"]


def test_local_sigint_kills_workers_that_ignore_sigterm(launch, tmp_path):
    launcher, file = launch("local.sh", "main", WORKERS="2"), tmp_path / "log.workers"
    while not file.exists() or len(file.read_text().split()) < 2:
        assert launcher.poll() is None
        time.sleep(0.02)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(20) == 130
    time.sleep(0.2)
    for worker in file.read_text().split():
        assert not os.path.exists(f"/proc/{worker}/cwd")
