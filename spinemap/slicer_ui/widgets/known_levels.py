"""The setting that specifies the level at points of the image, as `--level` does."""

import slicer

from spinemap.core.levels import Level
from spinemap.slicer_ui.mrml import references, views
from spinemap.slicer_ui.widgets.forms import PanelForm, show_status


def connect_known_levels(ui: PanelForm) -> None:
    """Make the level list of `ui` start the placement of a point that is labelled with the selected level."""

    def start_placement(index: int) -> None:
        name = ui.knownLevelSelector.currentText
        ui.knownLevelSelector.currentIndex = 0
        if not index:  # the first item is the list's title
            return
        node = ui.knownLevelsSelector.currentNode()
        if node is None:
            scene = slicer.mrmlScene
            node = scene.AddNewNodeByClass(references.POINT_LIST_CLASS, scene.GenerateUniqueName("Known levels"))
            ui.knownLevelsSelector.setCurrentNode(node)
        elif node.GetAttribute(references.MODALITY_ATTRIBUTE):
            show_status(ui, f"'{node.GetName()}' belongs to a result. Select None to create a point list.")
            return
        if (previous_index := node.GetControlPointIndexByLabel(name)) >= 0:
            node.RemoveNthControlPoint(previous_index)
        node.SetControlPointLabelFormat(name)
        views.start_markup_placement(node)
        show_status(ui, f"Click the centre of {name} in a view, and press Apply.")

    ui.knownLevelsSelector.setMRMLScene(slicer.mrmlScene)
    ui.knownLevelSelector.addItems(list(Level.__members__))
    ui.knownLevelSelector.connect("activated(int)", start_placement)
