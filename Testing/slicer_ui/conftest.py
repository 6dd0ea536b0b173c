import importlib
import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
import SimpleITK as sitk

from spinemap import segment_ct

SKIP_REASON = "requires slicer-core, PyQt5, and the system libraries libgl1 and libglib2.0-0"


class SlicerTestModule(pytest.Module):
    """A test module that is skipped, before it is imported, if Slicer or Qt is unavailable."""

    def collect(self):
        pytest.importorskip("support.slicer_fakes.application", reason=SKIP_REASON, exc_type=ImportError)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SlicerTestModule.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def modules(root):
    from support.slicer_fakes import application

    application_objects = application.start_application()
    from spinemap.slicer_ui.logic import ModuleLogic

    ModuleLogic._hasPackages = True  # otherwise every logic instance scans the installed distributions
    sys.path += [str(root / "SpineSegIdent"), str(root / "SpineXrayLocalize")]
    yield SimpleNamespace(
        ct=importlib.import_module("SpineSegIdent"), xray=importlib.import_module("SpineXrayLocalize")
    )
    del application_objects


@pytest.fixture(autouse=True)
def scene(request, modules, monkeypatch):
    """Return the empty scene. No 3D surfaces are built unless the test uses `surfaces`."""
    import slicer

    from spinemap.slicer_ui.mrml import labelmaps

    if "surfaces" not in request.fixturenames:
        monkeypatch.setattr(labelmaps, labelmaps.request_surfaces.__name__, lambda node: None)
    slicer.mrmlScene.Clear()
    return slicer.mrmlScene


@pytest.fixture
def worker_launcher(tmp_path, monkeypatch):
    """Make panels start real worker processes, in the C locale, and return the path of their launcher.

    Like PythonSlicer, the launcher starts Python as a child process and forwards no signal.
    """
    path = tmp_path / "bin" / "PythonSlicer"
    path.parent.mkdir()
    if sys.platform == "win32":
        path = path.with_suffix(".bat")
        path.write_text(f'@"{sys.executable}" %*\n')
    else:
        path.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
        path.chmod(0o755)
        monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return path


@pytest.fixture
def job_directory(tmp_path, monkeypatch):
    directory = tmp_path / "temp 脊椎 é"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


@pytest.fixture
def surfaces():
    """Keep surface generation enabled; it takes half of the time to display a CT result."""


@pytest.fixture
def open_panel(request, modules, job_directory, monkeypatch):
    """Yield a function that opens a panel. Its jobs run in process unless the test uses `worker_launcher`."""
    import qt
    from support.slicer_fakes import application, pythonqt, user
    from support.slicer_fakes.worker_process import InProcessWorker

    if "worker_launcher" not in request.fixturenames:
        monkeypatch.setitem(vars(qt), "QProcess", InProcessWorker)

    def create_panel(widget_class):
        panel = widget_class(application.create_panel_parent())
        user.open_panels.append(panel)
        panel.setup()
        panel.parent.show()
        return panel

    yield create_panel
    for panel in user.open_panels:
        panel.cleanup()
    user.open_panels.clear()
    errors = pythonqt.slot_errors[:]
    pythonqt.slot_errors.clear()
    if errors:
        raise errors[0]
    assert not list(job_directory.iterdir())


@pytest.fixture(scope="session")
def scan(chest):
    return sitk.DICOMOrient(chest[:, :, 12:82], "PIR")


@pytest.fixture(scope="session")
def result(scan, build_once):
    return build_once("panel_result", lambda: segment_ct(scan, top="T6"))


@pytest.fixture
def panel(open_panel, modules, scan, result):
    from spinemap.slicer_ui.mrml.volumes import add_volume

    panel = open_panel(modules.ct.SpineSegIdentWidget)
    panel.reviewWidget.showNewReview(panel.logic.addResultDeferred(result, add_volume(scan, "CT")))
    return panel
