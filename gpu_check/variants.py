"""`python -m tilewright check`, but going on in a new process after each fault or hang."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

from generator import BuildError, commandline
from tilewright.cli.check import check_variant, is_alive, variants_to_check
from tilewright.measure.supervisor import Doing, Lost, supervise
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device


def _work(names: Sequence[str], patience_seconds: float) -> Iterator[Doing | tuple[str, str | None]]:
    device = get_device(0)
    variants = library.shipped().variants_on(device)
    for name in names:
        yield Doing(name, patience_seconds)
        yield name, check_variant(variants[name], device)
        if not is_alive(device):
            return


def main() -> int:
    # One of each template comes first, in case time runs out.
    kernels = [variant.kernel for variant in variants_to_check(get_device(0), sys.argv[2:] or [""])]
    samples = {kernel.template: kernel for kernel in kernels}.values()
    remaining = list(dict.fromkeys(kernel.name for kernel in (*samples, *kernels)))
    failed = []
    while remaining:
        with contextlib.closing(supervise(_work, list(remaining), float(sys.argv[1]))) as messages:
            for message in messages:
                name, failure = (message.doing.what, message.cause) if isinstance(message, Lost) else message
                if name is None:
                    raise BuildError(f"the GPU cannot be used ({failure})")
                remaining.remove(name)
                print(name, f"FAILED: {failure}" if failure else "ok", flush=True)
                if failure:
                    failed.append((name, failure))
    first = f"; {failed[0][0]} is the first that is not: {failed[0][1]}" if failed else ""
    print(f"{len(kernels) - len(failed)} of {len(kernels)} variants are right{first}")
    return 1 if failed else 0


if __name__ == "__main__":
    commandline.run(main)
