"""Writer for a DICOM Segmentation that references the source series."""

from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
import SimpleITK as sitk
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from spinemap.core.structures import Structure
from spinemap.core.version import __version__
from spinemap.io.dicom.export_source import PRODUCT_NAME, ExportSource, create_instance_keywords, save_instance

SEG_SERIES_NUMBER = 900
ANATOMICAL_STRUCTURE = Code("123037004", "SCT", "Anatomical Structure")


def write_dicom_seg(labels: sitk.Image, structures: Sequence[Structure], source: ExportSource, path: Path) -> None:
    """Write the `structures` in `labels` to `path` as a DICOM Segmentation on the slices of `source`."""
    segment_numbers = np.zeros(256, np.uint8)
    segment_numbers[[structure.label_value for structure in structures]] = range(1, len(structures) + 1)
    slices = np.zeros((len(source.frames), *source.series.size_px[::-1]), np.uint8)
    for frame_index, (column, row), section, _ in source.iter_label_sections(labels):
        slices[frame_index, row:, column:][: section.shape[0], : section.shape[1]] = segment_numbers[section]
    segmentation = hd.seg.Segmentation(
        source.datasets,
        slices,
        hd.seg.SegmentationTypeValues.BINARY,
        [_build_segment_description(number, structure) for number, structure in enumerate(structures, start=1)],
        **create_instance_keywords(SEG_SERIES_NUMBER, path.name.partition(".")[0].title()),
    )
    save_instance(segmentation, path)


def get_structure_code(structure: Structure) -> Code:
    """Return the SNOMED CT code of `structure`."""
    value, meaning = structure.snomed_concept
    return Code(value, "SCT", meaning)


def _build_segment_description(segment_number: int, structure: Structure) -> hd.seg.SegmentDescription:
    description = hd.seg.SegmentDescription(
        segment_number,
        structure.name,
        ANATOMICAL_STRUCTURE,
        get_structure_code(structure),
        hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        hd.AlgorithmIdentificationSequence(PRODUCT_NAME, codes.DCM.ArtificialIntelligence, __version__),
    )
    color = hd.color.CIELabColor.from_rgb(*(round(255 * channel) for channel in structure.color))
    description.RecommendedDisplayCIELabValue = list(color.value)
    return description
