"""The `ray` command, for nodes that reach out to nobody: `python -m tests.ray_node start ...`."""

import argparse
from unittest import mock

from ray._private import services
from ray.scripts.scripts import main

from moeserve.cluster.head import without_api_server

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--node-ip-address", default="127.0.0.1")
    address = parser.parse_known_args()[0].node_ip_address
    # Even when told its address, `ray start` looks up its route to a public DNS server.
    own_address = mock.patch.object(services, "node_ip_address_from_perspective", lambda _: address)
    with without_api_server(), own_address:
        main()
