"""The hidden segmentations of the structures that are derived from a CT result."""

import hashlib
from contextlib import suppress
from typing import cast

import numpy as np
import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.structures import SACRUM, Structure
from spinemap.ct.result import CtResult
from spinemap.ct.structures.derived_masks import StructureLabelMap, derive_structure_masks
from spinemap.slicer_ui.mrml import labelmaps, nodes, references
from spinemap.slicer_ui.protocols import MarkupsNode, SegmentationNode, VolumeNode
from spinemap.slicer_ui.worker.coroutines import UiCoroutine

# Saved scenes store these roles, so they must never change.
BODIES_ROLE = "bodies"
STRUCTURES_ROLE = "structures"

_SOURCE_CHECKSUM_ATTRIBUTE = "SpineMap.DrawnFrom"


class CtStructureNodes:
    """The hidden segmentations of a CT result: one of the vertebral bodies, and one of the discs, canal and sacrum.

    Only edits to the sacrum are read back. The other segments are derived from the result.

    Args:
        centroid_node: The result's centroid point list.
        volume: The result's volume node.
    """

    def __init__(self, centroid_node: MarkupsNode, volume: VolumeNode) -> None:
        self._centroid_node, self._volume = centroid_node, volume

    def get_or_create_node(self, role: str) -> SegmentationNode:
        """Return the segmentation of `role`, which is `BODIES_ROLE` or `STRUCTURES_ROLE`, creating it if needed."""

        def add_hidden_segmentation() -> SegmentationNode:
            node = nodes.add_empty_segmentation(self._volume, role)
            node.GetDisplayNode().SetVisibility(False)
            return node

        return nodes.get_or_create_result_node(self._centroid_node, role, add_hidden_segmentation)

    def add_sacrum(self, sacrum: sitk.Image) -> None:
        """Add a segment for the binary mask `sacrum`."""
        _write_structure_segments(self.get_or_create_node(STRUCTURES_ROLE), [SACRUM], sacrum)

    def find_sacrum_node(self) -> SegmentationNode | None:
        """Return the segmentation that contains the sacrum's segment, or None."""
        node = cast(SegmentationNode | None, references.get_referenced_node(self._centroid_node, STRUCTURES_ROLE))
        return node if node and SACRUM.name in node.GetSegmentation().GetSegmentIDs() else None

    def get_sacrum_checksum(self) -> object:
        """Return a value that changes when the sacrum is edited, but not when the derived segments are redrawn."""
        node = self.find_sacrum_node()
        return node and labelmaps.get_segment_checksum(node, SACRUM.name, self._volume)

    def read_sacrum(self) -> sitk.Image | None:
        """Return the sacrum mask with the user's edits, or None if the segment is missing or empty."""
        if node := self.find_sacrum_node():
            with suppress(SpineMapError):  # the segment was erased completely
                return nodes.read_segments(node, [SACRUM.name], self._volume)
        return None

    def draw_segments_async(self, result: CtResult) -> UiCoroutine:
        """Update both segmentations from `result` in coroutine steps, unless they are up to date."""
        checksum = _compute_result_checksum(result)
        segmentation_nodes = [self.get_or_create_node(BODIES_ROLE), self.get_or_create_node(STRUCTURES_ROLE)]
        if all(node.GetAttribute(_SOURCE_CHECKSUM_ATTRIBUTE) == checksum for node in segmentation_nodes):
            return
        for node, label_map in zip(segmentation_nodes, derive_structure_masks(result), strict=True):
            yield None
            _redraw_structures(node, label_map)
            node.SetAttribute(_SOURCE_CHECKSUM_ATTRIBUTE, checksum)


def _redraw_structures(node: SegmentationNode, label_map: StructureLabelMap) -> None:
    labelmaps.remove_segments_except(node, [SACRUM.name])
    derived_structures = [structure for structure in label_map.structures if structure != SACRUM]
    if derived_structures:
        label_mapping = {
            structure.label_value: instance_label
            for instance_label, structure in enumerate(derived_structures, start=1)
        }
        _write_structure_segments(
            node, derived_structures, sitk.ChangeLabel(label_map.labels, {SACRUM.label_value: 0} | label_mapping)
        )


def _write_structure_segments(node: SegmentationNode, structures: list[Structure], instance_labels: sitk.Image) -> None:
    structures_by_id = {structure.name: structure for structure in structures}
    nodes.write_segments(node, list(structures_by_id), instance_labels)
    nodes.set_segment_properties(node, structures_by_id)


def _compute_result_checksum(result: CtResult) -> str:
    """Return a checksum of the values in `result` that the derived segments depend on."""
    values: list[float] = [0 if result.sacrum is None else sitk.GetArrayViewFromImage(result.sacrum).sum()]
    for vertebra in result.vertebrae:
        shape = vertebra.body.shape
        values += [vertebra.level.value, vertebra.volume_mm3, *(shape.points_lps_mm.ravel() if shape else ())]
    return hashlib.sha256(np.round(values, 1).tobytes()).hexdigest()
