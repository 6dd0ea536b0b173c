"""Keyboard shortcuts that are active only while a module's panel is displayed."""

from collections.abc import Callable

import qt

from spinemap.slicer_ui.widgets.forms import Button, Widget

SHORTCUT_HELP = (
    "<p>Keys: <b>J</b> and <b>K</b> select the next and the previous vertebra, <b>W</b> the next warning, and "
    "<b>A</b> shows the whole spine. <b>U</b> and <b>D</b> shift all levels up and down, <b>L</b> opens the list of "
    "levels, and <b>Z</b> undoes. <b>O</b> turns the overlay on and off. In a cohort, <b>Ctrl+Enter</b> accepts the "
    "case, <b>N</b> skips it and <b>X</b> excludes it.</p>"
)


class KeypadFilter(qt.QObject):
    """An event filter that leaves the keypad to a 3D view, where it rotates the camera, while that view has the focus.

    Qt would otherwise treat a keypad digit as the shortcut of the plain digit.
    """

    def watchFocusWidget(self, previous: "qt.QWidget | None", current: "qt.QWidget | None") -> None:
        """Filter the events of `current`, which has taken the focus from `previous`, if it belongs to a 3D view."""
        if current and any(
            widget and widget.inherits("qMRMLThreeDView") for widget in (current, current.parentWidget())
        ):
            current.installEventFilter(self)

    def eventFilter(self, watched: "qt.QObject", event: "qt.QEvent") -> bool:
        """Accept `event` if it asks whether the view `watched` overrides a shortcut on the keypad."""
        if event.type() == qt.QEvent.ShortcutOverride and int(event.modifiers()) & int(qt.Qt.KeypadModifier):
            event.accept()
            return True
        return False


def add_shortcut(owner: Widget, keys: str, action: Callable[[], object], auto_repeat: bool = False) -> None:
    """Bind a key sequence in the whole main window. Text fields keep the keys that they use.

    Args:
        owner: A widget that must be visible and enabled for the shortcut to be active.
        keys: The key sequence, such as "Ctrl+Return".
        action: The function to call.
        auto_repeat: Whether holding the keys repeats the action.
    """
    shortcut = qt.QShortcut(qt.QKeySequence(keys), owner)
    shortcut.autoRepeat = auto_repeat
    shortcut.connect("activated()", action)


def add_button_shortcut(button: Button, keys: str) -> None:
    """Make the key sequence `keys` click `button`, and name the keys in the button's tooltip."""
    add_shortcut(button, keys, lambda: button.click())
    button.toolTip = f"{button.toolTip} Key: {keys}"
