"""The `ray` command, for heads that reach out to nobody: `python -m tests.ray_node start ...`."""

from ray.scripts.scripts import main

from moeserve.cluster.head import without_api_server

if __name__ == "__main__":
    with without_api_server():
        main()
