"""Run the tests of this directory in an installed desktop Slicer, on a virtual X display.

Usage: launch.py SLICER PYTEST_DIRECTORY [PYTEST_ARGUMENT ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TEST_DIRECTORY = Path(__file__).resolve().parent
ROOT = TEST_DIRECTORY.parents[1]
SCREEN = "1366x768x24"
REQUEST_VARIABLE = "SPINEMAP_DESKTOP_REQUEST"


def create_environment(directory):
    """Return an environment in which Slicer's settings, cache and logs are all under `directory`."""
    environment = dict(os.environ)
    for variable in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "TMPDIR"):
        (directory / variable).mkdir(mode=0o700)
        environment[variable] = str(directory / variable)
    # A first run installs the missing packages, from the index in the user's pip configuration.
    pip_directory = Path(os.environ.get("XDG_CONFIG_HOME", Path.home() / ".config"), "pip")
    (directory / "XDG_CONFIG_HOME/pip").symlink_to(pip_directory)
    environment.pop("WAYLAND_DISPLAY", None)  # Qt would open its windows on the user's desktop
    return environment | {"QT_QPA_PLATFORM": "xcb"}


def run_tests(slicer_path, pytest_directory, pytest_arguments):
    """Run the pytest in `pytest_directory` inside the Slicer at `slicer_path`, and return the exit code."""
    for program in (slicer_path, "xvfb-run", "xdotool"):
        if not shutil.which(program):
            sys.exit(f"'{program}' is not an executable. Install xvfb and xdotool, and pass SLICER=/path/to/Slicer.")
    with tempfile.TemporaryDirectory() as directory:
        status_path = Path(directory, "status")
        request = {"path": str(Path(pytest_directory).resolve()), "args": pytest_arguments, "status": str(status_path)}
        command = ["xvfb-run", "--auto-servernum", f"--server-args=-screen 0 {SCREEN}", slicer_path]
        command += ["--no-splash", "--disable-settings", "--ignore-slicerrc"]
        command += ["--additional-module-paths", ROOT / "SpineSegIdent", ROOT / "SpineXrayLocalize"]
        command += ["--python-script", TEST_DIRECTORY / "run_pytest.py"]
        environment = create_environment(Path(directory)) | {REQUEST_VARIABLE: json.dumps(request)}
        exit_code = subprocess.run(command, env=environment, check=False).returncode
        if not status_path.exists():
            sys.exit(f"Slicer exited with the code {exit_code} before the tests had finished.")
        return int(status_path.read_text()) or exit_code


if __name__ == "__main__":
    sys.exit(run_tests(sys.argv[1], sys.argv[2], sys.argv[3:]))
