#!/usr/bin/env bash
# Benchmarks this library against the reference implementations in third_party/peers, and updates
# benchmarks/results.json.
#   launch/benchmark.sh --data=DIRECTORY [--only=ResNet]
# DIRECTORY contains pde, features and suite. To reuse existing environments for the
# references and for AutoGluon, set PEER_PYTHON and AUTOML_PYTHON to their interpreters.
source "$(dirname "$0")/setup.sh"

create_environment() {
    "${PYTHON:-python3}" -m venv "$root/.venv-$1" &&
        "$root/.venv-$1/bin/python" -m pip install --quiet --requirement "$root/third_party/peers/$2" >&2 &&
        echo "$root/.venv-$1/bin/python"
}
export PYTHONPATH=$root
case " $* " in *" --help "* | *" -h "* | *" --list "*) exec python -m benchmarks.compare "$@" ;; esac
benchmarks=$(python -m benchmarks.compare --list "$@")
peer_python=${PEER_PYTHON:-$(create_environment peers requirements.txt)}
if [[ $benchmarks == *AutoGluon* ]]; then
    automl_python=${AUTOML_PYTHON:-$(create_environment automl automl-requirements.txt)}
fi
exec python -m benchmarks.compare --peer="$peer_python" --automl="${automl_python:-}" "$@"
