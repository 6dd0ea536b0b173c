"""A user of desktop Slicer, whose mouse and key events come from the X server through xdotool."""

import subprocess
import time
from contextlib import contextmanager

import numpy as np
import qt
import slicer
from PIL import ImageGrab

TIMEOUT_S = 900  # turns a hang into a failure
_EVENT_DELAY_S = 0.15  # for the X server to deliver an event
_POLL_INTERVAL_S = 0.03
_DRAG_STEP_COUNT = 2
_MODULE_NAMES = ("SpineSegIdent", "SpineXrayLocalize")

dialog_handlers = []
unexpected_dialogs = []


def process_events(duration_s=_EVENT_DELAY_S):
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        slicer.app.processEvents()
        time.sleep(_POLL_INTERVAL_S)
    slicer.app.processEvents()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        process_events(_POLL_INTERVAL_S)


def is_idle(panel):
    review, cohort = panel.reviewWidget, panel.cohortWidget
    runners = [panel.jobRunner, panel.importRunner, panel.layerRunner, review.editRunner, review.renderRunner]
    runners += [cohort.navigationRunner, cohort.saveRunner]
    runners += [panel.exportWidget.exportRunner, panel.compareWidget.comparisonRunner]
    return not any(runner.is_busy for runner in runners)


def wait_until_idle():
    """Process events until both panels have finished their work."""
    process_events()
    panels = [getattr(slicer.modules, f"{name}Widget", None) for name in _MODULE_NAMES]
    wait_until(lambda: all(map(is_idle, filter(None, panels))))
    process_events()


def open_module(name):
    """Switch to the module `name`, and return its Python widget, if it has one."""
    slicer.util.selectModule(name)
    wait_until_idle()
    return getattr(slicer.modules, f"{name}Widget", None)


def send_input(*arguments):
    subprocess.run(["xdotool", *map(str, arguments)], env=slicer.util.startupEnvironment(), check=True)
    process_events()


def move_mouse(widget, point=None):
    """Move the pointer to `point` of `widget`, or its centre, and assert that no other widget covers it."""
    position = widget.mapToGlobal(widget.rect.center() if point is None else point)
    target = slicer.app.widgetAt(position)
    assert target == widget or widget.isAncestorOf(target), f"{widget.objectName} cannot be reached with the mouse"
    send_input("mousemove", position.x(), position.y())


def click(widget, point=None, wait=True):
    move_mouse(widget, point)
    send_input("click", 1)
    if wait:
        wait_until_idle()


def click_check_box(box):
    click(box, qt.QPoint(8, box.height // 2))


def scroll_down(widget):
    move_mouse(widget)
    send_input("click", 5)
    wait_until_idle()


def activate_window():
    """Give the keyboard focus to the open dialog or the main window. The display has no window manager."""
    window = slicer.app.activeModalWidget() or slicer.util.mainWindow()
    if not window.isActiveWindow and not slicer.app.activePopupWidget():
        window.activateWindow()
        wait_until(lambda: window.isActiveWindow)


def press_keys(*keys, wait=True):
    """Press each of `keys`, which are X keysyms such as "j" or "ctrl+Return"."""
    for key in keys:
        activate_window()
        send_input("key", key)
        if wait:
            wait_until_idle()


def type_text(text):
    activate_window()
    send_input("type", "--delay", 1, "--", text)


def enter_text(edit, text):
    """Replace the text of the line edit or path edit `edit`."""
    click(edit, qt.QPoint(12, edit.height // 2))
    press_keys("ctrl+a", "BackSpace")
    type_text(text)
    if slicer.app.activePopupWidget():  # a path's completions
        press_keys("Escape")


def open_tab(panel, title):
    bar = panel.ui.tabs.tabBar()
    click(bar, bar.tabRect([bar.tabText(index) for index in range(bar.count)].index(title)).center())


def click_view_item(view, index):
    view.scrollTo(index)
    process_events()
    click(view.viewport(), view.visualRect(index).intersected(view.viewport().rect).center())


def select_item(selector, text):
    """Open the combo box or node selector `selector`, and click the item `text`."""
    box = selector if selector.inherits("QComboBox") else selector.findChild(qt.QComboBox)
    index = box.findText(text)
    assert index >= 0, f"{selector.objectName} has no item {text}"
    click(box)
    process_events(slicer.app.doubleClickInterval / 1000)  # until then, the list ignores a release
    click_view_item(box.view(), box.model().index(index, 0, box.rootModelIndex()))


def get_level_names(panel):
    return [panel.ui.table.item(row, 0).text() for row in range(panel.ui.table.rowCount)]


def get_selected_name(panel):
    return panel.reviewWidget.resultView.getSelectedLevelName()


def get_list_texts(widget):
    return [widget.item(index).text() for index in range(widget.count)]


def click_row(panel, name):
    click_view_item(panel.ui.table, panel.ui.table.model().index(get_level_names(panel).index(name), 1))


def get_point_position(node, label):
    return np.array(node.GetNthControlPointPositionWorld(node.GetControlPointIndexByLabel(label)))


def get_slice_view(view_name):
    return slicer.app.layoutManager().sliceWidget(view_name).sliceView()


def to_view_point(view_name, position_ras_mm):
    """Return the widget coordinates at which the slice view `view_name` shows `position_ras_mm`."""
    view = get_slice_view(view_name)
    xy_to_ras = slicer.util.arrayFromVTKMatrix(view.mrmlSliceNode().GetXYToRAS())
    x, y, *_ = np.linalg.solve(xy_to_ras, [*position_ras_mm, 1])
    return qt.QPoint(round(x), round(view.height - 1 - y))


def click_position(view_name, position_ras_mm):
    view, point = get_slice_view(view_name), to_view_point(view_name, position_ras_mm)
    move_mouse(view, point + qt.QPoint(1, 0))  # a markup needs a move to notice the pointer
    click(view, point)


def drag_in_view(view_name, start_ras_mm, offset_px):
    """Drag with the left button from `start_ras_mm` by `offset_px`, which is (right, down)."""
    view, start = get_slice_view(view_name), to_view_point(view_name, start_ras_mm)
    move_mouse(view, start + qt.QPoint(1, 0))
    move_mouse(view, start)
    send_input("mousedown", 1)
    for fraction in np.linspace(0, 1, _DRAG_STEP_COUNT + 1)[1:]:
        move_mouse(view, start + qt.QPoint(*(round(fraction * offset) for offset in offset_px)))
    send_input("mouseup", 1)
    wait_until_idle()


def handle_open_dialog():
    """Pass an open modal dialog to the next handler, or close and record it, so that no test hangs."""
    dialog = slicer.app.activeModalWidget()
    if dialog is None or dialog.property("isHandled"):
        return
    if dialog.inherits("QMessageBox") or dialog.inherits("QFileDialog") or dialog.inherits("QInputDialog"):
        dialog.setProperty("isHandled", True)
        try:
            dialog_handlers.pop(0)(dialog)
        except Exception as error:
            unexpected_dialogs.append(f"{dialog.windowTitle}: {dialog.property('text')} ({error!r})")
            dialog.reject()


@contextmanager
def expect_dialog(handler):
    """Call `handler` with the modal dialog that the enclosed actions must open."""
    dialog_handlers.append(handler)
    try:
        yield
        assert handler not in dialog_handlers, "No dialog was opened"
    finally:
        dialog_handlers.clear()


def answer_with_text(text):
    """Return a dialog handler that types `text` and presses Enter."""

    def type_and_confirm(dialog):
        type_text(text)
        press_keys("Return", wait=False)

    return type_and_confirm


def answer_with_button(standard_button):
    """Return a dialog handler that clicks `standard_button` of a message box."""
    return lambda dialog: click(dialog.button(standard_button), wait=False)


def grab_screen():
    """Return the main window as the X server shows it."""
    window = slicer.util.mainWindow()
    slicer.util.forceRenderAllViews()
    process_events()
    return ImageGrab.grab((window.x, window.y, window.x + window.width, window.y + window.height))
