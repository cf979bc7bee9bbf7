#!/usr/bin/env bash
# Helm, Kubernetes, Redis, Prometheus and grpcurl, for the tests of the chart and of monitoring.
set -euo pipefail
rm -rf "$1"
micromamba create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge \
  kubernetes-helm kubernetes-server kubernetes-client etcd prometheus redis-server grpcurl
