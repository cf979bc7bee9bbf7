#!/usr/bin/env bash
# Regenerates moeserve/v1 from the proto files. This grpcio-tools is the newest whose stubs load
# under protobuf 5.29, which is the oldest that vLLM accepts.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=.tools/protoc
if ! "$tools/bin/python" -c 'import grpc_tools' 2>/dev/null; then
  python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.71.0
fi
protoc() { "$tools/bin/python" -m grpc_tools.protoc --proto_path=protos "$@"; }
protoc --python_out=. --pyi_out=. protos/moeserve/v1/*.proto
protoc --grpc_python_out=. protos/moeserve/v1/{experts,admin}.proto
