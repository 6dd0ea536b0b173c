"""Slicer loads the modules before their packages are installed, and its tests run with --testing."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import slicer

from spinemap.slicer_ui import dependencies

FRESH_SLICER_SCRIPT = """
import os, sys, unittest
sys.path += ["Testing", "SpineSegIdent", "SpineXrayLocalize"]
from support.slicer_fakes import application
application_objects = application.start_application()
import slicer
missing = {"contourpy", "filelock", "isal", "joblib", "nibabel", "onnxruntime", "python_calamine", "skimage", "sklearn"}
sys.modules |= dict.fromkeys([*missing, "matplotlib"])

def pip_ensure(requirements, constraints, requester, skip_in_testing=True):
    while missing and not skip_in_testing:
        del sys.modules[missing.pop()]

slicer.packaging.pip_ensure = pip_ensure
name = sys.argv[1]
modules_before = set(sys.modules)
module = __import__(name)
getattr(module, name + "Widget")(application.create_panel_parent()).setup()
assert missing, "Opening the panel must install nothing."
slow_imports = {"PIL", "SimpleITK", "pydicom", "scipy"} & set(sys.modules) - modules_before
assert not slow_imports, f"Starting Slicer and opening the panel imported {slow_imports}."
test_result = unittest.TestResult()
getattr(module, name + "Test")("test_sample").run(test_result)
assert test_result.wasSuccessful(), test_result.errors + test_result.failures
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SpineSegIdent", "SpineXrayLocalize"])
def test_self_test_installs_dependencies_and_passes_in_fresh_slicer(root, name):
    process = subprocess.run(
        [sys.executable, "-c", FRESH_SLICER_SCRIPT, name], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("installed", ["onnxruntime", "onnxruntime-gpu", "onnxruntime_directml"])
def test_alternative_onnxruntime_build_is_not_replaced(tmp_path, monkeypatch, installed):
    directory = tmp_path / f"{installed.replace('-', '_')}-1.24.0.dist-info"
    directory.mkdir()
    (directory / "METADATA").write_text(f"Name: {installed}\nVersion: 1.24.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(slicer.packaging, "pip_ensure", Mock())
    dependencies.ensure_packages_installed()
    requirements = slicer.packaging.pip_ensure.call_args.args[0]
    assert ("onnxruntime" in requirements, "scikit-image" in requirements) == (installed == "onnxruntime", True)
