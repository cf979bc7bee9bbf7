#!/usr/bin/env bash
# The real quantizers and torchao, in a venv of their own: they need an older transformers.
set -euo pipefail
.venv/bin/python -m venv "$1"
"$1/bin/python" -m pip install --quiet "$(grep '^torch==' constraints.txt)" \
    llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1 \
    nvidia-modelopt==0.47.0 torchao==0.18.0
