#!/usr/bin/env bash
# This grpcio-tools is the newest whose stubs load under protobuf 5.29, the oldest that vLLM accepts.
set -euo pipefail
if ! "$1/bin/python" -c 'import grpc_tools' 2>/dev/null; then
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet grpcio-tools==1.71.0
fi
