"""PyQt5 objects that behave as they do under Slicer's PythonQt, and a `qt` module made of them.

Properties are attributes, new attributes are rejected, signals are connected by signature, and an
exception in a slot is logged while the application continues.
"""

import inspect
from types import ModuleType

from PyQt5 import QtCore, QtGui, QtWidgets

slot_errors = []


def _unwrap_value(value):
    return value.real if isinstance(value, QObjectProxy) else value


def _wrap_value(value):
    if isinstance(value, list):
        return list(map(_wrap_value, value))
    return QObjectProxy(value) if isinstance(value, QtCore.QObject) else value


def _create_slot(function):
    parameters = inspect.signature(function).parameters.values()
    parameter_count = (
        None if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters) else len(parameters)
    )

    def call_slot(*values):
        try:
            function(*map(_wrap_value, values[:parameter_count]))
        except Exception as error:
            slot_errors.append(error)

    return call_slot


class QObjectProxy:
    def __init__(self, real):
        vars(self)["real"] = real

    def __getattr__(self, name):
        name = "objectName" if name == "name" else name
        if self.real.metaObject().indexOfProperty(name) >= 0:
            return self.real.property(name)
        public = getattr(self.real, "PUBLIC", None)
        if public is not None and name not in public and not hasattr(QtWidgets.QWidget, name):
            raise AttributeError(f"Slicer's {type(self.real).__name__} has no {name}")
        method = getattr(self.real, name)
        return lambda *values: _wrap_value(method(*map(_unwrap_value, values)))

    def __setattr__(self, name, value):
        if self.real.metaObject().indexOfProperty(name) < 0 or not self.real.setProperty(name, value):
            raise AttributeError(f"{name} is not a writable property")

    def findChildren(self, class_name):
        return _wrap_value(self.real.findChildren(getattr(QtWidgets, class_name)))

    def connect(self, signature, slot):
        if signature not in getattr(self.real, "PUBLIC", ()) and self.real.metaObject().indexOfSignal(signature) < 0:
            raise AttributeError(f"no signal {signature}")
        getattr(self.real, signature.partition("(")[0]).connect(_create_slot(slot))


class _ClassProxy:
    def __init__(self, real):
        self._real = real

    def __call__(self, *values):
        return _wrap_value(self._real(*map(_unwrap_value, values)))

    def __mro_entries__(self, bases):
        return (self._real,)

    def __getattr__(self, name):
        if name == "singleShot":
            return lambda delay, function: self._real.singleShot(delay, _create_slot(function))
        if name == "instance":
            return lambda: _wrap_value(self._real.instance())
        return getattr(self._real, name)


class QtModule(ModuleType):
    def __getattr__(self, name):
        for module in (QtCore, QtGui, QtWidgets):
            if name.startswith("Q") and hasattr(module, name):
                return _ClassProxy(getattr(module, name))
        raise AttributeError(name)
