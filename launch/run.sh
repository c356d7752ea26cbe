#!/usr/bin/env bash
# Installs the environment if necessary and trains. Without arguments, it trains the demo.
#   launch/run.sh --config=configs/raf.py --config.data.dir=raf_ml
source "$(dirname "$0")/setup.sh"
exec python -m rankmatch_jax.main "$@"
