#!/usr/bin/env bash
# Regenerates moeserve/v1 from the proto files.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tests/tools/protoc.sh .tools/protoc
protoc() { .tools/protoc/bin/python -m grpc_tools.protoc --proto_path=protos "$@"; }
protoc --python_out=. --pyi_out=. protos/moeserve/v1/*.proto
protoc --grpc_python_out=. protos/moeserve/v1/{experts,admin}.proto
