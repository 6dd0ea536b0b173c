"""The training loop, with checkpoints and a CSV log and plot of the losses and metrics.

The loop depends only on torch, tqdm, matplotlib and a batch sampler.
"""

import copy
import csv
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from spinemap.core.errors import SpineMapError
from spinemap.core.parallel import get_cpu_count
from spinemap.core.serialization import from_stored, stored_as, to_stored
from spinemap.training.muon import Muon
from spinemap.training.trainable import Batch, BatchSampler, TrainableNetwork

TRAINING_PREFIX = "training_"
VALIDATION_PREFIX = "validation_"
WARMUP_STEPS = 40
DECAY_FRACTION = 0.8  # the learning rate decays linearly to 0 over this final fraction of the steps
MAX_GRADIENT_NORM = 2.0
CHECKPOINT_INTERVAL_STEPS = 50
VALIDATION_RUN_COUNT = 20
VALIDATION_BATCH_COUNT = 24
VALIDATION_SEED = 99

LogRow = dict[str, float]


def write_history(rows: list[LogRow], path_stem: Path) -> None:
    """Write `rows` to `path_stem`.csv and plot them in `path_stem`.png.

    Both files are overwritten, so a resumed run duplicates no row.
    """
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path_stem.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in rows)
    _plot_history(rows, columns).savefig(path_stem.with_suffix(".png"), dpi=80)


def _plot_history(rows: list[LogRow], columns: list[str]) -> Figure:
    """Plot the training and validation curves of each loss and metric in a separate panel."""
    metric_columns = [name for name in columns if name.startswith((TRAINING_PREFIX, VALIDATION_PREFIX))]
    terms = list(dict.fromkeys(name.partition("_")[2] for name in metric_columns))
    figure = Figure((3 * len(terms), 3))
    figure.subplots_adjust(left=0.2 / len(terms), right=0.99, bottom=0.15, wspace=0.3)
    for axes, term in zip(figure.subplots(1, len(terms), squeeze=False)[0], terms, strict=True):
        for prefix, style in ((TRAINING_PREFIX, "C0-"), (VALIDATION_PREFIX, "C1.-")):
            logged_rows = [row for row in rows if prefix + term in row]
            axes.plot(
                [row["step"] for row in logged_rows],
                [row[prefix + term] for row in logged_rows],
                style,
                label=prefix[:-1],
            )
        axes.set(title=term, xlabel="step")
    figure.axes[0].legend()
    return figure


@dataclass(frozen=True)
class TrainingSchedule:
    """The hyperparameters of one training round of one network.

    Args:
        steps: The number of training batches.
        learning_rate: The peak learning rate.
        seed: The random seed for batch sampling.
        frozen_batch_norm_fraction: The final fraction of the steps that uses the running batch norm statistics, as
            inference does. The statistics of small batches are noisy.
        averaging_rate: The weight of each step in an exponential moving average of the weights. The average is
            validated and exported; with 1, it equals the latest weights.
    """

    steps: int = field(metadata=stored_as("steps"))
    learning_rate: float = field(metadata=stored_as("learning_rate"))
    seed: int = field(metadata=stored_as("seed"))
    frozen_batch_norm_fraction: float = field(default=0.2, metadata=stored_as("frozen_share"))
    averaging_rate: float = field(default=1.0, metadata=stored_as("averaging_rate"))

    def compute_learning_rate(self, step: int, warmup_start_step: int) -> float:
        """Return the learning rate at `step`, in a run that was started or extended at `warmup_start_step`."""
        warmup_factor = (step - warmup_start_step + 1) / WARMUP_STEPS
        decay_factor = (1 - step / self.steps) / DECAY_FRACTION
        return self.learning_rate * min(warmup_factor, 1, decay_factor)


@dataclass(frozen=True)
class TrainingData:
    """The batch samplers of one network.

    Args:
        training_sampler: The sampler of training batches.
        validation_sampler: The sampler of validation batches, or None if no patient is held out.
        checksum: The checksum of the training and validation data.
    """

    training_sampler: BatchSampler
    validation_sampler: BatchSampler | None = None
    checksum: str = ""


@dataclass
class TrainingLog:
    """The record of the completed training steps, which is stored in the checkpoint.

    Args:
        phases: The step ranges that each used one schedule and one dataset.
        rows: The losses and metrics at each checkpoint.
        best_step: The step with the lowest validation loss, or None without validation.
        best_loss: The validation loss at `best_step`.
    """

    phases: list[dict[str, Any]] = field(default_factory=list, metadata=stored_as("parts"))
    rows: list[LogRow] = field(default_factory=list, metadata=stored_as("rows"))
    best_step: int | None = field(default=None, metadata=stored_as("best_step"))
    best_loss: float = field(default=inf, metadata=stored_as("best_loss"))

    @property
    def completed_steps(self) -> int:
        """Return the number of completed training steps."""
        return self.phases[-1]["to_step"] if self.phases else 0

    def begin_phase(self, schedule: TrainingSchedule, data_checksum: str, device: str) -> None:
        """Append a phase, unless `schedule`, `data_checksum` and `device` match those of the last phase."""
        settings = {**to_stored(schedule), "data": data_checksum, "device": device}
        if self.phases and self.phases[-1]["data"] != data_checksum:
            self.best_step, self.best_loss = None, inf  # losses on different data are not comparable
        if not self.phases or not settings.items() <= self.phases[-1].items():
            self.phases.append({"from_step": self.completed_steps, "to_step": self.completed_steps, **settings})


def train_network(
    network: TrainableNetwork,
    training_data: TrainingData,
    schedule: TrainingSchedule,
    checkpoint_stem: Path,
    stop_step: int | None = None,
) -> TrainingLog:
    """Train `network` in place, load its best weights and return the log. Each step is seeded by its index.

    Args:
        network: The network to train.
        training_data: The training and validation samplers.
        schedule: The hyperparameters. A step count above that of a finished run extends the run.
        checkpoint_stem: The path, without suffix, of the latest checkpoint (`.pt`), the best weights (`.best.pt`), the
            log (`.csv`) and the plot (`.png`). Training resumes from an existing checkpoint.
        stop_step: The step after which training stops, or None for the end of `schedule`.
    """
    trainer = _Trainer(network, checkpoint_stem)
    stop_step = schedule.steps if stop_step is None else stop_step
    if trainer.log.completed_steps < stop_step:
        trainer.run_steps(training_data, schedule, stop_step)
    network.load_state_dict(
        trainer.averaged_network.state_dict()
        if trainer.log.best_step is None
        else torch.load(trainer.best_path, "cpu", weights_only=True)
    )
    network.cpu()
    return trainer.log


class _StepDataset(Dataset):
    def __init__(self, sampler: BatchSampler, seed: int) -> None:
        self._sampler, self._seed = sampler, seed

    def __getitem__(self, step: int) -> Batch:
        return self._sampler(step, np.random.default_rng([self._seed, step]))


class _Trainer:
    def __init__(self, network: TrainableNetwork, checkpoint_stem: Path) -> None:
        self.network, self.checkpoint_stem = network, checkpoint_stem
        self.latest_path, self.best_path = checkpoint_stem.with_suffix(".pt"), checkpoint_stem.with_suffix(".best.pt")
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.memory_format = torch.channels_last_3d if len(network.example_input_shape) == 5 else torch.channels_last
        torch.backends.cudnn.benchmark = True  # the patch size is constant
        network.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]
        kernels = [parameter for parameter in network.parameters() if _is_hidden_kernel(parameter)]
        other_parameters = [parameter for parameter in network.parameters() if not _is_hidden_kernel(parameter)]
        self.optimizers = [Muon(kernels, weight_decay=0.1), torch.optim.AdamW(other_parameters, weight_decay=0)]
        self.averaged_network = copy.deepcopy(network).eval()
        self.log = TrainingLog()
        if self.latest_path.exists():
            checkpoint = torch.load(self.latest_path, self.device, weights_only=True)
            self.log = from_stored(TrainingLog, checkpoint["record"])
            network.load_state_dict(checkpoint["network"])
            self.averaged_network.load_state_dict(checkpoint.get("average", checkpoint["network"]))
            for optimizer, state in zip(self.optimizers, checkpoint["optimisers"], strict=True):
                optimizer.load_state_dict(state)

    def run_steps(self, training_data: TrainingData, schedule: TrainingSchedule, stop_step: int) -> None:
        log = self.log
        log.begin_phase(schedule, training_data.checksum, self.device)
        warmup_start_step = next(phase["from_step"] for phase in log.phases if phase["steps"] == schedule.steps)
        validation_batches = []
        if training_data.validation_sampler:
            validation_batches = list(
                self._create_data_loader(
                    training_data.validation_sampler, VALIDATION_SEED, range(min(VALIDATION_BATCH_COUNT, stop_step))
                )
            )
        validation_interval = CHECKPOINT_INTERVAL_STEPS * max(
            schedule.steps // (VALIDATION_RUN_COUNT * CHECKPOINT_INTERVAL_STEPS), 1
        )

        steps = range(log.completed_steps, stop_step)
        batches = self._create_data_loader(training_data.training_sampler, schedule.seed, steps)
        recent_terms = []
        with tqdm(
            batches, self.checkpoint_stem.name, schedule.steps, initial=steps.start, mininterval=10
        ) as progress_bar:
            for step, batch in zip(steps, progress_bar, strict=True):
                self.network.train(step < (1 - schedule.frozen_batch_norm_fraction) * schedule.steps)
                learning_rate = schedule.compute_learning_rate(step, warmup_start_step)
                recent_terms.append(self._run_training_step(batch, learning_rate, step))
                completed_steps = step + 1
                self._update_average(max(schedule.averaging_rate, 1 / completed_steps))
                if completed_steps % CHECKPOINT_INTERVAL_STEPS and completed_steps != stop_step:
                    continue
                log.phases[-1] |= {"to_step": completed_steps, "batch": len(batch["input"])}
                log.rows.append(
                    {
                        "step": completed_steps,
                        "rate": learning_rate,
                        **_average_loss_terms(recent_terms, TRAINING_PREFIX),
                    }
                )
                recent_terms.clear()
                is_validation_step = completed_steps % validation_interval == 0 or completed_steps == stop_step
                if is_validation_step and validation_batches:
                    self._run_validation(validation_batches)
                self._save_checkpoint()
                if is_validation_step:
                    write_history(log.rows, self.checkpoint_stem)
                    progress_bar.set_postfix({name: value for name, value in log.rows[-1].items() if "loss" in name})

    def _create_data_loader(self, sampler: BatchSampler, seed: int, steps: range) -> Iterable[Batch]:
        """Return a loader for `steps`. On CUDA it uses worker processes, because one core cannot saturate a GPU."""
        worker_count = get_cpu_count() - 1 if self.device == "cuda" else 0
        return DataLoader(
            _StepDataset(sampler, seed), None, sampler=steps, num_workers=worker_count, pin_memory=worker_count > 0
        )

    def _compute_loss_terms(self, network: TrainableNetwork, batch: Batch) -> dict[str, torch.Tensor]:
        batch = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        batch["input"] = batch["input"].contiguous(memory_format=self.memory_format)
        terms = network.compute_loss_terms(batch)
        return {"loss": network.compute_total_loss(terms), **terms}

    def _run_training_step(self, batch: Batch, learning_rate: float, step: int) -> dict[str, torch.Tensor]:
        terms = self._compute_loss_terms(self.network, batch)
        self.network.zero_grad()
        terms["loss"].backward()
        gradient_norm = nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        if not torch.isfinite(terms["loss"] + gradient_norm):
            raise SpineMapError(
                f"The loss of {self.checkpoint_stem.name} is not a number at step {step + 1}, so training has stopped. "
                f"The checkpoint of step {self.log.completed_steps} is intact. Check the images and labels for NaN."
            )
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        return {name: term.detach() for name, term in terms.items()}

    @torch.no_grad()
    def _update_average(self, rate: float) -> None:
        latest_state = self.network.state_dict()
        for name, average in self.averaged_network.state_dict().items():
            average.copy_(average.lerp(latest_state[name], rate) if average.is_floating_point() else latest_state[name])

    @torch.no_grad()
    def _run_validation(self, validation_batches: list[Batch]) -> None:
        scores = _average_loss_terms(
            [self._compute_loss_terms(self.averaged_network, batch) for batch in validation_batches], VALIDATION_PREFIX
        )
        self.log.rows[-1] |= scores
        loss = scores[f"{VALIDATION_PREFIX}loss"]
        if loss < self.log.best_loss:
            self.log.best_step, self.log.best_loss = self.log.completed_steps, loss
            _save_atomically(self.averaged_network.state_dict(), self.best_path)

    def _save_checkpoint(self) -> None:
        optimizer_states = [optimizer.state_dict() for optimizer in self.optimizers]
        content = {
            "record": to_stored(self.log),
            "network": self.network.state_dict(),
            "average": self.averaged_network.state_dict(),
            "optimisers": optimizer_states,
        }
        _save_atomically(content, self.latest_path)


def _is_hidden_kernel(parameter: torch.Tensor) -> bool:
    """Return whether `parameter` is a hidden convolution kernel. Muon does not suit the first layer or the heads."""
    return parameter.ndim > 3 and parameter.shape[1] > 3 and parameter.shape[-1] > 1


def _average_loss_terms(terms_by_step: list[dict[str, torch.Tensor]], prefix: str) -> LogRow:
    return {
        prefix + name: torch.stack([terms[name] for terms in terms_by_step]).mean().item() for name in terms_by_step[0]
    }


def _save_atomically(content: object, path: Path) -> None:
    temporary_path = path.with_suffix(".partial")
    torch.save(content, temporary_path)
    temporary_path.replace(path)
