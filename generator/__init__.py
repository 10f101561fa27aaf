"""Build time only: tunes, renders, compiles, checks and packs the kernels. Nothing here knows any op."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
BUILD = ROOT / "build"
WORKLOADS = ROOT / "generator/workloads"
MEASUREMENTS = ROOT / "generator/measurements"


class BuildError(Exception):
    """Stops the build with a message for its user, and no traceback."""
