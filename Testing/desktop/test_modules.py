"""The modules in the application: self-tests, samples, installation, the panel's size and the shortcuts' scope."""

from collections import Counter

import pytest
import qt
import slicer
from desktop import user
from desktop.conftest import PANEL_WIDTH_PX, WINDOW_SIZE_PX

from spinemap import samples
from spinemap.slicer_ui import dependencies
from spinemap.slicer_ui.mrml import references
from spinemap.slicer_ui.widgets.forms import show_status


def get_visible_nodes(review):
    nodes = references.get_result_nodes(review.centres)
    return [node for node in nodes if not node.IsA("vtkMRMLVolumeNode") and node.GetDisplayVisibility()]


def get_background_volume():
    return slicer.app.layoutManager().sliceWidget("Red").sliceLogic().GetBackgroundLayer().GetVolumeNode()


@pytest.mark.parametrize(("module_name", "level_name"), [("SpineXrayLocalize", "C5"), ("SpineSegIdent", "T6")])
def test_reload_and_test_shows_result_and_reports_success(module_name, level_name):
    previous_panel = user.open_module(module_name)
    slicer.app.userSettings().setValue("Developer/SelfTestDisplayMessageDelay", 100)
    previous_panel.onReloadAndTest()
    panel = user.open_module(module_name)
    assert "passed" in panel.ui.statusLabel.text
    assert get_background_volume() is panel.reviewWidget.review.volume
    assert previous_panel.reviewWidget.review is None
    user.click_row(panel, level_name)
    user.press_keys("k", "j")  # the previous panel's shortcuts would make the keys ambiguous
    user.press_keys("a")
    assert user.get_selected_name(panel) == ""


@pytest.mark.parametrize(
    ("module_name", "sample_name", "level_name"),
    [("SpineXrayLocalize", "SpineMapNeckXray", "C5"), ("SpineSegIdent", "SpineMapChestCT", "T6")],
)
def test_sample_from_sample_data_is_processed(module_name, sample_name, level_name):
    button = slicer.util.findChild(user.open_module("SampleData").parent, f"{sample_name}PushButton")
    slicer.util.findChild(slicer.util.mainWindow(), "ModulePanel").findChild(qt.QScrollArea).ensureWidgetVisible(button)
    user.click(button)
    panel = user.open_module(module_name)
    assert panel.ui.volumeSelector.currentNode().GetName() == sample_name
    user.click(panel.ui.applyButton)
    assert level_name in user.get_level_names(panel)


def test_message_about_declined_installation_is_cleared(xray_panel, monkeypatch):
    xray_panel.logic._hasPackages = False
    with monkeypatch.context() as patch, user.expect_dialog(user.answer_with_button(qt.QMessageBox.Cancel)):
        patch.setattr(dependencies, "REQUIREMENTS", ["joblib>=9999"])
        user.click(xray_panel.ui.sampleButton)
    assert "packages" in xray_panel.ui.statusLabel.text
    assert "Apply" not in xray_panel.ui.statusLabel.text
    user.click(xray_panel.ui.sampleButton)
    assert (xray_panel.ui.statusLabel.text, xray_panel.ui.applyButton.enabled) == ("", True)


@pytest.mark.parametrize("kind", ["ct", "xray"])
def test_panel_fits_laptop(request, main_window, kind):
    request.getfixturevalue(f"{kind}_review")
    panel = request.getfixturevalue(f"{kind}_panel")
    show_status(panel.ui, "/directory" * 30)
    for title in ("Compare", "Cohort", "Settings", "Review"):
        user.open_tab(panel, title)
        assert (main_window.width, main_window.height) == WINDOW_SIZE_PX
        assert slicer.util.findChild(main_window, "PanelDockWidget").width == PANEL_WIDTH_PX
        for widget in (panel.ui.applyButton, panel.ui.correctionBox, panel.ui.exportButton):
            assert widget.visibleRegion().boundingRect() == widget.rect
    assert panel.ui.table.viewport().height >= 5 * panel.ui.table.rowHeight(0)
    assert not panel.ui.table.horizontalScrollBar().visible


def test_views_show_only_selected_patient(xray_panel, xray_review):
    second_volume = slicer.util.loadVolume(str(samples.CERVICAL_XRAY_PATH), {"name": "second", "singleFile": True})
    user.wait_until_idle()
    assert (xray_panel.ui.volumeSelector.currentNode(), get_visible_nodes(xray_review)) == (second_volume, [])
    user.click(xray_panel.ui.applyButton)
    second_review = xray_panel.reviewWidget.review

    user.select_item(xray_panel.ui.volumeSelector, xray_review.volume.GetName())
    assert (get_background_volume(), get_visible_nodes(second_review)) == (xray_review.volume, [])
    assert xray_review.bodies in get_visible_nodes(xray_review)

    user.open_tab(xray_panel, "Compare")
    user.select_item(xray_panel.ui.resultSelector, second_review.centres.GetName())
    assert (get_background_volume(), get_visible_nodes(xray_review)) == (second_volume, [])
    assert xray_panel.ui.volumeSelector.currentNode() is second_volume


def test_shortcuts_leave_other_modules_and_text_fields_alone(xray_panel, xray_review):
    user.open_module("Data")
    user.press_keys("d", "o")
    user.open_module("SpineXrayLocalize")
    user.enter_text(xray_panel.ui.anglesEdit, "do")
    assert xray_panel.ui.anglesEdit.text == "do"
    assert (user.get_level_names(xray_panel)[0], xray_review.bodies.GetDisplayVisibility()) == ("C2", True)


def test_shortcuts_differ_from_those_of_slicer(main_window, ct_panel):
    def get_keys(widget):
        sequences = [shortcut.key for shortcut in widget.findChildren(qt.QShortcut)]
        sequences += [sequence for action in widget.findChildren(qt.QAction) for sequence in action.shortcuts()]
        return [sequence.toString() for sequence in sequences]

    own_keys = get_keys(ct_panel.ui.correctionBox.parentWidget())
    # The module's widget also holds the hidden forms that each reload leaves behind.
    other_keys = Counter(get_keys(main_window)) - Counter(get_keys(ct_panel.parent))
    view_keys = {*"BFGRSTV[]{}+-"}  # handled by the views' own widgets
    assert {"J", "W", "U", "2", "O", "Ctrl+Return"} <= set(own_keys)
    assert "Ctrl+S" in other_keys
    assert len(own_keys) == len(set(own_keys) - view_keys - other_keys.keys())
