#!/usr/bin/env bash
# The real llm-compressor, auto-round and torchao, which need an older transformers than moeserve's.
set -euo pipefail
.venv/bin/python -m venv "$1"
"$1/bin/pip" install --quiet "$(grep '^torch==' constraints.txt)" \
    llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1 torchao==0.18.0
