"""Dispatch, combine, failover and the gRPC service."""
