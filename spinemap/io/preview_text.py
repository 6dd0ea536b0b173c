"""Fast text rendering for previews. FreeType takes about 1 ms for each string, so each glyph is rendered only once."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

RgbUint8 = tuple[int, int, int]
_MIN_ADVANCE_EMS = 0.28  # the font's own space is too narrow to separate words
_LINE_HEIGHT_EMS = 1.3  # includes the ascenders and descenders


def render_text_mask(text: str, font_size_px: int) -> np.ndarray:
    """Return the coverage, 0 to 255, of the single line `text` as [y, x]."""
    return np.hstack([_render_glyph(character, font_size_px) for character in text or " "])


def paste_text_mask(image: Image.Image, top_left_px: Sequence[float], mask: np.ndarray, color: RgbUint8) -> None:
    """Draw the `mask` from `render_text_mask` on `image` in `color`."""
    image.paste(color, (round(top_left_px[0]), round(top_left_px[1])), Image.fromarray(mask))


@cache
def load_font(font_size_px: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's bundled font at `font_size_px`."""
    return ImageFont.load_default(font_size_px)


@cache
def _render_glyph(character: str, font_size_px: int) -> np.ndarray:
    font = load_font(font_size_px)
    width = max(round(font.getlength(character)), font.getbbox(character)[2], _MIN_ADVANCE_EMS * font_size_px)
    glyph = Image.new("L", (int(width), round(_LINE_HEIGHT_EMS * font_size_px)))
    ImageDraw.Draw(glyph).text((0, 0), character, 255, font)
    return np.asarray(glyph)
