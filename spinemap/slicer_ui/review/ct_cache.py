"""The reading of a CT result from its scene nodes, with caches that keep a correction fast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.types import Modality
from spinemap.ct.editing.state import EditState
from spinemap.ct.result import CtResult
from spinemap.ct.result_builder import build_result, compute_measurement_bounding_box
from spinemap.ct.segmentation.instances import VertebraInstances
from spinemap.ct.storage import schema
from spinemap.io.scan import Scan
from spinemap.slicer_ui.mrml import labelmaps, references, volumes
from spinemap.slicer_ui.mrml.parameter_nodes import get_saved_model_directories
from spinemap.slicer_ui.mrml.slice_geometry import VolumeSliceGeometry
from spinemap.slicer_ui.protocols import SegmentationNode
from spinemap.slicer_ui.review.base import ResultReview
from spinemap.slicer_ui.review.ct_structures import CtStructureNodes
from spinemap.slicer_ui.worker.jobs import build_edited_ct_result


@dataclass(frozen=True)
class CachedInputs:
    """The vertebra `instances` and the surrounding `scan`, as read from the scene at `revision`."""

    revision: object
    instances: VertebraInstances
    scan: Scan


@dataclass(frozen=True)
class CachedResult:
    """The `result` that was measured at the review's `revision` and the volume's `volume_revision`."""

    revision: object
    volume_revision: object
    result: CtResult


class CachedCtReview(ResultReview[CtResult]):
    """The read-only part of a CT review, which measures the scene's segments again only after they have changed."""

    kind = Modality.CT
    _cached_inputs: CachedInputs | None = None
    _cached_result: CachedResult | None = None

    @property
    def segmentation(self) -> SegmentationNode:
        """Return the segmentation with one segment per vertebra."""
        return cast(SegmentationNode, self._require_node("segmentation"))

    @property
    def edit_state(self) -> EditState:
        """Return the current level labels and findings, without the vertebrae whose segments have been deleted."""
        return self._load_edit_state().select_vertebrae(self.segmentation.GetSegmentation().GetSegmentIDs())

    @property
    def slice_positions_mm(self) -> dict[int, float]:
        """Return the LPS x position of each matching slice of the k-means method, by slice index, best first."""
        return dict(self._load_state()["slices"])

    def get_revision(self) -> object:
        """Return a value that changes after any correction, or any edit to a vertebra or the sacrum."""
        return super().get_revision(), self._structure_nodes.get_sacrum_checksum()

    @property
    def _structure_nodes(self) -> CtStructureNodes:
        return CtStructureNodes(self.centres, self.volume)

    def _iter_editable_segments(self) -> Iterator[tuple[SegmentationNode, Sequence[str]]]:
        if node := cast(SegmentationNode | None, references.get_referenced_node(self.centres, "segmentation")):
            yield node, node.GetSegmentation().GetSegmentIDs()

    def _create_result_builder(self) -> partial[CtResult]:
        """Return a function that builds the result from the scan.

        The segments are read again, bypassing the cache, because a script can edit them without marking them as
        modified.
        """
        edit_state, slices = self.edit_state, tuple(self.slice_positions_mm)
        return partial(build_edited_ct_result, edit_state, self._read_instances(edit_state), slices)

    def _get_or_compute_result(self) -> CtResult:
        revision, volume_revision = self.get_revision(), volumes.get_volume_revision(self.volume)
        cached = (
            self._cached_result
            if self._cached_result and self._cached_result.volume_revision == volume_revision
            else None
        )
        if cached and cached.revision == revision:
            return cached.result
        edit_state, previous_result = self.edit_state, cached.result if cached else None
        inputs, slices = self._get_cached_inputs(edit_state), tuple(self.slice_positions_mm)
        result = build_result(
            edit_state, inputs.instances, inputs.scan, matching_slices=slices, previous_result=previous_result
        )
        self._cached_result = CachedResult(revision, volume_revision, result)
        return result

    def _get_cached_inputs(self, edit_state: EditState) -> CachedInputs:
        segment_revisions = [labelmaps.get_segment_revisions(*segments) for segments in self._iter_editable_segments()]
        revision = (
            edit_state.keys,
            edit_state.centroids_lps_mm.tolist(),
            segment_revisions,
            self._structure_nodes.get_sacrum_checksum(),
            volumes.get_volume_revision(self.volume),
        )
        if self._cached_inputs is None or self._cached_inputs.revision != revision:
            instances = self._read_instances(edit_state)
            # A zero origin can indicate a placeholder header, which would be undetectable after cropping.
            has_origin = volumes.get_node_ijk_to_lps(self.volume)[:3, 3].any()
            scan = volumes.read_volume_image(
                self.volume, compute_measurement_bounding_box(instances.instance_labels) if has_origin else None
            )
            self._cached_inputs = CachedInputs(revision, instances, Scan.from_image(scan))
        return self._cached_inputs

    def _read_instances(self, edit_state: EditState) -> VertebraInstances:
        return VertebraInstances(
            self._read_instance_labels(edit_state.keys),
            edit_state.centroids_lps_mm,
            sacrum=self._structure_nodes.read_sacrum(),
        )

    def _load_edit_state(self) -> EditState:
        state = self._load_state()
        return (
            schema.edit_state_from_json(state)
            if state["format"] > 1
            else schema.migrate_version_1_edit_state(state, get_saved_model_directories())
        )

    def _read_instance_labels(self, keys: list[str]) -> sitk.Image:
        self._check_transforms()
        return labelmaps.read_instance_labels(self.segmentation, keys, self.volume)

    def _check_transforms(self) -> None:
        self._check_same_transform(self.segmentation)
        if VolumeSliceGeometry(self.volume).has_displaced_slices:
            raise SpineMapError(
                "This result ignores the transform that positions the slices, so its distances would be incorrect. "
                "Select its segmentation as Input segmentation, and press Apply."
            )
