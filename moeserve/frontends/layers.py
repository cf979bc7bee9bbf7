"""From the name of a module or tensor to the pool's layer number."""

import re

_LAYER = re.compile(r"(?<!mtp\.)\blayers\.(\d+)\.")


def layer_of(name: str) -> int | None:
    """None outside the decoder, as in `mtp.layers.0`, a multi-token-prediction layer."""
    found = _LAYER.search(name)
    return None if found is None else int(found[1])
