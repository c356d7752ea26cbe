#!/usr/bin/env bash
# Runs every experiment of both papers on this machine's GPUs, with each data set in data/NAME.
# Runs whose data is missing are reported and skipped. Arguments are passed to each sweep.
status=0
for name in rankmatch_{tables,ablation,sensitivity} clss_{pde,ixi,agedb} pde_path; do
    "$(dirname "$0")/local.sh" sweep --config="$name" "$@" || status=$?
done
exit $status
