"""Times the shipped variants on this GPU, and writes a file for TILEWRIGHT_MEASUREMENTS."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from tilewright.cli import _rows
from tilewright.errors import UnsupportedError
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="such as my.tsv; a run adds to it"
    )
    _rows.add_arguments(parser, patience_seconds=10)


def run(options: argparse.Namespace) -> int:
    from tilewright.measure.tuning import shipped
    from tilewright.measure.tuning.campaign import Campaign, known_on
    from tilewright.measure.tuning.worker import Job

    _rows.prepare_process()
    entries, effort = _rows.entries_of(options), _rows.effort_of(options)
    device, output = get_device(options.device), options.output.resolve()
    library.shipped().variants_on(device)
    known = known_on(device.gpu, output.parent, output.name)
    for entry in (entry for entry in entries if len(entry.problems) != 1):
        print(f"leaving out {entry}: it is {len(entry.problems)} problems, and a time belongs to one")
    contests = []
    for contest in shipped.contests_for(entries, device.gpu, known):
        if contest.candidates:
            contests.append(contest)
        else:
            print(f"leaving out {contest}: no kernel in this wheel takes it")
    if not contests:
        raise UnsupportedError("no kernel takes any row of this workload, so there is nothing to time")

    job = Job(
        shipped.Shipped(contests),
        output.parent,
        effort,
        options.patience,
        file_name=output.name,
        device=device.ordinal,
    )
    campaign = Campaign(job, options.seconds)
    campaign.run()
    if known_on(device.gpu, output.parent, output.name).results:
        print(f"to use them: export {library.MEASUREMENTS_VARIABLE}={shlex.quote(str(output))}")
    return 1 if campaign.skipped or campaign.dropped else 0
