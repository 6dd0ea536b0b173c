"""The view layouts of a review, and the assignment of nodes to their views. Slicer imports this module at start-up."""

from collections.abc import Iterable
from typing import cast

import qt
import slicer

from spinemap.core.types import Modality
from spinemap.slicer_ui.protocols import DisplayableNode, LayoutNode, SliceCompositeNode, SliceNode

# The layout names of the views. Saved scenes store them, and the layout ID.
AXIAL_VIEW = "Red"
SAGITTAL_VIEW = "Yellow"
CORONAL_VIEW = "Green"
SPINE_VIEW = "Spine"
THREE_D_VIEW = "1"
CT_LAYOUT_ID = 7746  # arbitrary, and far above Slicer's own IDs

ORIENTATIONS = {AXIAL_VIEW: "Axial", SAGITTAL_VIEW: "Sagittal", CORONAL_VIEW: "Coronal", SPINE_VIEW: "Sagittal"}
ORTHOGONAL_VIEWS = AXIAL_VIEW, SAGITTAL_VIEW, CORONAL_VIEW
SCAN_VIEWS = *ORTHOGONAL_VIEWS, THREE_D_VIEW  # the views that show the scan at its true position
_SPINE_VIEW_GROUP = 7746  # Slicer moves only the views of one group to a clicked point or to the crosshair
_SPINE_VIEW_COLOR = 0.55, 0.7, 0.9
_MIN_VIEW_WIDTH_PX = 160  # three views of the default minimum width would widen a laptop's window
_ASSIGNED_VIEWS_ATTRIBUTE = "SpineMap.Views"
_SLICE_VIEW_XML = """<item splitSize="500"><view class="vtkMRMLSliceNode" singletontag="{}"/></item>"""
# Without splitters, the views would be resized whenever the text of a slice offset changes.
_CT_LAYOUT_XML = f"""
<layout type="horizontal" split="true">
 <item splitSize="380"><view class="vtkMRMLSliceNode" singletontag="{SPINE_VIEW}">
  <property name="orientation" action="default">Sagittal</property>
  <property name="viewlabel" action="default">S</property>
 </view></item>
 <item splitSize="620"><layout type="vertical">
  <item><layout type="horizontal" split="true">
   {_SLICE_VIEW_XML.format(SAGITTAL_VIEW)}{_SLICE_VIEW_XML.format(CORONAL_VIEW)}
  </layout></item>
  <item><layout type="horizontal" split="true">
   {_SLICE_VIEW_XML.format(AXIAL_VIEW)}
   <item splitSize="500"><view class="vtkMRMLViewNode" singletontag="{THREE_D_VIEW}"/></item>
  </layout></item>
 </layout></item>
</layout>"""


def get_layout_node() -> LayoutNode | None:
    """Return the scene's layout node, or None if Slicer runs without a main window."""
    return cast(LayoutNode | None, slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLLayoutNode"))


def register_layout() -> None:
    """Register the CT layout, which must precede loading a scene that was saved in this layout."""
    layout = get_layout_node()
    if layout and not layout.IsLayoutDescription(CT_LAYOUT_ID):
        layout.AddLayoutDescription(CT_LAYOUT_ID, _CT_LAYOUT_XML)


def show_modality_layout(kind: Modality) -> None:
    """Switch to the layout of the modality `kind`: one view for a radiograph, or the five views of a CT."""
    register_layout()
    if kind is Modality.CT:
        get_slice_view(SPINE_VIEW)
    show_layout(CT_LAYOUT_ID if kind is Modality.CT else slicer.vtkMRMLLayoutNode.SlicerLayoutOneUpRedSliceView)


def show_layout(layout_id: int) -> None:
    """Switch to the layout `layout_id`, and resize its views immediately, so that they can be fitted to an image."""
    layout, manager = get_layout_node(), slicer.app.layoutManager()
    if layout is None or layout.GetViewArrangement() == layout_id:
        return
    layout.SetViewArrangement(layout_id)
    if manager is None:
        return
    if layout_id == CT_LAYOUT_ID:
        for name in ORIENTATIONS:
            manager.sliceWidget(name).setMinimumWidth(_MIN_VIEW_WIDTH_PX)
        manager.sliceWidget(SPINE_VIEW).sliceController().showSliceOffsetSlider = False
    slicer.app.sendPostedEvents(None, qt.QEvent.LayoutRequest)


def get_slice_view(name: str) -> SliceNode:
    """Return the slice node with the layout name `name`. The spine view is added to the scene on first use."""
    scene = slicer.mrmlScene
    view = scene.GetSingletonNode(name, "vtkMRMLSliceNode")
    if view is None:
        view = scene.CreateNodeByClass("vtkMRMLSliceNode")  # has the orientation presets, unlike a direct instance
        view.UnRegister(None)
        view.SetName(name)
        view.SetLayoutName(name)
        view.SetOrientation(ORIENTATIONS[name])
        view = scene.AddNode(view)
    if name == SPINE_VIEW and view.GetViewGroup() != _SPINE_VIEW_GROUP:  # closing a scene resets these properties
        view.SetViewGroup(_SPINE_VIEW_GROUP)
        view.SetDefaultOrientation(ORIENTATIONS[name])
        view.SetLayoutLabel(name[0])
        view.SetLayoutColor(_SPINE_VIEW_COLOR)
    return cast(SliceNode, view)


def get_composite_node(name: str) -> SliceCompositeNode:
    """Return the node that selects the volumes of the slice view `name`, adding it if the view has no widget."""
    composite = slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode")
    if composite is None:
        composite = slicer.vtkMRMLSliceCompositeNode()
        composite.SetLayoutName(name)
        composite = slicer.mrmlScene.AddNode(composite)
    return cast(SliceCompositeNode, composite)


def get_view_id(name: str) -> str:
    """Return the node ID of the view with the layout name `name`."""
    return f"vtkMRMLViewNode{name}" if name == THREE_D_VIEW else get_slice_view(name).GetID()


def assign_default_views(node: DisplayableNode, view_names: Iterable[str]) -> bool:
    """Restrict `node` to the views `view_names` and return True, or return False if it has been assigned before.

    A node is assigned only once, so that the user's own choice of views is kept.
    """
    if node.GetAttribute(_ASSIGNED_VIEWS_ATTRIBUTE):
        return False
    node.SetAttribute(_ASSIGNED_VIEWS_ATTRIBUTE, "yes")
    node.GetDisplayNode().SetViewNodeIDs([get_view_id(name) for name in view_names])
    return True
