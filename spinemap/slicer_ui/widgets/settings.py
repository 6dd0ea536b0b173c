"""Persistence of a panel's settings in its parameter node, and helpers that keep node selections stable."""

import json
from collections.abc import Callable, Mapping, Sequence

import slicer
import vtk
from slicer.util import VTKObservationMixin

from spinemap.slicer_ui.protocols import MrmlNode, MrmlScene, ParameterNode
from spinemap.slicer_ui.widgets.forms import NodeSelector, PanelForm, Widget

NODE_CHANGED_SIGNAL = "currentNodeChanged(vtkMRMLNode*)"
NODE_PROPERTY = "currentNodeID"
_SIGNALS_BY_PROPERTY = {
    NODE_PROPERTY: [NODE_CHANGED_SIGNAL],
    "currentIndex": ["currentIndexChanged(int)"],
    "value": ["valueChanged(int)"],
    "checked": ["toggled(bool)"],
    "text": ["textChanged(QString)"],
    "currentPath": ["currentPathChanged(QString)", "validInputChanged(bool)"],  # clearing emits only the second
}
_OBSERVER_PRIORITY = 100.0  # high, so that SelectionGuard runs before the selectors' own observers


def connect_node_changed(selector: NodeSelector, slot: Callable[[], None]) -> None:
    """Call `slot` only when `selector` switches to another node.

    The selector's own signal is also emitted when the current node is renamed or its row index changes.
    """
    previous_node = selector.currentNode()

    def notify_if_changed() -> None:
        nonlocal previous_node
        if selector.currentNode() is not previous_node:
            previous_node = selector.currentNode()
            slot()

    selector.connect(NODE_CHANGED_SIGNAL, notify_if_changed)


class SelectionGuard(VTKObservationMixin):
    """An observer that clears any of `selectors` whose node is being removed.

    The selector would otherwise switch to the next node, which may belong to another patient.
    """

    def __init__(self, selectors: Sequence[NodeSelector[MrmlNode]]) -> None:
        super().__init__()
        self._selectors = selectors
        scene = slicer.mrmlScene
        self.addObserver(
            scene, scene.NodeAboutToBeRemovedEvent, self._onNodeAboutToBeRemoved, priority=_OBSERVER_PRIORITY
        )

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _onNodeAboutToBeRemoved(self, scene: MrmlScene, event: str, node: MrmlNode) -> None:
        for selector in self._selectors:
            if selector.currentNode() is node:
                selector.setCurrentNode(None)


class PanelSettings:
    """A panel's settings, saved to the parameter node on every change unless `is_paused` is set.

    Args:
        ui: The panel's widgets.
        properties: The name of the property to save, by widget name. Use `NODE_PROPERTY` for a node selector.
        get_parameter_node: A function that returns the module's parameter node in the current scene.
    """

    def __init__(
        self, ui: PanelForm, properties: Mapping[str, str], get_parameter_node: Callable[[], ParameterNode]
    ) -> None:
        self._selectors: dict[str, NodeSelector[MrmlNode]] = {}
        self._widget_properties: dict[str, tuple[Widget, str]] = {}
        for name, property_name in properties.items():
            widget = getattr(ui, name)
            for signal in _SIGNALS_BY_PROPERTY[property_name]:
                widget.connect(signal, self._save_to_scene)
            if property_name == NODE_PROPERTY:
                self._selectors[name] = widget
            else:
                self._widget_properties[name] = widget, property_name
        self._defaults = {name: getattr(*setting) for name, setting in self._widget_properties.items()}
        self._get_parameter_node = get_parameter_node
        self.is_paused = False

    @property
    def selectors(self) -> list[NodeSelector[MrmlNode]]:
        """Return the node selectors among the saved widgets."""
        return list(self._selectors.values())

    def load_from_scene(self) -> None:
        """Set the widgets to the values that are saved in the scene."""
        node = self._get_parameter_node()
        self.is_paused = True
        try:
            for name, selector in self._selectors.items():
                saved_node = node.GetNodeReference(name)
                if saved_node or selector.noneEnabled:
                    selector.setCurrentNode(saved_node)
            for name, (widget, property_name) in self._widget_properties.items():
                saved_json = node.GetParameter(name)
                setattr(widget, property_name, json.loads(saved_json) if saved_json else self._defaults[name])
        finally:
            self.is_paused = False

    def reset_widgets(self, *names: str) -> None:
        """Reset the widgets `names` to their default values."""
        for name in names:
            if name in self._selectors:
                self._selectors[name].setCurrentNode(None)
            else:
                setattr(*self._widget_properties[name], self._defaults[name])

    def _save_to_scene(self) -> None:
        if self.is_paused:
            return
        node = self._get_parameter_node()
        for name, selector in self._selectors.items():
            node.SetNodeReferenceID(name, selector.currentNodeID or None)
        for name, setting in self._widget_properties.items():
            node.SetParameter(name, json.dumps(getattr(*setting)))
