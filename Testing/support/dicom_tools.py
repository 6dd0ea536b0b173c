"""Independent programs that validate and read DICOM exports. A test is skipped if its program is not installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_PACKAGES = {"dciodvfy": "dicom3tools", "plastimatch": "plastimatch", "tid1500reader": "dcmqi"}


def run_tool(name, *arguments):
    """Run the program `name` with `arguments`, and return its output. It must exit with 0."""
    path = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not path:
        pytest.skip(f"{name} is not installed; it is in the package {_PACKAGES[name]}")
    process = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr
