#!/usr/bin/env bash
# Helm, a Kubernetes API server and promtool, for the tests of the chart and the alert rules.
set -euo pipefail
rm -rf "$1"
micromamba create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge \
  kubernetes-helm kubernetes-server kubernetes-client etcd prometheus redis-server
