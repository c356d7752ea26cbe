#!/usr/bin/env bash
# Installs the environment if necessary and runs the tests. Arguments are passed to pytest.
source "$(dirname "$0")/setup.sh"
cd "$root"
exec python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
