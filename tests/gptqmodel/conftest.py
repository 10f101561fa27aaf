import os
import sys
from pathlib import Path

from emulator.environments import GPTQMODEL_PYTHON

HAS_GPTQMODEL = Path(sys.prefix).resolve() == GPTQMODEL_PYTHON.parents[1].resolve()

if HAS_GPTQMODEL:
    # Its layers compile their own decoding, which would take minutes.
    os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1")


def pytest_ignore_collect(collection_path):
    """test_environment.py runs the others in the environment that has gptqmodel."""
    return (collection_path.name == "test_environment.py") == HAS_GPTQMODEL or None
