"""The bundled samples in Slicer: their entries in the Sample Data module, and the self-tests that run on them."""

from pathlib import Path

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleTest

from spinemap.slicer_ui.review.base import ResultReview
from spinemap.slicer_ui.widgets.forms import show_status

_SAMPLE_CATEGORY = "SpineMap"


def register_sample(name: str, path: Path, thumbnail_path: str) -> None:
    """List the bundled image at `path` in the Sample Data module as `name`, once Slicer has started."""

    def register_source() -> None:
        if hasattr(slicer.modules, "sampledata"):
            from SampleData import SampleDataLogic

            SampleDataLogic.registerCustomSampleDataSource(
                category=_SAMPLE_CATEGORY,
                sampleName=name,
                uris=path.resolve().as_uri(),
                fileNames=f"{name}{''.join(path.suffixes)}",
                nodeNames=name,
                thumbnailFileName=thumbnail_path,
                loadFileTypes="VolumeFile",
            )

    slicer.app.connect("startupCompleted()", register_source)


class SampleSelfTest(ScriptedLoadableModuleTest):
    """The base class of the modules' self-tests."""

    def setUp(self) -> None:
        """Clear the scene."""
        slicer.mrmlScene.Clear()

    def showPassedResult(self, review: ResultReview) -> None:
        """Show `review` in the views and, if the module has been opened, in its panel, and report success."""
        message = "The self-test passed."
        if panel := getattr(slicer.modules, f"{type(self).__name__.removesuffix('Test')}Widget", None):
            panel.ui.volumeSelector.setCurrentNode(review.volume)
            panel.reviewWidget.showNewReview(review)
            show_status(panel.ui, message)
        else:
            review.show_in_views()
        self.delayDisplay(message)
