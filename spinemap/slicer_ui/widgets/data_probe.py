"""Slicer's Data Probe, which takes a quarter of the module panel's height on a laptop."""

import slicer

_MIN_WINDOW_HEIGHT_PX = 900  # from this height on, the table shows a whole chest above the Data Probe


def collapse_data_probe() -> bool:
    """Collapse the Data Probe if the main window is short, and return whether it was collapsed by this call."""
    window = slicer.util.mainWindow()
    return bool(window and window.height < _MIN_WINDOW_HEIGHT_PX and _set_collapsed(True))


def expand_data_probe() -> None:
    """Expand the Data Probe."""
    _set_collapsed(False)


def _set_collapsed(is_collapsed: bool) -> bool:
    probes = slicer.util.findChildren(slicer.util.mainWindow(), "DataProbeCollapsibleWidget")
    if not probes or probes[0].collapsed == is_collapsed:
        return False
    probes[0].collapsed = is_collapsed
    return True
