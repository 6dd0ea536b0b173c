"""Fixtures for the tests that run inside desktop Slicer. `make test-desktop` starts them."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import qt
import slicer
from desktop import user
from PIL import Image
from support.phantoms import write_series

import spinemap
from spinemap import samples
from spinemap.slicer_ui import dependencies

WINDOW_SIZE_PX = 1366, 700
PANEL_WIDTH_PX = 400
_DIALOG_POLL_INTERVAL_MS = 300
# Slicer logs this whenever it closes a scene with two segmentations, including one without any SpineMap node.
_UNRELATED_MESSAGE_PATTERN = re.compile("updateAllSegmentsFromMRML.*Unable to find subject hierarchy item")


def read_log_entries():
    text = Path(slicer.app.errorLogModel().filePath).read_text(encoding="utf-8", errors="replace")
    return re.split(r"^(?=\[[A-Z]+\]\[)", text, flags=re.MULTILINE)


def get_logged_problems(start_index):
    """Return the warnings and errors in Slicer's log, from the entry `start_index` on."""
    return [
        entry
        for entry in read_log_entries()[start_index:]
        if entry.startswith(("[WARNING]", "[ERROR]", "[CRITICAL]", "[FATAL]"))
        and not _UNRELATED_MESSAGE_PATTERN.search(entry)
    ]


@pytest.fixture(scope="session", autouse=True)
def main_window():
    """Size the window as on a laptop, install the missing packages, and watch for dialogs."""
    assert not [message for message in get_logged_problems(0) if "spine" in message.lower()]
    window = slicer.util.mainWindow()
    window.setGeometry(0, 0, *WINDOW_SIZE_PX)
    slicer.app.setAttribute(qt.Qt.AA_DontUseNativeDialogs)
    with patch.object(slicer.util, "confirmOkCancelDisplay", return_value=True):
        dependencies.ensure_packages_installed()
    user.open_module("SegmentEditor")  # what it logs when it is first built does not depend on SpineMap
    timer = qt.QTimer()
    timer.connect("timeout()", user.handle_open_dialog)
    timer.start(_DIALOG_POLL_INTERVAL_MS)
    yield window
    timer.stop()


@pytest.fixture(autouse=True)
def scene():
    """Yield the empty scene, and fail if the test caused a dialog, or a warning or error in Slicer's log."""
    start_index = len(read_log_entries())
    yield slicer.mrmlScene
    user.wait_until_idle()
    slicer.mrmlScene.SetURL("")  # the Data Probe shows the path of a saved scene, which widens the panel
    slicer.mrmlScene.Clear()
    user.wait_until_idle()
    dialogs, user.unexpected_dialogs[:] = user.unexpected_dialogs[:], []
    if problems := dialogs + get_logged_problems(start_index):
        pytest.fail("\n".join(dict.fromkeys(problems)), pytrace=False)


def open_panel(module_name):
    panel, window = user.open_module(module_name), slicer.util.mainWindow()
    window.resizeDocks([slicer.util.findChild(window, "PanelDockWidget")], [PANEL_WIDTH_PX], qt.Qt.Horizontal)
    user.process_events()
    return panel


@pytest.fixture
def ct_panel():
    return open_panel("SpineSegIdent")


@pytest.fixture
def xray_panel():
    return open_panel("SpineXrayLocalize")


@pytest.fixture(scope="session")
def chest():
    return spinemap.read_scan(samples.CHEST_CT_PATH)


@pytest.fixture(scope="session")
def chest_result(chest):
    return spinemap.segment_ct(chest)


@pytest.fixture
def ct_review(ct_panel, chest, chest_result):
    """Return the review of the sample CT, which the panel shows."""
    ct_panel.reviewWidget.showNewReview(
        ct_panel.logic.addResultDeferred(chest_result, ct_panel.logic.addImage(chest, "Chest CT"))
    )
    user.wait_until_idle()
    return ct_panel.reviewWidget.review


@pytest.fixture(scope="session")
def xray_result():
    return spinemap.localize_xray(spinemap.read_film(samples.CERVICAL_XRAY_PATH))


@pytest.fixture
def xray_review(xray_panel, xray_result):
    """Return the review of the sample radiograph, which the panel shows."""
    xray_panel.reviewWidget.showNewReview(xray_panel.logic.addResult(xray_result, xray_panel.logic.loadSample()))
    user.wait_until_idle()
    return xray_panel.reviewWidget.review


@pytest.fixture
def radiograph_directory(tmp_path):
    """Return a directory with three distinct copies of the sample radiograph."""
    directory = tmp_path / "radiographs"
    directory.mkdir()
    pixels = np.asarray(Image.open(samples.CERVICAL_XRAY_PATH).convert("L"), np.uint16)
    for bit_shift, name in enumerate("abc"):
        Image.fromarray(pixels << bit_shift).save(directory / f"{name}.png")
    return directory


@pytest.fixture
def slab_directory(tmp_path, chest):
    """Return a directory with a short section of the sample CT, as a DICOM series."""
    directory = tmp_path / "scans"
    directory.mkdir()
    write_series(chest[:, :, 40:64], directory / "slab")
    return directory
