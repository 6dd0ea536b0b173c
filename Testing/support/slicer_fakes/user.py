"""Simulated user actions, and accessors for what a panel displays."""

import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import slicer
from PyQt5 import QtCore, QtGui, QtTest

TIMEOUT_S = 200  # turns a hang into a failure

open_panels = []


def is_idle(panel):
    review, cohort = panel.reviewWidget, panel.cohortWidget
    runners = (
        panel.jobRunner,
        panel.layerRunner,
        review.editRunner,
        review.renderRunner,
        panel.exportWidget.exportRunner,
        cohort.navigationRunner,
        cohort.saveRunner,
    )
    return not any(runner.is_busy for runner in (*runners, panel.compareWidget.comparisonRunner, panel.importRunner))


def has_progress(panel):
    """Return whether the worker has reported progress on the job of `panel`."""
    from spinemap.slicer_ui.worker.client import (
        WorkerJob,
    )  # imports the qt module, which application.start_application() registers

    return panel.ui.progressBar.format != WorkerJob(Path()).step_name


def wait_until_idle():
    """Process Qt events until all open panels are idle."""
    QtTest.QTest.qWait(1)
    wait_until(lambda: all(map(is_idle, open_panels)))


def process_events(seconds):
    QtTest.QTest.qWait(round(1000 * seconds))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        QtTest.QTest.qWait(10)


def click_and_wait(panel, button="applyButton"):
    getattr(panel.ui, button).click()
    wait_until_idle()


def select_item(selector, text):
    selector.currentIndex = selector.findText(text)
    assert selector.currentText == text
    selector.real.activated.emit(selector.currentIndex)


def get_table_column(panel, column=0):
    return [panel.ui.table.item(row, column).text() for row in range(panel.ui.table.rowCount)]


def find_column(panel, measure_name):
    """Return the index of the table column that shows the measure `measure_name`."""
    from spinemap.slicer_ui.widgets.vertebra_table import MEASURE_COLUMN_OFFSET  # imports the qt module

    measures = panel.reviewWidget.review.get_cached_result().measurements.available_measures
    return MEASURE_COLUMN_OFFSET + [measure.name for measure in measures].index(measure_name)


def get_cell(panel, level_name, measure_name):
    return panel.ui.table.item(get_table_column(panel).index(level_name), find_column(panel, measure_name))


def get_cell_text(panel, level_name, measure_name):
    """Return the text of a cell, without the mark of a flagged value."""
    return get_cell(panel, level_name, measure_name).text().removesuffix("?")


def get_list_texts(widget):
    return [widget.item(index).text() for index in range(widget.count)]


def click_row(panel, name):
    view = panel.ui.table.real
    item = view.item(get_table_column(panel).index(name), 0)
    view.scrollToItem(item)
    QtTest.QTest.mouseClick(view.viewport(), QtCore.Qt.LeftButton, pos=view.visualItemRect(item).center())


def press_key(widget, key):
    QtTest.QTest.keyClick(widget.real, key)


def press_shortcut(panel, key, modifiers=QtCore.Qt.NoModifier):
    """Press `key` in the window of `panel`, whichever widget has the focus, and wait for the outcome."""
    panel.parent.real.activateWindow()
    assert QtTest.QTest.qWaitForWindowActive(panel.parent.real)
    QtTest.QTest.keyClick(panel.parent.real.windowHandle(), key, modifiers)
    wait_until_idle()


def scroll_down(widget):
    """Turn the mouse wheel by one notch over `widget`."""
    position, qt = QtCore.QPointF(widget.real.rect().center()), QtCore.Qt
    deltas = QtCore.QPoint(), QtCore.QPoint(0, -120)
    event = QtGui.QWheelEvent(position, position, *deltas, qt.NoButton, qt.NoModifier, qt.NoScrollPhase, False)
    QtCore.QCoreApplication.sendEvent(widget.real, event)


def get_point_position(points, label):
    return np.array(points.GetNthControlPointPosition(points.GetControlPointIndexByLabel(label)))


def move_point(points, label, shift):
    points.SetNthControlPointPosition(
        points.GetControlPointIndexByLabel(label), get_point_position(points, label) + shift
    )


def release_point(points):
    points.InvokeEvent(points.PointEndInteractionEvent)


def drag_point(points, label, shift):
    move_point(points, label, shift)
    release_point(points)
    wait_until_idle()


def erase_voxels(node, name):
    """Erase 20 voxels of the segment `name` in place, as Segment Editor does."""
    segment_id = node.GetSegmentation().GetSegmentIdBySegmentName(name)
    segment, stored = (
        get_segments(node)[segment_id],
        slicer.util.arrayFromSegmentInternalBinaryLabelmap(node, segment_id),
    )
    stored.flat[np.flatnonzero(stored == segment.GetLabelValue())[:20]] = 0
    segment.GetRepresentation("Binary labelmap").Modified()


def get_segments(node):
    segmentation = node.GetSegmentation()
    return {segment_id: segmentation.GetSegment(segment_id) for segment_id in segmentation.GetSegmentIDs()}


def get_segment_masks(node, volume):
    """Return each segment's mask on the grid of `volume`, by segment name."""
    return {
        segment.GetName(): slicer.util.arrayFromSegmentBinaryLabelmap(node, segment_id, volume) > 0
        for segment_id, segment in get_segments(node).items()
    }


def load_xray_node(pixels, directory):
    """Return a volume node of `pixels`, as Slicer loads a color JPEG of 254 DPI."""
    image = sitk.GetImageFromArray(np.dstack([pixels] * 3)[None], isVector=True)
    image.SetSpacing((0.1, 0.1, 1))
    sitk.WriteImage(image, directory / "radiograph.nrrd")
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(directory / "radiograph.nrrd"), "radiograph", 4)
