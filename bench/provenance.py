"""Which code, hardware and libraries a result came from."""

import datetime
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_LIBRARIES = ("sievelet", "torch", "torchvision", "transformers", "timm", "onnxruntime", "scipy")


@dataclass(frozen=True)
class Provenance:
    commit: str
    date: str
    hardware: str
    libraries: dict[str, str]
    has_local_changes: bool = False

    def caption(self) -> str:
        changes = " with local changes" if self.has_local_changes else ""
        torch = f"; torch {self.libraries['torch']}" if "torch" in self.libraries else ""
        when = f"at commit `{self.commit}`{changes} on {self.date}"
        return f"Measured {when}. Hardware: {self.hardware}{torch}."


def _git(*arguments: str) -> str:
    """Its output, or nothing where there is no git or no repository."""
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    except FileNotFoundError:
        return ""
    return done.stdout.strip()


def current(uses_gpu: bool) -> Provenance:
    """Call it after a run, since it lists the libraries that have been imported."""
    import sievelet as sv  # here, so that publishing needs no build

    devices = sv.devices()
    cpu = re.sub(r", \d+ threads?", "", devices["cpu"])  # each suite sets its own number
    # A run of several suites rewrites the manual as it goes, which changes no result.
    changes = _git("status", "--porcelain", "--untracked-files=no", ":!docs", ":!README.md")
    return Provenance(
        commit=_git("rev-parse", "--short", "HEAD") or "unknown",
        date=datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        hardware=f"{devices['cuda:0']}; host {cpu}" if uses_gpu else cpu,
        libraries={n: str(sys.modules[n].__version__) for n in _LIBRARIES if n in sys.modules},
        has_local_changes=bool(changes),
    )
