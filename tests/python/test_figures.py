"""The manual's tables are those of the stored benchmark results."""

import subprocess
import sys
from pathlib import Path


def test_the_published_figures_are_current():
    script = (
        "from bench.publish import published\n"
        "print([path.name for path, text in published().items() if path.read_text() != text])"
    )
    root = Path(__file__).resolve().parents[2]
    stale = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert stale == "[]\n", "run python -m bench.publish"
