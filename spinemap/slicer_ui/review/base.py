"""The base class of results in the scene, which can be corrected, saved with the scene and exported."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from spinemap.core.chosen_angles import AngleArgument
from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Finding
from spinemap.core.levels import Level
from spinemap.core.result import CONFIDENCE_THRESHOLD, Result
from spinemap.core.types import Modality
from spinemap.slicer_ui.mrml import references
from spinemap.slicer_ui.protocols import DisplayableNode, MarkupsNode, MrmlNode, SegmentationNode, VolumeNode
from spinemap.slicer_ui.worker.coroutines import UiCoroutine

if TYPE_CHECKING:
    from spinemap.slicer_ui.worker.jobs import ResultSnapshot

SceneState = dict[str, Any]
SCENE_FORMAT_VERSION = 2
_STATE_ATTRIBUTE = "SpineMap.State"


@dataclass(frozen=True)
class VertebraRow:
    """A row of the panel's table: the level label `name`, the label's `confidence`, and the QC `warning` text."""

    name: str
    confidence: float
    warning: str

    @classmethod
    def from_findings(cls, level: Level, confidence: float, findings: Sequence[Finding]) -> "VertebraRow":
        """Build the row of `level` from the unresolved `findings` that concern the level.

        If `confidence` is below `CONFIDENCE_THRESHOLD`, findings without a level are included too; if there are none of
        either kind, all findings are.
        """
        relevant_findings = [
            finding
            for finding in findings
            if level in finding.levels or (not finding.levels and confidence < CONFIDENCE_THRESHOLD)
        ]
        if not relevant_findings and confidence < CONFIDENCE_THRESHOLD:
            relevant_findings = list(findings)
        return cls(level.name, confidence, " ".join(finding.text for finding in relevant_findings))


class ResultReview[ResultT: Result](ABC):
    """A result in the scene.

    Args:
        centroid_node: The point list that stores the result's state in an attribute and refers to its other nodes.
    """

    kind: ClassVar[Modality]

    def __init__(self, centroid_node: MarkupsNode) -> None:
        if centroid_node.GetAttribute(references.MODALITY_ATTRIBUTE) != self.kind:
            raise SpineMapError(
                f"'{centroid_node.GetName()}' is not the centroid point list of a SpineMap {self.kind} result."
            )
        self.centres = centroid_node
        self.is_updating = False  # lets observers distinguish programmatic point changes from the user's edits
        self.prefetched_result: Any = None
        self._has_shown_segments = False
        self._undo_action: Callable[[], None] | None = None

    @classmethod
    @abstractmethod
    def add_to_scene(cls, result: ResultT, volume: VolumeNode) -> Self:
        """Add `result` to the scene in new nodes on `volume`, and return its review."""

    @abstractmethod
    def result(self) -> ResultT:
        """Return the current result, with all corrections applied."""

    @abstractmethod
    def follow_points(self) -> None:
        """Update the result from the control points that were added, moved or deleted."""

    def create_prefetch_job(self) -> Callable[[], object] | None:
        """Return a worker job that precomputes part of `follow_points` after a point has changed, or None.

        The caller assigns the job's return value to `prefetched_result`.
        """
        return None

    def update_cache_async(self) -> UiCoroutine:
        """Update the cache in coroutine steps, so that the next `get_cached_result` call returns immediately."""
        yield from ()

    @abstractmethod
    def create_snapshot(self, reviewed: bool) -> "ResultSnapshot":
        """Return the data needed to write the result's files. If `reviewed`, reject segments that would be lost."""

    def export(
        self, folder: str | Path, overwrite: bool = False, reviewed: bool = False, **export_options: object
    ) -> str:
        """Write the same files as the command line, with all corrections and edits.

        Args:
            folder: The output directory.
            overwrite: Whether to replace an existing result.
            reviewed: Whether a reader has verified the result. Only reviewed results are used as training labels.
            export_options: For CT, the keywords `export` and `series` of `CtResult.save`.

        Returns:
            A message that says where the previous result was archived, or an empty string.
        """
        return self.create_snapshot(reviewed).write_files(folder, overwrite, reviewed, **export_options)

    def render_deferred_nodes(self) -> UiCoroutine:
        """Render, in coroutine steps, the nodes that the panel's table does not depend on."""
        from spinemap.slicer_ui.mrml import nodes

        nodes.regroup_segmentations(self.centres, self.volume)
        if not self._has_shown_segments:
            self._has_shown_segments = True
            # When a scene is loaded after another, each slice view's controller in Slicer 5.12 hides one segment.
            for node, _ in self._iter_editable_segments():
                node.GetDisplayNode().SetAllSegmentsVisibility(True)
        yield from ()

    @abstractmethod
    def show_in_views(self) -> None:
        """Show this result and no other in the layout of its modality, with the views fitted to the spine."""

    @abstractmethod
    def focus_level(self, level_name: str | None) -> None:
        """Zoom the views to the vertebra `level_name` and show only its handles, or show the whole spine for None."""

    @abstractmethod
    def set_angles(self, angles: AngleArgument) -> None:
        """Replace the chosen angles with `angles`, such as `["T10:L2"]`, and measure and draw them."""

    @abstractmethod
    def start_hip_placement(self) -> bool:
        """Show the hip centres, start place mode if one is missing, and return whether place mode was started."""

    def find_centroid_index(self, level_name: str) -> int:
        """Return the index in `centres` of the centroid of the level `level_name`, or -1 if there is none."""
        return self.centres.GetControlPointIndexByLabel(level_name)

    def get_cached_result(self) -> ResultT:
        """Return the current result faster than `result`, with a label map that may not cover the whole image."""
        return self.result()

    def build_rows(self, result: ResultT | None = None) -> list[VertebraRow]:
        """Build the rows of the panel's table from `result`, which defaults to `get_cached_result()`."""
        result = result or self.get_cached_result()
        findings = result.unresolved_findings
        return [
            VertebraRow.from_findings(level, confidence, findings)
            for level, confidence in zip(result.levels, result.confidences, strict=True)
        ]

    def format_summary(self) -> str:
        """Return a summary of the detected vertebrae and of each reason for review."""
        return self.get_cached_result().summary()

    @property
    def volume(self) -> VolumeNode:
        """Return the volume node that the result was computed from."""
        return cast(VolumeNode, self._require_node(references.VOLUME_ROLE))

    @property
    def hip_centres(self) -> MarkupsNode | None:
        """Return the draggable centres of the femoral heads, or None if none has been located or placed."""
        return cast(MarkupsNode | None, references.get_referenced_node(self.centres, references.HIP_CENTERS_ROLE))

    @property
    def control_point_nodes(self) -> list[MarkupsNode]:
        """Return the point lists in which the user's edits are applied as corrections."""
        return [self.centres]

    @property
    def can_undo(self) -> bool:
        """Return whether there is a correction to undo."""
        return self._undo_action is not None

    def undo(self) -> None:
        """Undo the last correction, and leave all other changes intact."""
        if self._undo_action:
            with self._mark_updating():
                self._undo_action()
            self._undo_action = None

    def get_revision(self) -> object:
        """Return a value that changes after any correction or segment edit."""
        from spinemap.slicer_ui.mrml import labelmaps

        segment_revisions = []
        for node, segment_ids in self._iter_editable_segments():
            names = [node.GetSegmentation().GetSegment(segment_id).GetName() for segment_id in segment_ids]
            segment_revisions.append((names, labelmaps.get_segment_revisions(node, segment_ids)))
        return self.centres.GetAttribute(_STATE_ATTRIBUTE), segment_revisions

    @abstractmethod
    def _iter_editable_segments(self) -> Iterator[tuple[SegmentationNode, Sequence[str]]]:
        """Yield each segmentation node whose edits are read back, with the IDs of its editable segments."""

    @staticmethod
    def _check_segments(node: SegmentationNode, expected_names: Mapping[str, str], reviewed: bool) -> None:
        """Raise if a segment's name differs from `expected_names`, or if `reviewed` and a segment has been added."""
        segmentation = node.GetSegmentation()
        for segment_id in segmentation.GetSegmentIDs():
            actual_name, expected_name = segmentation.GetSegment(segment_id).GetName(), expected_names.get(segment_id)
            if expected_name and actual_name != expected_name:
                raise SpineMapError(
                    f"{expected_name} was renamed '{actual_name}' outside this panel. Restore its name."
                )
            if not expected_name and reviewed:
                raise SpineMapError(
                    f"The added segment '{actual_name}' cannot be saved. Merge it into a vertebra, or delete it."
                )

    def _check_same_transform(self, segmentation: SegmentationNode) -> None:
        """Raise if `segmentation` and the volume have different parent transforms, which would misalign them."""
        if segmentation.GetParentTransformNode() is not self.volume.GetParentTransformNode():
            raise SpineMapError(
                "This result and its image are under different transforms. Apply the same transform to both."
            )

    @classmethod
    def _from_nodes(
        cls, centroid_node: MarkupsNode, volume: VolumeNode, nodes_by_role: Mapping[str, DisplayableNode]
    ) -> Self:
        for role, node in {references.VOLUME_ROLE: volume, **nodes_by_role}.items():
            references.set_referenced_node(centroid_node, role, node)
        centroid_node.SetAttribute(references.MODALITY_ATTRIBUTE, cls.kind.value)
        return cls(centroid_node)

    def _require_node(self, role: str) -> MrmlNode:
        node = references.get_referenced_node(self.centres, role)
        if node is None:
            raise SpineMapError(f"The {role} of this result has been deleted.")
        return node

    def _load_state(self) -> SceneState:
        state = json.loads(self.centres.GetAttribute(_STATE_ATTRIBUTE) or "{}")
        if state["format"] > SCENE_FORMAT_VERSION:
            raise SpineMapError("This result was saved by a newer version of SpineMap. Update the extension.")
        return state

    def _store_state(self, state: SceneState) -> None:
        self.centres.SetAttribute(_STATE_ATTRIBUTE, json.dumps({"format": SCENE_FORMAT_VERSION, **state}))

    @contextmanager
    def _mark_updating(self) -> Iterator[None]:
        was_updating, self.is_updating = self.is_updating, True
        try:
            yield
        finally:
            self.is_updating = was_updating
