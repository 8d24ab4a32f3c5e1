import importlib
import os
import shutil

import pytest


def program(*names):
    """The path of the first that is installed. Without one the test is skipped, except in CI."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found


def peer_library(name):
    """Imports a library that is only compared with. Without it the test is skipped, except in CI."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)
