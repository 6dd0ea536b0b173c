"""The views show each kind of result. `make pictures` saves these screens as the figures of the documentation."""

import os
from pathlib import Path

import numpy as np
import slicer
from desktop import user
from PIL import Image

from spinemap import Level, read_scan
from spinemap.ct.preview import render_ct_preview

FIGURE_DIRECTORY = os.environ.get("SPINEMAP_PICTURES")
FOLLOW_UP_PATH = Path(__file__).parents[2] / "examples/screening/follow_up.nii.gz"


def save_figure(image, filename):
    """Save `image` with a palette of 256 colours, of which a quarter are reserved for greys."""
    if FIGURE_DIRECTORY:
        image, palette = image.convert("RGB"), Image.new("P", (1, 1))
        colors = image.quantize(192, method=Image.Quantize.MAXCOVERAGE, kmeans=2).getpalette()
        palette.putpalette([*colors, *np.repeat(np.arange(0, 256, 4), 3).tolist()])
        image.quantize(palette=palette, dither=Image.Dither.NONE).save(Path(FIGURE_DIRECTORY, filename), optimize=True)


def check_and_save_screen(view_names, filename):
    """Assert that each of `view_names` shows an image and a coloured overlay, and save the window as `filename`."""
    user.move_mouse(slicer.util.mainWindow().statusBar())
    screen = user.grab_screen()
    for view in map(user.get_slice_view, view_names):
        corner = view.mapToGlobal(view.rect.topLeft())
        pixels = np.asarray(screen)[corner.y() :, corner.x() :][: view.height, : view.width]
        assert np.mean(pixels.min(axis=2) > 40) > 0.1
        assert np.mean(np.ptp(pixels, axis=2) > 12) > 0.005
    save_figure(
        screen.crop((0, 0, screen.width, screen.height - slicer.util.mainWindow().statusBar().height)), filename
    )


def test_views_show_ct_result(ct_panel, ct_review, chest, chest_result):
    user.click_row(ct_panel, "T11")
    check_and_save_screen(("Spine", "Red", "Yellow", "Green"), "slicer_ct.png")
    save_figure(render_ct_preview(chest_result, chest), "ct_preview.png")


def test_view_shows_xray_result(xray_review):
    check_and_save_screen(("Red",), "slicer_xray.png")


def test_views_show_baseline_and_follow_up(ct_panel, ct_review):
    ct_panel.ui.volumeSelector.setCurrentNode(ct_panel.logic.addImage(read_scan(FOLLOW_UP_PATH), "Follow-up"))
    user.open_tab(ct_panel, "Settings")
    user.select_item(ct_panel.ui.topSelector, "T7")  # one level too cranial
    user.click(ct_panel.ui.applyButton)
    user.open_tab(ct_panel, "Compare")
    user.select_item(ct_panel.ui.compareSelector, ct_review.centres.GetName())
    comparison = ct_panel.compareWidget.comparison
    assert comparison.new_fractures == (Level.T11,)
    fractured_name = comparison.matching.level_map[Level.T11].name
    user.press_keys(*["j"] * (user.get_level_names(ct_panel).index(fractured_name) + 1))
    check_and_save_screen(("Red", "Yellow"), "slicer_compare.png")
