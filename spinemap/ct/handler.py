"""The CT implementation of `spinemap.modalities.ModalityHandler`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from spinemap.ct.downsampling import load_mask, load_scan
from spinemap.ct.pipeline import segment_ct
from spinemap.ct.preview import render_ct_preview
from spinemap.ct.storage.output import create_ct_output
from spinemap.ct.storage.reader import has_ct_edits, read_ct_result, read_edited_ct_result
from spinemap.ct.storage.writer import write_ct_result
from spinemap.io.tables import parse_bool_cell, parse_number_cell
from spinemap.io.volumes import read_scan


class CtHandler:
    """The operations on CT scans and their results."""

    plural_noun = "CT scans"
    lazy_imports = ("scipy.ndimage",)
    setting_parsers: Mapping[str, Callable[[str], dict[str, Any]]] = {
        "top": lambda text: {"top": text},
        "level": lambda text: {"levels": text},
        "thoracic": lambda text: {"thoracic": _parse_count(text, "thoracic")},
        "lumbar": lambda text: {"lumbar": _parse_count(text, "lumbar")},
        "hu_to_bmd": lambda text: {"hu_to_bmd": text},
        "angle": lambda text: {"angles": text},
        "series": lambda text: {},  # used by `read_image`, not by the pipeline
        "mask": lambda text: {"mask": load_mask(text)},
        "keep_labels": lambda text: {"keep_labels": parse_bool_cell(text, "keep_labels")},
    }

    read_image = staticmethod(read_scan)
    read_downsampled_image = staticmethod(load_scan)
    run_pipeline = staticmethod(segment_ct)
    create_output = staticmethod(create_ct_output)
    write_result = staticmethod(write_ct_result)
    render_preview = staticmethod(render_ct_preview)
    read_result = staticmethod(read_ct_result)
    read_edited_result = staticmethod(read_edited_ct_result)

    def has_edits(self, result_directory: Path, image: sitk.Image) -> bool:
        """Return whether the files in `result_directory` were edited manually. CT does not need `image` for that."""
        return has_ct_edits(result_directory)


def _parse_count(text: str, column: str) -> float:
    """Parse a vertebra count, accepting 11.0 for 11 as spreadsheets write it. The pipeline rejects other fractions."""
    count = parse_number_cell(text, column)
    return int(count) if count.is_integer() else count
