"""The types that describe a measure."""

from dataclasses import dataclass
from enum import StrEnum


class MeasureScope(StrEnum):
    """The object that a measure describes: a whole vertebra, a vertebral body, the spine or the image."""

    VERTEBRA = "vertebra"
    BODY = "body"
    SPINE = "spine"
    IMAGE = "image"


@dataclass(frozen=True)
class MeasureDefinition:
    """The metadata of one measured or recorded quantity.

    Args:
        name: The key in result files. It ends in the unit, if there is one.
        scope: The object that the measure describes.
        title: The display name.
        unit: The display unit; empty for a ratio, a grade or a categorical value.
        definition: A self-contained description of how the value is measured.
        decimals: The number of decimal places that are reported.
        is_categorical: Whether the value is a category or a level instead of a number.
    """

    name: str
    scope: MeasureScope
    title: str
    unit: str
    definition: str
    decimals: int = 1
    is_categorical: bool = False

    @property
    def column_heading(self) -> str:
        """Return the title followed by the unit in parentheses, for use as a table heading."""
        return f"{self.title} ({self.unit})" if self.unit else self.title


def create_categorical_measure(name: str, scope: MeasureScope, title: str, definition: str) -> MeasureDefinition:
    """Create the definition of a measure whose value is a category or a level."""
    return MeasureDefinition(name, scope, title, "", definition, is_categorical=True)
