"""The panel's two lists: the QC warnings, and the measurements of the whole spine."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from html import escape
from math import ceil

import qt

from spinemap.core.findings import Finding
from spinemap.core.measure_definitions import MeasureScope
from spinemap.core.result import Result
from spinemap.slicer_ui.widgets.forms import ListWidget
from spinemap.slicer_ui.widgets.vertebra_table import WARNING_BACKGROUND_RGB, highlight_item

_MAX_WARNING_LINE_COUNT = 4  # the list scrolls beyond this, so that the table keeps its height on a laptop
_WARNING_TEXT_WIDTH_PX = 335  # in a 400 px panel; the list has no width of its own until it is shown
_ITEM_PADDING_PX = 4


def list_warnings(result: Result) -> list[Finding]:
    """Return the unresolved findings of `result`, followed by the warnings about values that need no review."""
    notes = [warning for warning in result.measurements.value_warnings if not warning.needs_review]
    return [*result.unresolved_findings, *notes]


def populate_warning_list(widget: ListWidget, warnings: Sequence[Finding]) -> None:
    """Fill `widget` with `warnings`, and fit its height to them. An empty list is hidden."""
    widget.clear()
    for warning in warnings:
        item = qt.QListWidgetItem(f"\N{BULLET} {warning.text}")
        if warning.needs_review:
            highlight_item(item, WARNING_BACKGROUND_RGB)
        widget.addItem(item)
    metrics = widget.fontMetrics()
    line_count = sum(ceil(metrics.boundingRect(warning.text).width() / _WARNING_TEXT_WIDTH_PX) for warning in warnings)
    widget.setFixedHeight(min(line_count, _MAX_WARNING_LINE_COUNT) * metrics.lineSpacing() + 2 * _ITEM_PADDING_PX)
    widget.visible = bool(warnings)
    widget.scrollToTop()


def populate_overall_list(widget: ListWidget, result: Result, endpoints: Collection[str], show_all: bool) -> None:
    """Fill `widget` with the whole-spine values of `result`, with those that are flagged marked and on top.

    Args:
        widget: The list to fill.
        result: The result under review.
        endpoints: The names of the measures that are listed first, in bold.
        show_all: Whether to include the values that describe the image.
    """
    measurements, flagged_names = result.measurements, result.flagged_measurements
    scopes = [MeasureScope.SPINE, MeasureScope.IMAGE] if show_all else [MeasureScope.SPINE]
    definitions = measurements.definitions
    names = [name for scope in scopes for name in measurements.format_values() if definitions[name].scope is scope]
    widget.clear()
    for name in sorted(names, key=lambda name: (name not in endpoints, name not in flagged_names)):
        single_value = replace(measurements, overall={name: measurements.overall[name]})
        for line in single_value.format_overall_lines(*scopes):
            text = line.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
            item = qt.QListWidgetItem(f"{text}?" if name in flagged_names else text)
            item.setToolTip(f"<p>{escape(definitions[name].definition)}</p>")  # Qt wraps only rich text
            if name in flagged_names:
                highlight_item(item, WARNING_BACKGROUND_RGB)
            if name in endpoints:
                font = item.font()
                font.setBold(True)
                item.setFont(font)
            widget.addItem(item)
