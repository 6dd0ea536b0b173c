"""Time each call of the Python API, after one warm-up call in the same process."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import inputs

import spinemap
from spinemap.api.results import SavableResult


def time_call[ReturnT](run_count: int, title: str, function: Callable[[], ReturnT]) -> ReturnT:
    """Print the median duration of `run_count` calls of `function`, and return the value of the warm-up call."""
    return_value, durations_s = function(), []
    for _ in range(run_count):
        start = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start)
    print(f"  {title}: {median(durations_s):.2f} s", flush=True)
    return return_value


def time_ct(image_path: Path, run_count: int, directory: Path) -> None:
    """Time the API on the scan at `image_path`, writing to `directory`."""
    scan = time_call(run_count, "read_scan", partial(spinemap.read_scan, image_path))
    result = time_call(run_count, "segment_ct", partial(spinemap.segment_ct, scan))
    time_call(run_count, "write_ct_result", partial(spinemap.write_ct_result, result, directory, scan, overwrite=True))
    time_call(run_count, "read_mask", partial(spinemap.read_mask, directory / "vertebrae.nii.gz"))
    time_result_calls(result, image_path, run_count, directory)


def time_xray(image_path: Path, run_count: int, directory: Path) -> None:
    """Time the API on the radiograph at `image_path`, writing to `directory`."""
    radiograph = time_call(run_count, "read_film", partial(spinemap.read_film, image_path))
    result = time_call(run_count, "localize_xray", partial(spinemap.localize_xray, radiograph))
    write_result = partial(spinemap.write_xray_result, result, directory, radiograph, overwrite=True)
    time_call(run_count, "write_xray_result", write_result)
    time_result_calls(result, image_path, run_count, directory)


def time_result_calls(result: SavableResult, image_path: Path, run_count: int, directory: Path) -> None:
    """Time the calls that both modalities share. `result` is that of `image_path`, and is stored in `directory`."""
    time_call(run_count, "read_result", partial(spinemap.read_result, directory))
    time_call(run_count, "to_dataframe", result.to_dataframe)
    time_call(run_count, "notebook preview", result._repr_png_)
    time_call(run_count, "save", partial(result.save, directory, overwrite=True))
    comparison = time_call(run_count, "compare_results", partial(spinemap.compare_results, result, result))
    write_comparison = partial(spinemap.write_comparison, comparison, directory / "compared", overwrite=True)
    time_call(run_count, "write_comparison", write_comparison)
    input_directory, start = inputs.write_copies(image_path, 2, directory / "in"), time.perf_counter()
    spinemap.run_cohort(result.kind, input_directory, directory / "cohort")  # no warm-up: each call starts new workers
    print(f"  run_cohort of 2: {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    """Run the benchmark on each selected image."""
    args = inputs.create_parser(__doc__, ["ct", "xray"]).parse_args()
    for run_benchmark, image_path in inputs.list_jobs(args, time_ct, time_xray):
        print(image_path)
        with tempfile.TemporaryDirectory() as directory:
            run_benchmark(image_path, args.runs, Path(directory))


if __name__ == "__main__":
    main()
