"""Code shared by all recipes: the layout of a run's directory, and training rounds that scale with `--length`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spinemap.core.errors import SpineMapError
from spinemap.core.version import __version__
from spinemap.datasets.split import Sample
from spinemap.io.atomic_output import write_json
from spinemap.io.tables import write_csv
from spinemap.training.trainable import TrainableNetwork
from spinemap.training.trainer import VALIDATION_PREFIX, TrainingData, TrainingSchedule, train_network

# In fine-tuning, the step count and learning rate grow with the sample count, which prevents catastrophic forgetting on
# small datasets.
FINE_TUNING_STEPS_PER_SAMPLE = 40
MIN_FINE_TUNING_STEPS = 200
MAX_FINE_TUNING_STEPS = 12_000
FULL_LEARNING_RATE_SAMPLE_COUNT = 100
MIN_LEARNING_RATE_FRACTION = 0.1


@dataclass
class TrainingRun:
    """One run of a training recipe.

    Args:
        output_directory: The model directory. Its `work` subdirectory holds all state needed to resume the run.
        length_factor: The multiplier of the recipe's step counts.
        settings: The settings that must be unchanged for the run to resume.
    """

    output_directory: Path
    length_factor: float
    settings: Mapping[str, object]
    _initial_length_factor: float = 0
    _rounds: dict[str, dict[str, Any]] = field(default_factory=dict)

    def start_or_resume(self, samples: Sequence[Sample]) -> None:
        """Start a run on `samples` in an empty directory, or resume it. A larger `length_factor` extends the run."""
        if not 0 < self.length_factor < np.inf:
            raise SpineMapError(f"--length must be a finite number above 0, not {self.length_factor:g}.")
        split_rows = [{"case": sample.name, "use": str(sample.split)} for sample in samples]
        settings, path = {**self.settings, "cases": split_rows}, self.output_directory / "work" / "run.json"
        lengths = []
        if path.exists():
            stored_settings = json.loads(path.read_bytes())
            lengths = stored_settings.pop("lengths", [])
            if stored_settings != settings:
                raise SpineMapError(
                    f"{self.output_directory} holds a run with other cases or another recipe. "
                    "Choose a new output directory."
                )
            if self.length_factor < lengths[-1]:
                raise SpineMapError(
                    f"{self.output_directory} holds a run of length {lengths[-1]:g}, which can only grow. "
                    f"--length must be at least {lengths[-1]:g}, not {self.length_factor:g}."
                )
        elif self.output_directory.exists() and (
            self.output_directory.is_file() or any(self.output_directory.iterdir())
        ):
            raise SpineMapError(
                f"{self.output_directory} is not empty, and holds no run to resume. Choose a new output directory."
            )
        lengths = sorted({*lengths, self.length_factor})
        self._initial_length_factor = lengths[0]
        write_json(self.ensure_work_directory() / path.name, settings | {"lengths": lengths})
        write_csv(self.ensure_work_directory() / "split.csv", split_rows, ("case", "use"))

    def ensure_work_directory(self, name: str = "") -> Path:
        """Create the work directory, or its subdirectory `name`, if it is missing, and return the path."""
        path = self.output_directory / "work" / name
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SpineMapError(f"Cannot write to {self.output_directory}: {error}") from error
        return path

    def train_round(
        self,
        name: str,
        network: TrainableNetwork,
        training_data: TrainingData,
        schedule: TrainingSchedule,
        *,
        is_final: bool,
        step_fraction: float = 1,
    ) -> None:
        """Train `network` for one round, and record the round for `build_provenance`.

        Args:
            name: The name of the round, which is also the stem of its checkpoint files.
            network: The network, which is trained in place.
            training_data: The training and validation samplers.
            schedule: The schedule at a `length_factor` of 1.
            is_final: Whether no later round depends on this round. Only final rounds can be extended.
            step_fraction: The fraction of the round's steps after which training stops.
        """
        step_count = max(round(schedule.steps * (self.length_factor if is_final else self._initial_length_factor)), 1)
        log = train_network(
            network,
            training_data,
            replace(schedule, steps=step_count),
            self.ensure_work_directory() / name,
            round(step_fraction * step_count),
        )
        if is_final and step_fraction == 1 and log.phases[-1]["data"] != training_data.checksum:
            raise SpineMapError(
                f"The images or labels have changed since {name} finished in {self.output_directory}. "
                "To train on them, extend the run with a greater --length, or choose a new output directory."
            )
        selected_step = log.best_step or log.completed_steps
        selected_row = next(row for row in log.rows if row["step"] == selected_step)
        scores = {
            key.removeprefix(VALIDATION_PREFIX): round(selected_row[key], 4)
            for key in selected_row
            if key.startswith(VALIDATION_PREFIX)
        }
        self._rounds[name] = {"parts": log.phases, "kept_step": selected_step, "validation": scores}

    def build_provenance(self, **facts: object) -> dict[str, object]:
        """Return the training record for model.json, including the extra entries `facts`. It contains no case names."""
        versions = {"spinemap_version": __version__, "torch_version": str(torch.__version__)}
        return {**self.settings, "length": self.length_factor, **facts, **versions, "rounds": self._rounds}


def create_seeded_network[NetworkT: TrainableNetwork](network_factory: Callable[[], NetworkT], seed: int) -> NetworkT:
    """Return a network from `network_factory` whose initial weights depend only on `seed`."""
    torch.manual_seed(seed)
    return network_factory()


def build_fine_tuning_schedule(
    base_schedule: TrainingSchedule, sample_count: int, step_fraction: float = 1.0
) -> TrainingSchedule:
    """Derive a fine-tuning schedule for `sample_count` samples from `base_schedule`.

    `step_fraction` scales the step count. Batch norm is frozen, because the statistics of a few samples do not
    generalise.
    """
    step_count = np.clip(FINE_TUNING_STEPS_PER_SAMPLE * sample_count, MIN_FINE_TUNING_STEPS, MAX_FINE_TUNING_STEPS)
    rate_fraction = np.clip(sample_count / FULL_LEARNING_RATE_SAMPLE_COUNT, MIN_LEARNING_RATE_FRACTION, 1)
    learning_rate = float(rate_fraction * base_schedule.learning_rate / 2)
    return replace(
        base_schedule,
        steps=round(step_fraction * step_count),
        learning_rate=learning_rate,
        seed=base_schedule.seed + 100,
        frozen_batch_norm_fraction=1.0,
    )
