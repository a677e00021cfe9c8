#!/bin/sh
# Installs Airflow and this checkout into an environment of their own, and runs the example DAG
# against an S3 server on loopback. Only pip uses the network.
#
#     examples/airflow/run.sh [VENV]      name a folder to keep the environment for next time
set -eu

root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
venv=${1:-$scratch/venv}

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile "apache-airflow>=3,<4" "$root"
PYTHONPATH=$root "$venv/bin/python" "$root/examples/airflow/trial.py" "$scratch/airflow"
