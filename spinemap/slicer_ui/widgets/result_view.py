"""The Review tab: a result's summary, warnings and measurements, and the selection of a vertebra."""

from collections.abc import Callable, Collection, Sequence

import qt

from spinemap.core.chosen_angles import ChosenAngle, sort_chosen_angles
from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding
from spinemap.core.result import Result
from spinemap.core.text import format_count
from spinemap.slicer_ui.review.base import VertebraRow
from spinemap.slicer_ui.widgets import value_lists
from spinemap.slicer_ui.widgets.forms import PanelForm
from spinemap.slicer_ui.widgets.vertebra_table import populate_table

_MAX_TABLE_WIDTH_PX = 260  # leaves a third of a 400 px panel for the whole-spine values
_UNLIMITED_WIDTH_PX = 2**24 - 1  # Qt's QWIDGETSIZE_MAX


class ResultView:
    """The controller of the Review tab.

    Args:
        ui: The panel's widgets.
    """

    def __init__(self, ui: PanelForm) -> None:
        self.ui = ui
        self.endpoints: Collection[str] = ()
        self.selectionListeners: list[Callable[[str], None]] = []  # each receives the level label, or an empty string
        self._result: Result | None = None
        self._rows: Sequence[VertebraRow] = ()
        self._warnings: list[Finding] = []
        ui.table.connect("itemSelectionChanged()", self._onSelectionChanged)
        ui.table.connect("cellClicked(int,int)", self._onSelectionChanged)  # the only signal for the selected row
        ui.warningList.connect("itemClicked(QListWidgetItem*)", lambda: self._selectWarning(ui.warningList.currentRow))
        ui.allValuesBox.connect("toggled(bool)", self._populateValues)

    def showResult(self, result: Result, rows: Sequence[VertebraRow]) -> None:
        """Show `result`, with a table row for each of `rows`. The selection stays if the row count does."""
        self._result, self._rows = result, rows
        warningCount = len(result.unresolved_findings)
        state = (
            "Reviewed" if result.reviewed else format_count(warningCount, "warning") if warningCount else "No warnings"
        )
        self.ui.summaryLabel.text = f"{result.format_headline()} {state}."
        chosenAngles = filter(None, map(ChosenAngle.from_measure_name, result.measurements.overall))
        self.ui.anglesEdit.text = " ".join(map(str, sort_chosen_angles(chosenAngles)))
        self._showWarnings(value_lists.list_warnings(result))
        self._populateValues()

    def clearResult(self) -> None:
        """Remove the result's values, which also clears the selection."""
        self._result, self._rows = None, ()
        wasBlocked = self.ui.table.blockSignals(True)
        self.ui.table.rowCount = 0
        self.ui.table.blockSignals(wasBlocked)
        self.ui.summaryLabel.text = self.ui.anglesEdit.text = ""
        self.ui.overallList.clear()
        self.ui.overallList.scrollToTop()
        self._showWarnings([])

    def getLevelNames(self) -> list[str]:
        """Return the level label of each row."""
        return [row.name for row in self._rows]

    def getSelectedLevelName(self) -> str:
        """Return the level label of the selected table row, or an empty string if no row is selected."""
        # `currentRow` is no substitute: Qt makes the first row current, unselected, when the table gains focus.
        selectedCells = self.ui.table.selectedItems()
        return self._rows[selectedCells[0].row()].name if selectedCells else ""

    def requireSelectedLevelName(self) -> str:
        """Return the level label of the selected table row, or raise `SpineMapError` if no row is selected."""
        if not (name := self.getSelectedLevelName()):
            raise SpineMapError("Select a vertebra's row in the table first.")
        return name

    def selectLevel(self, name: str) -> None:
        """Select the row of the level `name`, or no row if `name` is empty, and notify the listeners once."""
        table = self.ui.table
        wasBlocked = table.blockSignals(True)
        table.clearSelection()
        if name:
            table.selectRow(self.getLevelNames().index(name))
        table.blockSignals(wasBlocked)
        self._onSelectionChanged()

    def stepSelection(self, step: int) -> None:
        """Move the selection caudally by `step` rows. Without a selection, start at the corresponding end."""
        names, selectedName = self.getLevelNames(), self.getSelectedLevelName()
        if selectedName:
            self.selectLevel(names[min(max(names.index(selectedName) + step, 0), len(names) - 1)])
        elif names:
            self.selectLevel(names[0 if step > 0 else -1])

    def selectNextWarning(self) -> None:
        """Select the next warning, wrapping around, and its vertebra."""
        if self._warnings:
            self._selectWarning((self.ui.warningList.currentRow + 1) % len(self._warnings))

    def _selectWarning(self, index: int) -> None:
        self.ui.warningList.currentRow = index
        warning = self._warnings[index]
        names = [level.name for level in warning.levels if level.name in self.getLevelNames()]
        # The levels of an uncertain numbering are the ends of the spine, all of which must be seen to count.
        self.selectLevel(names[0] if names and warning.code is not Code.NUMBERING_UNCERTAIN else "")

    def _showWarnings(self, warnings: list[Finding]) -> None:
        if warnings != self._warnings or not warnings:  # an unchanged list keeps its current item
            self._warnings = warnings
            value_lists.populate_warning_list(self.ui.warningList, warnings)

    def _populateValues(self) -> None:
        showAll = self.ui.allValuesBox.checked
        self.ui.valueSplitter.orientation = qt.Qt.Vertical if showAll else qt.Qt.Horizontal
        if self._result is not None:
            populate_table(self.ui.table, self._rows, self._result, self.endpoints, showAll)
            value_lists.populate_overall_list(self.ui.overallList, self._result, self.endpoints, showAll)
            self._resizeTable(showAll)

    def _resizeTable(self, showAll: bool) -> None:
        """Give the table most of the height if `showAll`, and otherwise the width that its columns need."""
        table = self.ui.table
        width = table.horizontalHeader().length() + table.verticalScrollBar().sizeHint.width() + 2 * table.frameWidth
        width = min(width, _MAX_TABLE_WIDTH_PX)
        table.minimumWidth, table.maximumWidth = (0, _UNLIMITED_WIDTH_PX) if showAll else (width, width)
        self.ui.valueSplitter.setSizes([3 * width, width])

    def _onSelectionChanged(self) -> None:
        name = self.getSelectedLevelName()
        for listener in self.selectionListeners:
            listener(name)
