"""The script that `launch.py` passes to Slicer. It runs pytest from Slicer's event loop, and then quits."""

import json
import os
import sys
from pathlib import Path

import qt
import slicer

TEST_DIRECTORY = Path(__file__).resolve().parent


def run_pytest():
    request, exit_code = json.loads(os.environ["SPINEMAP_DESKTOP_REQUEST"]), 1
    try:
        sys.path.append(request["path"])
        import pytest

        # Capturing would keep Python's errors out of Slicer's log, which the tests check.
        arguments = ["--capture=no", "-p", "no:logging", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
        arguments += [f"--confcutdir={TEST_DIRECTORY}", f"--override-ini=testpaths={TEST_DIRECTORY}", "--verbose"]
        os.chdir(TEST_DIRECTORY.parents[1])
        exit_code = int(pytest.main([*arguments, *request["args"]]))
    finally:
        Path(request["status"]).write_text(str(exit_code))
        slicer.mrmlScene.Clear()
        slicer.util.exit()


qt.QTimer.singleShot(0, run_pytest)
