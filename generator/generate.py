"""make generate: tunes, renders, compiles and checks the kernels."""

from __future__ import annotations

from pathlib import Path

from generator import BUILD, BuildError, commandline
from generator.compile import compiler
from generator.compile.publish import publish
from generator.inputs import configs
from generator.reports import summary
from generator.reports.report import write_report
from generator.select import shipping
from generator.select.evidence import Today
from tilewright.runtime import measurements
from tilewright.runtime.library import MANIFEST

CUBINS = BUILD / "cubins"


def main() -> None:
    parser = commandline.parser_for(__doc__)
    parser.add_argument("--configs", default="", help="a TOML file of variants to ship in any case")
    parser.add_argument("--output", type=Path, default=CUBINS, help="the folder to replace")
    parser.add_argument("--cache", type=Path, default=compiler.CACHE)
    parser.add_argument("--no-report", action="store_true", help="saves disassembling most kernels")
    options = parser.parse_args()
    if options.output.exists() and not (options.output / MANIFEST).exists() and any(options.output.iterdir()):
        raise BuildError(f"{options.output} holds other files, and would be replaced")
    tools, archs, entries = commandline.choices_of(options)
    measured = measurements.load([options.measurements]).values()
    requests = configs.read(Path(options.configs).expanduser()) if options.configs else []

    shipments = [
        shipping.decide(arch, entries, measured, requests, Today(tools, options.cache)) for arch in archs
    ]
    shipping.require_satisfied(requests, shipments)
    print(*summary.summarise(shipments), sep="\n", flush=True)

    compiled = compiler.compile_all(
        (kernel for one in shipments for kernel in one.kernels), tools, options.cache
    )
    publish(options.output, compiled, tools, shipping.timings_of(shipments))
    print(f"{len(compiled)} kernels by {tools.name} are in {options.output}", flush=True)
    page = options.output.parent / "report.html"
    if options.no_report:
        page.unlink(missing_ok=True)  # it would describe other kernels
    else:
        write_report(page, shipments, compiled, tools.name)
        print(f"{page} says why each ships, and which kernel each row gets")


if __name__ == "__main__":
    commandline.run(main)
