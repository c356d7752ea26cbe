#!/usr/bin/env bash
# Starts one worker per GPU of this machine. WORKERS overrides the count; a sweep's workers
# then share the GPUs.
#   launch/local.sh main --config=configs/raf.py --workdir=runs/raf     one data-parallel run
#   launch/local.sh sweep --config=configs/sweeps/demo.py               one worker per run
source "$(dirname "$0")/setup.sh"
command=${1:?Expected main or sweep as the first argument.}
shift

gpus=()
if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
elif nvidia-smi -L >/dev/null 2>&1; then
    read -ra gpus <<<"$(nvidia-smi --query-gpu=index --format=csv,noheader | xargs)"
fi
workers=${WORKERS:-$((${#gpus[@]} > 0 ? ${#gpus[@]} : 1))}
if [[ ! $workers =~ ^[1-9][0-9]*$ ]]; then
    echo "WORKERS is '$workers'. Expected a positive integer." >&2
    exit 2
fi
if ((${#gpus[@]} > 0 && workers > ${#gpus[@]})); then
    if [[ $command == main ]]; then  # NCCL rejects two processes of one run on one GPU.
        echo "WORKERS is $workers. Expected at most ${#gpus[@]} for main, one per GPU." >&2
        exit 2
    fi
    # By default, the first JAX process on a GPU would preallocate 75% of its memory.
    export XLA_PYTHON_CLIENT_PREALLOCATE=${XLA_PYTHON_CLIENT_PREALLOCATE:-false}
fi
if [[ $command == main ]]; then
    export RANKMATCH_COORDINATOR=127.0.0.1:${PORT:-29517} RANKMATCH_PROCESSES=$workers
fi

# Background jobs ignore SIGINT, so this sends them SIGTERM, then SIGKILL after 5 seconds.
terminate_workers() {
    local attempt
    kill $(jobs -pr) 2>/dev/null || true
    for ((attempt = 0; attempt < 50; attempt++)); do
        if [[ -z $(jobs -pr) ]]; then return; fi
        sleep 0.1
    done
    kill -KILL $(jobs -pr) 2>/dev/null || true
}
trap terminate_workers EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
for ((worker = 0; worker < workers; worker++)); do
    affinity_prefix=()
    gpu=
    if ((${#gpus[@]} > 0)); then gpu=${gpus[worker % ${#gpus[@]}]}; fi
    if ((${#gpus[@]} == 0 && workers <= $(nproc))); then  # Pins workers to disjoint cores.
        cores="sorted(os.sched_getaffinity(0))[$worker::$workers]"
        affinity_prefix=(taskset --cpu-list "$(python -c "import os; print(*$cores, sep=',')")")
    fi
    CUDA_VISIBLE_DEVICES=$gpu RANKMATCH_PROCESS=$worker \
        "${affinity_prefix[@]}" python -m "rankmatch_jax.$command" "$@" &
done
status=0
for ((worker = 0; worker < workers; worker++)); do
    wait -n || status=$?
    # A failed worker aborts a data-parallel run, but not a sweep.
    if [[ $command == main && $status != 0 ]]; then break; fi
done
exit $status
