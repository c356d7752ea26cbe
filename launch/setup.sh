#!/usr/bin/env bash
# Sourced by the other launchers: creates the virtual environment on first use, and activates it.
# It installs JAX's CUDA build if there is an NVIDIA GPU or Slurm, whose login nodes have no GPU.
# RANKMATCH_VENV overrides its default path, .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${RANKMATCH_VENV:-$root/.venv}

extras=test,lint
if nvidia-smi -L >/dev/null 2>&1 || command -v sbatch >/dev/null; then extras=cuda,$extras; fi
expected_stamp="$extras $root $(cksum <"$root/pyproject.toml")"

is_installed() {
    local stamp
    stamp=$(cat "$venv/installed" 2>/dev/null) || return 1
    # A Slurm job never changes an environment that other jobs share.
    [[ $stamp == "$expected_stamp" || $stamp == "cuda,$expected_stamp" || -n ${SLURM_JOB_ID:-} ]]
}

if ! is_installed; then (
    mkdir -p "$venv"
    wait_seconds=0
    # mkdir is atomic across machines on any file system, so a directory serves as the lock.
    until mkdir "$venv/installing" 2>/dev/null; do
        if ((wait_seconds++ > 900)); then
            echo "Another process is installing. If it has exited, remove $venv/installing." >&2
            exit 1
        fi
        if ((wait_seconds == 1)); then echo "Waiting for the lock $venv/installing ..." >&2; fi
        sleep 1
    done
    trap 'rmdir "$venv/installing"' EXIT
    trap 'exit 130' INT TERM
    if ! is_installed; then
        echo "Installing into $venv ..." >&2
        "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root[$extras]"
        echo "$expected_stamp" >"$venv/installed"
    fi
); fi
export PATH=$venv/bin:$PATH
# pip wrote no bytecode, so Python must cache it; otherwise each process compiles JAX's source again.
unset PYTHONDONTWRITEBYTECODE
# Huge pages make the large buffers of a step on a CPU cheaper to map.
export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}
