"""The 3D Slicer module that detects, labels and measures the vertebral bodies on a spine radiograph."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, cast

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule

# In an installed extension the package is next to this file; in a checkout it is in the parent directory.
if not Path(__file__).with_name("spinemap").is_dir():
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import spinemap
from spinemap import samples
from spinemap.core.types import Modality
from spinemap.slicer_ui.logic import ModuleLogic, PipelineKeywords
from spinemap.slicer_ui.mrml import views
from spinemap.slicer_ui.protocols import RoiNode, VolumeNode
from spinemap.slicer_ui.widgets.forms import ModuleInfo, XrayForm
from spinemap.slicer_ui.widgets.panel import ModulePanel
from spinemap.slicer_ui.widgets.samples import SampleSelfTest, register_sample
from spinemap.slicer_ui.widgets.settings import NODE_PROPERTY
from spinemap.slicer_ui.widgets.shortcuts import SHORTCUT_HELP, add_button_shortcut
from spinemap.xray.views import XRAY_LEVELS, ViewName

if TYPE_CHECKING:
    import numpy as np

    from spinemap.slicer_ui.review.xray import XrayReview
    from spinemap.slicer_ui.worker.jobs import SerializableImage


class SpineXrayLocalize(ScriptedLoadableModule):
    """The module's metadata, which Slicer reads from `parent`."""

    def __init__(self, parent: ModuleInfo) -> None:
        super().__init__(parent)
        parent.title = "Spine X-ray"
        parent.categories = ["Segmentation"]
        parent.dependencies = ["Markups", "Segmentations", "Terminologies"]
        parent.contributors = ["The SpineMap authors"]
        parent.helpText = (
            "Detects, labels and measures the vertebral bodies on a spine radiograph. "
            f"For research use only, not for diagnosis.{SHORTCUT_HELP}"
            "<p><b>H</b> confirms the proposed hip centres.</p>"
        )
        parent.acknowledgementText = "Based on Mehmood et al., 2017. The model card lists the training data."
        register_sample("SpineMapNeckXray", samples.CERVICAL_XRAY_PATH, str(samples.CERVICAL_XRAY_PATH))


class SpineXrayLocalizeLogic(ModuleLogic["XrayReview"]):
    """The X-ray scripting interface. `process(volume, roi=roiNode, template="M4", ...)` returns an `XrayReview`."""

    kind = Modality.XRAY

    def prepareVolume(self, volume: VolumeNode) -> VolumeNode:
        from spinemap.slicer_ui.mrml.resampled_volumes import apply_dicom_display_values, apply_volume_exif_orientation

        return apply_volume_exif_orientation(apply_dicom_display_values(volume))

    def convertNodeOptions(self, options: PipelineKeywords, volume: VolumeNode) -> PipelineKeywords:
        """Return `options` with the C3-C7 `roi` node converted to pixel bounds on `volume`.

        An ROI makes the Hough method the default, because no other method uses one.
        """
        from spinemap.slicer_ui.review.xray_nodes import compute_roi_bounds_px

        roi = cast(RoiNode | None, options.get("roi"))
        if roi is None:
            return options
        return {"method": "hough", **options, "roi": compute_roi_bounds_px(roi, volume)}

    def convertPoint(self, pointLpsMm: "np.ndarray", volume: VolumeNode) -> "np.ndarray":
        from spinemap.slicer_ui.mrml.volumes import read_volume_image
        from spinemap.xray.coordinates import lps_to_pixels

        return lps_to_pixels(pointLpsMm, read_volume_image(volume))

    def getReviewClass(self) -> type["XrayReview"]:
        self.requirePackages()
        from spinemap.slicer_ui.review.xray import XrayReview

        return XrayReview

    def addSerializableImage(self, image: "SerializableImage", name: str) -> VolumeNode:
        from spinemap.slicer_ui.mrml.volumes import add_serializable_image

        return add_serializable_image(image, name)

    def loadSample(self) -> VolumeNode:
        self.requirePackages()
        return self.addImage(spinemap.read_film(samples.CERVICAL_XRAY_PATH), "Synthetic neck film")


class SpineXrayLocalizeWidget(ModulePanel[XrayForm, "XrayReview"]):
    """The X-ray panel, which connects its controls to the logic and the review."""

    logicClass = SpineXrayLocalizeLogic
    volumeClasses: ClassVar = ["vtkMRMLScalarVolumeNode", "vtkMRMLVectorVolumeNode"]
    savedSettings: ClassVar = {
        "viewSelector": "currentIndex",
        "patientLeftSelector": "currentIndex",
        "houghBox": "checked",
        "roiSelector": NODE_PROPERTY,
        "templateSelector": "currentIndex",
        "clusteringSelector": "currentIndex",
    }
    patientSettings = ("roiSelector", "viewSelector", "patientLeftSelector")

    def setupModuleWidgets(self) -> None:
        self.ui.roiSelector.setMRMLScene(slicer.mrmlScene)
        self.ui.viewSelector.addItems(["Automatic", *map(str, ViewName)])
        self.ui.nameSelector.addItems([level.name for level in XRAY_LEVELS])
        self.ui.addButton.connect("clicked(bool)", self._onAddBody)
        self.ui.deleteButton.connect("clicked(bool)", self._onDeleteBody)
        self.ui.confirmHipsButton.visible = False
        self.ui.confirmHipsButton.connect(
            "clicked(bool)",
            lambda: self.reviewWidget.applyCorrection(self.reviewWidget.currentReview.confirm_hip_centres),
        )
        add_button_shortcut(self.ui.confirmHipsButton, "H")
        self.ui.drawButton.connect("clicked(bool)", self._onDrawRoi)
        self.ui.stagesButton.connect("clicked(bool)", self._onStagesToggled)

    def getOptions(self) -> PipelineKeywords:
        if not self.ui.houghBox.checked:
            return {
                "view": self.ui.viewSelector.currentText if self.ui.viewSelector.currentIndex else None,
                "patient_left": (None, "left", "right")[self.ui.patientLeftSelector.currentIndex],
            }
        return {
            "method": "hough",
            "roi": self.ui.roiSelector.currentNode(),
            "template": self.ui.templateSelector.currentText,
            "clustering": ("fcm", "kmeans")[self.ui.clusteringSelector.currentIndex],
        }

    def onReviewChanged(self, review: "XrayReview") -> None:
        self.ui.methodRow.visible = review.stages is not None
        self.ui.stagesButton.checked = False
        result, hasCorners = review.get_cached_result(), review.corners is not None
        self.ui.addButton.enabled = self.ui.deleteButton.enabled = self.ui.anglesEdit.enabled = hasCorners
        self.ui.hipsButton.enabled = hasCorners and result.view.name is ViewName.LATERAL
        self.ui.confirmHipsButton.visible = result.hips.is_proposed and not result.reviewed
        self.ui.hintLabel.text = f"Drag a {'corner' if review.corners else 'centroid'} to correct a body."

    def _onAddBody(self) -> None:
        self.correctionWidget.startPlacement(
            lambda: self.reviewWidget.currentReview.start_body_placement(),
            "Click the centre of the vertebral body that has no label.",
        )

    def _onDeleteBody(self) -> None:
        self.correctionWidget.correctSelectedLevel(lambda name: self.reviewWidget.currentReview.delete_body(name))

    def _onDrawRoi(self) -> None:
        roi = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsROINode", slicer.mrmlScene.GenerateUniqueName("C3-C7"))
        self.ui.roiSelector.setCurrentNode(roi)
        views.start_markup_placement(roi)

    def _onStagesToggled(self, checked: bool) -> None:
        with self.reportErrors():
            review = self.reviewWidget.currentReview
            if checked and review.stages:
                views.show_2d_image(review.stages)
            else:
                self.reviewWidget.showInViews()


class SpineXrayLocalizeTest(SampleSelfTest):
    """The self-test, which runs the pipeline on the sample radiograph."""

    def test_sample(self) -> None:
        logic = SpineXrayLocalizeLogic()
        review = logic.process(logic.loadSample())
        centroidNode = review.centres
        names = [
            centroidNode.GetNthControlPointLabel(index) for index in range(centroidNode.GetNumberOfControlPoints())
        ]
        self.assertEqual(names, ["C2", "C3", "C4", "C5", "C6", "C7"])
        right, anterior, _ = centroidNode.GetNthControlPointPosition(names.index("C5"))
        self.assertAlmostEqual(-right, samples.CERVICAL_XRAY_C5_PX[0], delta=5)
        self.assertAlmostEqual(-anterior, samples.CERVICAL_XRAY_C5_PX[1], delta=5)
        self.showPassedResult(review)
