#!/usr/bin/env bash
# The nixl extra, which is too large to install for the demo and the quick tests. It goes in .venv.
set -euo pipefail
.venv/bin/pip install --quiet --constraint .venv/constraints.txt nixl
mkdir -p "$1"
