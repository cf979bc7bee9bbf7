#!/usr/bin/env bash
# The newest supported triton, for tests to put on PYTHONPATH in front of the pinned one.
set -euo pipefail
.venv/bin/pip install --quiet --upgrade --no-deps --target "$1" 'triton<3.10'
