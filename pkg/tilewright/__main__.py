"""python -m tilewright"""

from __future__ import annotations

import argparse
import contextlib
import sys

from tilewright.cli import bench, check, describe, explain, export, info, record, tune
from tilewright.cli.pipes import quiet_when_unread
from tilewright.errors import Error


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tilewright", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (info, check, bench, tune, explain, describe, record, export):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    # A recorded program must end as it would have alone.
    is_ours = options.run is not record.run
    try:
        with quiet_when_unread() if is_ours else contextlib.nullcontext():
            return int(options.run(options))
    except Error as error:
        print(f"tilewright: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if not is_ours:
            raise
        kept = "; what had finished is kept" if options.run in (bench.run, tune.run) else ""
        print(f"tilewright: interrupted{kept}", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
