#!/usr/bin/env bash
# The batch rows and the tests on a GPU:  bash bench/gpu.sh
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # the processes share the device

python3 -m bench L A-wild-reml B C D E F S U --ours --gpu
python3 -m pytest --quiet -n auto
