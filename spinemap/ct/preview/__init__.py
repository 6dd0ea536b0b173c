"""The preview images of a CT result. Each module of this package renders one kind of panel."""

import numpy as np
import SimpleITK as sitk
from PIL import Image

from spinemap.ct.measure.density import BMD, TRABECULAR_HU
from spinemap.ct.measure.fractures import FRACTURE_TYPE, is_fractured
from spinemap.ct.measure.listhesis import MEYERDING_GRADE, SLIP
from spinemap.ct.measure.spine import HEIGHT_NAMES
from spinemap.ct.preview.coronal_projection import render_coronal_projection
from spinemap.ct.preview.drawing import build_color_table
from spinemap.ct.preview.pelvis import render_lumbosacral_views
from spinemap.ct.preview.reformats import render_curved_reformats
from spinemap.ct.preview.ribs import render_rib_projection
from spinemap.ct.preview.tiles import render_axial_tiles
from spinemap.ct.result import CtResult
from spinemap.io import preview_layout
from spinemap.io.volume_validation import squeeze_extra_axes
from spinemap.spine.fracture_grading import GENANT_GRADE_KEY, HEIGHT_LOSS_KEY

TABLE_MEASURE_NAMES = (
    GENANT_GRADE_KEY,
    "grade_probability",
    FRACTURE_TYPE,
    HEIGHT_LOSS_KEY,
    TRABECULAR_HU,
    BMD,
    *HEIGHT_NAMES,
    "disc_below_mm",
    SLIP,
    MEYERDING_GRADE,
)
MONTAGE_COLUMN_COUNT = 6
MAX_COLUMN_HEIGHT_PX = 1300
PANEL_GAP_PX = 10


def render_ct_preview(result: CtResult, scan: sitk.Image | None) -> Image.Image:
    """Render the preview of `result` on `scan`: reformats, projections, axial tiles and measurements."""
    scan = None if scan is None else squeeze_extra_axes(scan)
    panels = render_curved_reformats(result, scan) + render_coronal_projection(result, scan)
    panels += [] if scan is None else render_rib_projection(result, scan)
    tiles = [render_axial_tiles(result, scan)] if scan is not None and result.density_regions else []
    fractured_levels = [level for level, values in result.measurements.by_level.items() if is_fractured(values)]
    table = preview_layout.render_measurement_table(
        result.measurements, TABLE_MEASURE_NAMES, fractured_levels, result.flagged_measurements
    )
    groups = panels, render_lumbosacral_views(result, scan), table + tiles
    columns = [column for group in groups for column in _stack_in_columns(group)]
    return preview_layout.compose_preview(result.summary(), columns)


def render_slice_montage(result: CtResult) -> Image.Image:
    """Render the kmeans method's matching slices of `result`, best first, with bright bodies and dark arches."""
    colors = build_color_table(dict(enumerate(result.levels, start=1)))
    zoom = 2 if len(result.slices[0].instance_labels) < 300 else 1
    selected_index = result.slices[0].index if result.options.slice is None else result.options.slice
    images_by_caption = {}
    for section in result.slices:
        pixels = colors[section.instance_labels] * np.where(section.body_mask, 1, 0.55)[..., None]
        caption = f"--slice {section.index}" + " (used)" * (section.index == selected_index)
        images_by_caption[caption] = Image.fromarray(pixels[::-1].repeat(zoom, 0).repeat(zoom, 1).astype(np.uint8))
    return preview_layout.compose_montage(images_by_caption, MONTAGE_COLUMN_COUNT)


def _stack_in_columns(panels: list[Image.Image]) -> list[Image.Image]:
    """Stack consecutive `panels` vertically while they fit into `MAX_COLUMN_HEIGHT_PX`, to keep the preview narrow."""
    columns = panels[:1]
    for panel in panels[1:]:
        top_px = columns[-1].height + PANEL_GAP_PX
        if top_px + panel.height > MAX_COLUMN_HEIGHT_PX:
            columns.append(panel)
            continue
        size_px = max(columns[-1].width, panel.width), top_px + panel.height
        column = Image.new("RGB", size_px, preview_layout.BACKGROUND_COLOR)
        column.paste(columns[-1])
        column.paste(panel, (0, top_px))
        columns[-1] = column
    return columns
