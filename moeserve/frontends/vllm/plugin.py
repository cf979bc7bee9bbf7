"""The `vllm.general_plugins` entry point.

vLLM logs and ignores a plugin that fails to import, and would then load the experts itself. So
this module imports next to nothing, and whatever can fail does so in `register`.
"""

import os
from functools import cache
from importlib.metadata import version

from moeserve.errors import InvalidRequest

SUPPORTED = "0.36"


@cache
def register() -> None:
    if not os.environ.get("MOESERVE_ADDRESS"):
        return
    if not (found := version("vllm")).startswith(f"{SUPPORTED}."):
        raise InvalidRequest(
            f"moeserve supports vLLM {SUPPORTED}, not {found}; install 'vllm=={SUPPORTED}.*', "
            "or unset MOESERVE_ADDRESS to run without the pool"
        )
    from moeserve.frontends.vllm.hooks import install

    install()
