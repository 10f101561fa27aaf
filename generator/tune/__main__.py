"""make tune: checks and times the shortlist on this machine's first GPU."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from generator import MEASUREMENTS, commandline
from generator.tune import shortlist
from tilewright.measure.timing import Effort
from tilewright.measure.tuning.campaign import Campaign
from tilewright.measure.tuning.worker import Job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shortlist", type=Path, default=shortlist.DEFAULT)
    parser.add_argument("--measurements", type=Path, default=MEASUREMENTS, help="a folder")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this long")
    parser.add_argument("--effort", type=int, nargs=2, default=Effort(), metavar=("ROUNDS", "CALLS"))
    parser.add_argument("--patience", type=float, default=Job._field_defaults["patience_seconds"])
    options = parser.parse_args()
    job = Job(
        shortlist.Saved(options.shortlist), options.measurements, Effort(*options.effort), options.patience
    )
    campaign = Campaign(job, options.seconds)
    campaign.run()
    return 1 if campaign.skipped or campaign.dropped else 0


if __name__ == "__main__":
    commandline.run(main)
