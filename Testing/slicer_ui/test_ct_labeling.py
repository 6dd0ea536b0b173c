import numpy as np
from support.slicer_fakes import user
from support.slicer_fakes.ct_user import (
    assert_levels,
    assert_masks_equal,
    get_vertebra_masks,
    paint_segment,
    rename_vertebra,
)

from spinemap import Code, Level


def test_renaming_one_vertebra_relabels_all_preserves_edits_and_can_be_undone(panel):
    paint_segment(panel, "T8", np.s_[:3, :3, :3])
    before = get_vertebra_masks(panel)
    rename_vertebra(panel, "T8", "L1")
    assert_levels(panel, "T11", "T12", "L1", "L2")
    assert_masks_equal(before, get_vertebra_masks(panel))
    paint_segment(panel, "L1", np.s_[:5, :5, :5])
    panel.ui.undoButton.click()
    assert_levels(panel, "T6", "T7", "T8")
    assert get_vertebra_masks(panel)["T8"][:5, :5, :5].all()
    assert not panel.ui.undoButton.enabled


def test_thoracic_count_relabels_vertebrae(panel):
    rename_vertebra(panel, "T6", "T10")
    user.select_item(panel.ui.thoracicSelector, "13")
    assert_levels(panel, "T10", "T11", "T12", "T13", "L1")
    user.select_item(panel.ui.thoracicSelector, "11")
    assert_levels(panel, "T10", "T11", "L1")


def test_transitional_vertebra_can_be_relabeled_as_sacrum_and_back(panel):
    before = get_vertebra_masks(panel)
    rename_vertebra(panel, user.get_table_column(panel)[-1], "L6")
    user.select_item(panel.ui.lumbarSelector, "6")
    with_l6 = user.get_table_column(panel)
    rename_vertebra(panel, "L6", "S1")
    assert_levels(panel, *with_l6[:-1], "S1")
    assert panel.reviewWidget.review.result().levels[-1] is Level.L5
    rename_vertebra(panel, "S1", "L6")
    assert_levels(panel, *with_l6)
    assert_masks_equal(before, get_vertebra_masks(panel))


def test_impossible_level_changes_nothing(panel):
    before = user.get_table_column(panel)
    rename_vertebra(panel, "T10", "C1")
    assert "numbering" in panel.ui.statusLabel.text
    assert user.get_table_column(panel) == before


def test_flagged_rows_are_highlighted_until_user_sets_level(panel):
    panel.reviewWidget.showNewReview(panel.logic.process(panel.reviewWidget.review.volume))
    findings = {finding.code: finding for finding in panel.reviewWidget.review.get_cached_result().unresolved_findings}
    table = panel.ui.table
    assert all(findings[Code.LAST_RIB_ONLY].text in table.item(row, 1).toolTip() for row in range(table.rowCount))
    assert table.item(0, 1).background().style()
    rename_vertebra(panel, user.get_table_column(panel)[2], "T8")
    assert not any(findings[Code.LAST_RIB_ONLY].text in table.item(row, 1).toolTip() for row in range(table.rowCount))
    assert not table.item(0, 1).background().style()
