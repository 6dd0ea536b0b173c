"""The study's endpoints, covariates and group in the Cohort tab, and the dialogs that ask for a value."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import qt

from spinemap.core.types import Modality
from spinemap.slicer_ui.widgets.forms import PanelForm, Widget

if TYPE_CHECKING:
    from spinemap.cohort.study import StudyDesign


def read_study_options(ui: PanelForm, shown_design: "StudyDesign | None") -> dict[str, Any]:
    """Return the study fields of `ui` as keywords of `run_cohort`.

    An empty field keeps the cohort's stored value, unless the user has cleared a value of `shown_design` from it.
    """
    edits = {"endpoints": ui.endpointsEdit, "covariates": ui.covariatesEdit, "group": ui.groupEdit}
    return {
        name: edit.text.strip() or ("none" if getattr(shown_design, name, None) else None)
        for name, edit in edits.items()
    }


def show_study_design(ui: PanelForm, design: "StudyDesign") -> None:
    """Fill the study fields of `ui` from a cohort's stored `design`."""
    ui.endpointsEdit.text, ui.covariatesEdit.text = ", ".join(design.endpoints), ", ".join(design.covariates)
    ui.groupEdit.text = design.group


def add_endpoint(ui: PanelForm, kind: Modality) -> None:
    """Ask for one of the measurements of the modality `kind`, and append it to the endpoints in `ui`."""
    from spinemap.cohort.endpoints import get_endpoint_measures

    names_by_text = {f"{measure.column_heading}: {name}": name for name, measure in get_endpoint_measures(kind).items()}
    if text := ask_for_text(ui.tabs, "Add an endpoint", "Measurement:", sorted(names_by_text), is_editable=False):
        ui.endpointsEdit.text = ", ".join(filter(None, [ui.endpointsEdit.text.strip(", "), names_by_text[text]]))


def ask_for_text(parent: Widget, title: str, label: str, choices: Sequence[str], is_editable: bool) -> str:
    """Show a modal dialog, and return the chosen text, or an empty string if the user cancels.

    Args:
        parent: The widget that the dialog belongs to.
        title: The window title.
        label: The text above the field.
        choices: The texts to choose from.
        is_editable: Whether the user can type another text.
    """
    dialog = qt.QInputDialog(parent)
    dialog.windowTitle = title
    dialog.setLabelText(label)
    dialog.setOption(qt.QInputDialog.UseListViewForComboBoxItems, not is_editable)
    dialog.setComboBoxEditable(is_editable)
    dialog.setComboBoxItems(list(choices))
    text = dialog.textValue().strip() if dialog.exec_() else ""
    dialog.deleteLater()
    return text
