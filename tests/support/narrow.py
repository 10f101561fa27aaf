"""`python -m tests.support.narrow PATTERN CHOICES...` is `make generate` for a few kernels."""

import re
import sys

from tilewright import registry


def narrow(pattern):
    """From now on, the ops offer only the variants that have the pattern in their names."""
    whole = registry.spaces

    def matching(groups_for):
        def narrowed(arch):
            groups = (
                tuple(one for one in group if re.search(pattern, one.name)) for group in groups_for(arch)
            )
            return list(filter(None, groups))

        return narrowed

    registry.spaces = lambda: {
        op: space._replace(candidates=matching(space.candidates), baseline=matching(space.baseline))
        for op, space in whole().items()
    }


if __name__ == "__main__":
    from generator import commandline, generate

    narrow(sys.argv.pop(1))
    commandline.run(generate.main)
