"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.M)


def run_example(page, number=0, address="", **names):
    """Runs a page's Python block against the pool at `address`. Returns its variables."""
    exec(blocks(page, "python")[number].replace("127.0.0.1:50051", address), names)
    return names
