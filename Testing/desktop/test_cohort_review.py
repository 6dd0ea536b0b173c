"""The review of a cohort."""

from dataclasses import replace

import qt
import slicer
from desktop import user

from spinemap import read_result
from spinemap.cohort.case import CaseEvent, CaseState
from spinemap.cohort.study import StudyDesign, read_study_design
from spinemap.core.geometry import BoundingBox
from spinemap.io.filenames import find_existing_exports
from spinemap.modalities import get_modality_handler


def run_cohort(panel, input_path, output_directory):
    user.open_tab(panel, "Cohort")
    user.enter_text(panel.ui.casesPath, str(input_path))
    user.enter_text(panel.ui.resultsPath, str(output_directory))
    user.click(panel.ui.runFolderButton)
    assert panel.cohortWidget.cohortReview, panel.ui.statusLabel.text
    return [entry.record for entry in panel.cohortWidget.cohortReview.entries]


def is_recorded_as_edited(case_state):
    return CaseEvent.EDITED in CaseState.from_directory(case_state.directory).history


def test_radiograph_with_s1_is_accepted_and_reopened(xray_panel, radiograph_directory, tmp_path):
    first, second, third = run_cohort(xray_panel, radiograph_directory, tmp_path / "out")
    for widget in (xray_panel.ui.correctionBox, xray_panel.ui.acceptButton):
        assert widget.visibleRegion().boundingRect() == widget.rect
    user.click_row(xray_panel, "C7")
    user.select_item(xray_panel.ui.nameSelector, "S1")
    with user.expect_dialog(user.answer_with_button(qt.QMessageBox.Cancel)):
        user.press_keys("n")
    user.click(xray_panel.ui.hipsButton)
    user.press_keys("ctrl+Return", "n")
    interaction = slicer.app.applicationLogic().GetInteractionNode()
    assert interaction.GetCurrentInteractionMode() == interaction.ViewTransform
    user.click(xray_panel.ui.acceptButton)
    assert [read_result(case.directory).reviewed for case in (first, second, third)] == [True, False, True]
    assert (is_recorded_as_edited(first), is_recorded_as_edited(third)) == (True, False)

    for _ in range(2):
        user.select_item(xray_panel.ui.caseSelector, xray_panel.ui.caseSelector.itemText(0))
        assert user.get_level_names(xray_panel) == ["L1", "L2", "L3", "L4", "L5", "S1"]
        user.press_keys("ctrl+Return")
        assert xray_panel.ui.statusLabel.text == ""


def test_study_has_endpoint_covariates_and_exclusion(xray_panel, radiograph_directory, tmp_path):
    def choose_lordosis(dialog):
        user.type_text("Lordosis C2-C7")
        user.press_keys("Return", wait=False)

    manifest_path = radiograph_directory / "list.csv"
    manifest_path.write_text("path,age,sex\na.png,61,F\nb.png,47,M\nc.png,55,F\n")
    user.open_tab(xray_panel, "Cohort")
    with user.expect_dialog(choose_lordosis):
        user.click(xray_panel.ui.addEndpointButton)
    assert xray_panel.ui.endpointsEdit.text == "lordosis_c2_c7_deg"
    user.enter_text(xray_panel.ui.covariatesEdit, "age, sex")
    user.enter_text(xray_panel.ui.groupEdit, "sex")
    first, *_ = run_cohort(xray_panel, manifest_path, tmp_path / "out")
    assert xray_panel.ui.queueLabel.text == "0 left"
    with user.expect_dialog(user.answer_with_text("Implants")):
        user.press_keys("x")
    assert CaseState.from_directory(first.directory).exclusion_reason == "Implants"
    assert read_study_design(tmp_path / "out") == StudyDesign(("lordosis_c2_c7_deg",), ("age", "sex"), "sex")


def test_ct_case_is_exported_and_keeps_exports_when_accepted(ct_panel, slab_directory, tmp_path):
    user.open_tab(ct_panel, "Settings")
    for box in (ct_panel.ui.dicomSrBox, ct_panel.ui.rtstructBox, ct_panel.ui.cropsBox):
        user.click_check_box(box)
    (case,) = run_cohort(ct_panel, slab_directory, tmp_path / "out")
    user.press_keys("d", "ctrl+Return")
    assert read_result(case.directory).reviewed
    assert {"dicom-sr", "rtstruct", "crops"} <= set(find_existing_exports(case.directory))


def test_untouched_ct_with_sacrum_is_not_recorded_as_edited(ct_panel, slab_directory, tmp_path):
    (case,) = run_cohort(ct_panel, slab_directory, tmp_path / "out")
    handler, result = get_modality_handler("ct"), read_result(case.directory)
    sacrum = BoundingBox.from_mask(result.labels).crop_image(result.labels)[:6, :6, :3] == 0
    scan = handler.read_image(case.source, None)
    handler.write_result(replace(result, sacrum=sacrum), case.directory, scan, overwrite=True)
    user.open_tab(ct_panel, "Cohort")
    user.click(ct_panel.ui.reviewFolderButton)
    assert ct_panel.reviewWidget.review.get_cached_result().sacrum is not None
    user.press_keys("j", "j", "o", "ctrl+Return")
    assert read_result(case.directory).reviewed
    assert not is_recorded_as_edited(case)
