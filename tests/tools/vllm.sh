#!/usr/bin/env bash
# A venv in which the official vLLM wheel runs on a CPU, without its CUDA dependencies.
set -euo pipefail
venv=$1
.venv/bin/python -m venv "$venv"
install() { "$venv/bin/pip" install --quiet --no-warn-conflicts "$@"; }

install "$(grep '^torch' constraints.txt)"
install --no-deps vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 triton==3.9.0
"$venv/bin/python" - >"$venv/requirements.txt" <<'PY'
from importlib.metadata import requires

LEFT_OUT = """torch PyNv flashinfer apache-tvm tilelang nvidia nvtx fastsafe instanttensor quack
tokenspeed humming xgrammar"""
for line in requires("vllm"):
    if "extra ==" not in line and not line.startswith(tuple(LEFT_OUT.split())):
        print(line)
PY
install -r "$venv/requirements.txt" -e . -e tests/frontends/vllm_cpu
