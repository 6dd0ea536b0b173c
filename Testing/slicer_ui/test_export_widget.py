import pydicom
import pytest
from PyQt5 import QtWidgets
from support.phantoms import write_series
from support.slicer_fakes import dicom_module, user

from spinemap.io.filenames import EXPORT_FILENAMES


def export_result(panel, directory, monkeypatch):
    monkeypatch.setattr(QtWidgets.QFileDialog, "getExistingDirectory", lambda *_: str(directory))
    user.click_and_wait(panel, "exportButton")


def test_every_export_format_has_check_box(open_panel, modules):
    panel = open_panel(modules.ct.SpineSegIdentWidget)
    for box in panel.ui.exportBox.findChildren("QCheckBox"):
        box.checked = True
    assert set(panel.getExportFormats()) == set(EXPORT_FILENAMES)


def test_dicom_export_of_other_image_is_refused_before_writing(panel, tmp_path, monkeypatch):
    panel.ui.dicomSrBox.checked = True
    export_result(panel, tmp_path / "out", monkeypatch)
    assert "dicom-sr" in panel.ui.statusLabel.text
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_dicom_export_refers_to_loaded_series_among_others(
    open_panel, modules, short_slab, short_slab_result, tmp_path, monkeypatch
):
    for name in ("loaded", "other"):
        write_series(short_slab, tmp_path / name)
    volume = dicom_module.load_series(tmp_path / "loaded", monkeypatch)
    series_uid = pydicom.dcmread(next((tmp_path / "loaded").iterdir())).SeriesInstanceUID
    (tmp_path / "other").rename(tmp_path / "loaded/other")
    panel = open_panel(modules.ct.SpineSegIdentWidget)
    panel.reviewWidget.showNewReview(panel.logic.addResultDeferred(short_slab_result, volume))
    panel.ui.dicomSegBox.checked = True
    export_result(panel, tmp_path / "out", monkeypatch)
    assert panel.ui.statusLabel.text.startswith("Exported")
    segmentation = pydicom.dcmread(tmp_path / "out" / EXPORT_FILENAMES["dicom-seg"][0])
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == series_uid
    assert series_uid not in (tmp_path / "out/result.json").read_text()
