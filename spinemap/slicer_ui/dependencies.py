"""Installation of the packages that Slicer lacks, without replacing any package that Slicer bundles."""

import tempfile
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

from spinemap.core.errors import SpineMapError
from spinemap.slicer_ui.worker.coroutines import UiCoroutine

# The requirements of both modules are installed together, so that the user is prompted only once.
REQUIREMENTS = [
    "contourpy>=1.2",
    "filelock>=4.8",
    "isal>=1.9",
    "joblib>=1.4",
    "nibabel>=5.3",
    "python-calamine>=0.12",
    "python-dateutil>=2.9",
    "scikit-image>=0.24",
    "scikit-learn>=1.5",
]
ONNX_RUNTIME_REQUIREMENT = "onnxruntime>=1.23.2"
BUNDLED_PACKAGES = {"charset-normalizer", "highdicom", "numpy", "pillow", "pydicom", "scipy", "simpleitk", "vtk"}
_SLOW_IMPORTS = ("SimpleITK", "pydicom", "scipy.special", "scipy.ndimage", "scipy.spatial")  # all bundled with Slicer


def preload_modules_async() -> UiCoroutine:
    """Import the large libraries, one per coroutine step, so that they do not delay the first Apply."""
    for name in _SLOW_IMPORTS:
        import_module(name)
        yield None


def ensure_packages_installed() -> None:
    """Install any missing package, after asking the user for confirmation."""
    import slicer.packaging

    installed_metadata = (distribution.metadata for distribution in distributions())
    versions = {
        metadata["Name"].lower().replace("_", "-"): metadata["Version"]
        for metadata in installed_metadata
        if "Name" in metadata
    }
    # Variants such as onnxruntime-gpu install the same files as the CPU build, which would overwrite them.
    has_onnx_variant = any(name.startswith("onnxruntime-") for name in versions) and find_spec("onnxruntime")
    requirements = REQUIREMENTS if has_onnx_variant else [*REQUIREMENTS, ONNX_RUNTIME_REQUIREMENT]
    with tempfile.TemporaryDirectory() as temporary_directory:
        constraints_path = Path(temporary_directory, "constraints.txt")
        pinned_versions = [f"{name}=={version}\n" for name, version in versions.items() if name in BUNDLED_PACKAGES]
        constraints_path.write_text("".join(pinned_versions), encoding="utf-8")
        try:
            # The self-tests need the packages too, and run under --testing.
            slicer.packaging.pip_ensure(
                " ".join(requirements), constraints=str(constraints_path), requester="SpineMap", skip_in_testing=False
            )
        except RuntimeError as error:
            raise SpineMapError(
                "SpineMap cannot run without its Python packages. Repeat the action to be prompted again."
            ) from error
        except CalledProcessError as error:
            raise SpineMapError(
                "The Python packages could not be installed. The first run requires an internet connection."
            ) from error
