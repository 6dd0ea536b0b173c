"""Filenames in a result directory. docs/files.md describes each file."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from spinemap.core.levels import VERTEBRA_LEVELS
from spinemap.core.structures import CANAL, SACRUM, Structure, StructureType

RESULT_FILENAME = "result.json"
PREVIEW_FILENAME = "preview.png"
MEASUREMENTS_FILENAME = "measurements.csv"
SEGMENTATION_FILENAME = "vertebrae.seg.nrrd"
POINT_MARKUPS_FILENAME = "centroids.mrk.json"
ANNOTATIONS_FILENAME = "measurements.mrk.json"

LABELS_FILENAME = "vertebrae.nii.gz"
CENTROIDS_FILENAME = "centroids.json"
SLICE_MONTAGE_FILENAME = "slices.png"
BODY_LABELS_FILENAME = "bodies.nii.gz"
STRUCTURE_LABELS_FILENAME = "structures.nii.gz"
STRUCTURE_SEGMENTATION_FILENAME = "structures.seg.nrrd"
DICOM_SEG_FILENAME = "vertebrae.seg.dcm"
DICOM_SEG_FILENAMES = DICOM_SEG_FILENAME, "bodies.seg.dcm", "structures.seg.dcm"
_PER_LEVEL_STRUCTURES = [
    Structure(structure_type, level)
    for structure_type in (StructureType.VERTEBRA, StructureType.BODY, StructureType.DISC)
    for level in VERTEBRA_LEVELS
]
MESH_FILENAMES = {
    structure: f"{structure.structure_type}_{structure.level.name}.stl"
    for structure in _PER_LEVEL_STRUCTURES
    if structure.level
}
MESH_FILENAMES |= {structure: f"{structure.structure_type}.stl" for structure in (SACRUM, CANAL)}
DICOM_SR_FILENAME = "measurements.sr.dcm"
RTSTRUCT_FILENAME = "rtstruct.dcm"
CROP_TABLE_FILENAME = "crops.csv"
CROP_FILENAMES = {
    level: {content: f"crop_{level.name}_{content}.nii.gz" for content in ("image", "vertebra", "body", "roi")}
    for level in VERTEBRA_LEVELS
}
EXPORT_FILENAMES = {  # by export format, in the order of writing
    "stl": tuple(MESH_FILENAMES.values()),
    "dicom-seg": DICOM_SEG_FILENAMES,
    "dicom-sr": (DICOM_SR_FILENAME,),
    "rtstruct": (RTSTRUCT_FILENAME,),
    "crops": (CROP_TABLE_FILENAME, *(name for names in CROP_FILENAMES.values() for name in names.values())),
}
DICOM_EXPORT_FORMATS = "dicom-seg", "dicom-sr", "rtstruct"  # they reference the source series

REGIONS_FILENAME = "regions.seg.nrrd"
STAGE_MONTAGE_FILENAME = "stages.png"

BACKUP_DIRECTORY_NAME = "replaced"  # contains previous results that may have manual edits


def find_existing_exports(result_directory: Path) -> list[str]:
    """Return the export formats of which `result_directory` contains a file."""
    existing_filenames = {path.name for path in result_directory.glob("*")}
    return [name for name, filenames in EXPORT_FILENAMES.items() if not existing_filenames.isdisjoint(filenames)]


def iter_numbered_names(base_name: str) -> Iterator[str]:
    """Yield `base_name`, then `base_name` with the suffixes `-2`, `-3` and so on."""
    yield base_name
    yield from (f"{base_name}-{number}" for number in count(2))


def find_unused_path(directory: Path, base_name: str, suffix: str = "") -> Path:
    """Return the first path in `directory` that does not exist, from `base_name`, an optional number and `suffix`."""
    paths = (directory / f"{name}{suffix}" for name in iter_numbered_names(base_name))
    return next(path for path in paths if not path.exists())
