"""make test-setup: a manifest of all that `make generate` would ship, with no cubins."""

from generator import commandline
from generator.compile import publish
from generator.select import shipping
from tests.support.paths import CUBINS
from tilewright import files
from tilewright.runtime import measurements
from tilewright.runtime.library import Build


def main():
    options = commandline.parser_for(__doc__).parse_args()
    tools, archs, entries = commandline.choices_of(options)
    measured = measurements.load([options.measurements]).values()
    shipments = [shipping.decide(arch, entries, measured) for arch in archs]
    kernels = sorted((kernel for one in shipments for kernel in one.kernels), key=lambda kernel: kernel.name)
    timings = shipping.timings_of(shipments)
    with files.replacing_folder(CUBINS) as folder:
        publish.write_manifest(folder, dict.fromkeys(kernels, Build("", "", 0, "")), tools, timings)


if __name__ == "__main__":
    commandline.run(main)
