"""The training loop and its state. Runs and benchmarks both train through `Trainer`."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from fastjig import metrics
from fastjig.config.settings import Settings
from fastjig.inference.output_chunks import predict_classes
from fastjig.inference.runner import InferenceRunner
from fastjig.methods.base import Task
from fastjig.models.batch_norm import has_single_value_batch_norm
from fastjig.models.factory import build_network
from fastjig.models.network import Outputs
from fastjig.runtime.accelerator import get_shard
from fastjig.runtime.collectives import all_reduce_maximum
from fastjig.runtime.cpu_tuning import tune_for_cpu
from fastjig.storage.run_directory import RunDirectory
from fastjig.training.checkpoint import TrainState, load_checkpoint, save_checkpoint
from fastjig.training.cuda_graph import CudaGraphs, StepRunner
from fastjig.training.data_loader import TrainingDataLoader
from fastjig.training.history import HistoryEntry, build_history_entry, log_history_entry
from fastjig.training.lr_scheduler import compute_learning_rate
from fastjig.training.signals import DeferredSignals, TrainingInterrupted
from fastjig.training.step import TrainStep
from fastjig_pipelines.base import Pipeline
from fastjig_pipelines.errors import UserError
from fastjig_pipelines.progress import create_progress_bar

logger = logging.getLogger(__name__)

GPU_LOG_INTERVAL_STEPS = 25  # reading the losses synchronizes the host with the GPU
CHECKPOINT_INTERVAL_SECONDS = 600  # within a long epoch

type EpochCallback = Callable[[HistoryEntry], object]


class Trainer:
    """Builds a run's network, method and optimizer, and trains them.

    The first `len(labels)` images of `pipeline` have those labels, which index `classes`. Any further images are
    outliers for the method. With a `module`, the network is built from a copy of it.
    """

    def __init__(
        self,
        settings: Settings,
        pipeline: Pipeline,
        labels: np.ndarray,
        classes: Sequence[str],
        accelerator: Accelerator,
        holdout_classes: Sequence[str] = (),
        module: torch.nn.Module | None = None,
    ) -> None:
        self.settings = settings
        self.accelerator = accelerator
        self.device = accelerator.device
        self.shard = get_shard(accelerator)
        self.state = TrainState()
        self.data_loader = TrainingDataLoader(settings, pipeline, labels, classes, self.shard)
        self.sampler, method_class = self.data_loader.sampler, self.data_loader.method_class
        self.inference = InferenceRunner(self.data_loader.preprocessing, self.shard)

        torch.manual_seed(settings.seed)
        with accelerator.local_main_process_first():  # only that process downloads weights
            num_extra_classes = method_class.count_extra_classes(settings)
            self.network = build_network(settings, classes, num_extra_classes, method_class.head, module)
            self.network.probe()
            self.method = method_class(Task(settings, self.network, self.sampler, classes, holdout_classes))

        plan = self.sampler.plan
        has_one_view = settings.training.batch_size * (len(plan.views) - plan.has_mosaics) == 1
        if settings.training.epochs and has_one_view and has_single_value_batch_norm(self.network):
            raise UserError(
                f"--batch-size 1 gives a BatchNorm layer of {settings.model.name} one value per channel at "
                f"{settings.data.image_size} px, which cannot be normalized: use --batch-size 2 or more"
            )

        self.data_loader.use_patch_rows(self.network.patch)
        is_cuda = self.device.type == "cuda"
        self.unfused_attention_layers = [] if is_cuda else tune_for_cpu(self.network, settings.runtime.precision)
        self.step = TrainStep(self.network, self.method, settings, accelerator)
        uses_graph = settings.runtime.cuda_graph and is_cuda
        self.runner = StepRunner(self.step, settings.training.batch_size, CudaGraphs() if uses_graph else None)
        self.generator = (
            torch.cuda.default_generators[torch.cuda.current_device()] if is_cuda else torch.default_generator
        )

    def train(
        self,
        run_directory: RunDirectory,
        validation_pipeline: Pipeline,
        validation_labels: np.ndarray,
        on_epoch_end: EpochCallback | None = None,
    ) -> None:
        """Train to the last step, resuming from the checkpoint in `run_directory` if there is one.

        Each epoch ends with the accuracy on the validation images and a checkpoint. Every process then calls
        `on_epoch_end` with a copy of the epoch's history entry. SIGINT and SIGTERM save a checkpoint and raise
        `TrainingInterrupted`.
        """
        settings, steps_per_epoch = self.settings, self.sampler.steps_per_epoch
        total_steps = int(min(settings.training.epochs * steps_per_epoch, settings.training.max_steps or math.inf))
        log_interval = GPU_LOG_INTERVAL_STEPS if self.device.type == "cuda" else 1
        self._resume(run_directory)

        with create_progress_bar() as progress, DeferredSignals() as signals, ExitStack() as cleanup:
            cleanup.callback(self.runner.release)  # NCCL cannot shut down while a graph refers to its communicator
            task = progress.add_task("Starting", total=total_steps, completed=self.state.step)
            while self.state.step < total_steps or self.state.epoch_item_count:
                state, epoch, first_step = self.state, len(self.state.history), self.state.step
                start_time = checkpoint_time = time.perf_counter()
                epoch_start_time = start_time - state.epoch_seconds  # includes the time before an interruption
                batch_sizes = self.train_epoch(epoch, first_step - epoch * steps_per_epoch)
                for batch_size in islice(batch_sizes, total_steps - first_step):
                    state.step += 1
                    state.epoch_item_count += batch_size
                    if state.step % log_interval:
                        continue
                    loss = sum(self._read_mean_losses().values())
                    progress.update(task, completed=state.step, description=f"Epoch {epoch + 1}, loss {loss:.3f}")
                    state.epoch_seconds = time.perf_counter() - epoch_start_time
                    is_due = time.perf_counter() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
                    signal_number, needs_checkpoint = all_reduce_maximum([signals.number, is_due], self.device)
                    if signal_number or needs_checkpoint:
                        self._save(run_directory)
                        checkpoint_time = time.perf_counter()
                    if signal_number:
                        raise TrainingInterrupted(signal_number, state.step)

                losses = self._read_mean_losses()
                state.epoch_seconds = time.perf_counter() - epoch_start_time
                accuracy = self._compute_accuracy(validation_pipeline, validation_labels)
                entry = build_history_entry(
                    state, losses, accuracy, self.get_learning_rate(state.step - 1), self.device
                )
                self._save(run_directory, entry)
                seconds_per_step = (time.perf_counter() - start_time) / max(1, state.step - first_step)
                log_history_entry(
                    entry, self.accelerator, settings.training.epochs, seconds_per_step * (total_steps - state.step)
                )
                if on_epoch_end is not None:
                    on_epoch_end(deepcopy(entry))
                if signal_number := all_reduce_maximum([signals.number], self.device)[0]:
                    raise TrainingInterrupted(signal_number, state.step)

    def train_epoch(self, epoch: int, first_step: int = 0) -> Iterator[int]:
        """Take one step of `epoch` per iteration, starting at its step `first_step`, and yield the batch size."""
        if not first_step:
            for loss_sum in self.step.loss_sums.values():
                loss_sum.zero_()
            if not epoch:
                self.method.before_training(self.compute_training_outputs)
        self.step.model_with_loss.train()
        self.runner.enter_phase(self.method.begin_epoch(epoch))
        for step, batch in self.data_loader.iterate_batches(epoch, first_step):
            # Dropout masks then do not depend on the step at which the run was resumed.
            self.generator.manual_seed(hash((self.settings.seed, step, self.shard.rank)) % 2**63)
            self.step.optimizer.set_learning_rate(self.get_learning_rate(step))
            self.method.before_step(step)
            self.runner(batch)
            yield len(batch.labels)

    def finish(self) -> None:
        """Free the CUDA graph, and put the network in the state that a loaded detector's network has."""
        self.runner.release()
        self.network.eval().requires_grad_(False)
        for layer in self.unfused_attention_layers:
            layer.fused_attn = True  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any]:
        """Return everything needed to resume training. The keys are part of the checkpoint format."""
        scaler = self.accelerator.scaler
        return {
            "learner": self.step.model_with_loss.state_dict(),
            "optimizer": self.step.optimizer.state,
            "loss_sums": self.step.loss_sums,
            "position": self.state.serialize(),
            "scaler": scaler.state_dict() if scaler else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict()` of a trainer with the same settings."""
        self.runner.release()  # a captured graph writes to the previous `loss_sums`
        self.step.model_with_loss.load_state_dict(state_dict["learner"])
        for name, tensor in self.step.optimizer.state.items():
            tensor.copy_(state_dict["optimizer"][name])
        self.step.loss_sums = {
            name: value.to(self.device, copy=True) for name, value in state_dict["loss_sums"].items()
        }
        if self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state_dict["scaler"])
        self.state = TrainState.deserialize(state_dict["position"])

    def get_learning_rate(self, step: int) -> float:
        return compute_learning_rate(self.settings.training, step, self.sampler.steps_per_epoch)

    def compute_training_outputs(self) -> Outputs:
        """Return the network's outputs for the unaugmented labeled images."""
        indices = np.arange(len(self.sampler.labels))
        return self.inference.compute_outputs(
            self.network.eval(), self.data_loader.pipeline, "Reading the training images", indices
        )

    def _compute_accuracy(self, pipeline: Pipeline, labels: np.ndarray) -> float:
        with self.accelerator.autocast():
            return metrics.accuracy(predict_classes(self.inference, self.network.eval(), pipeline), labels)

    def _resume(self, run_directory: RunDirectory) -> None:
        if (state_dict := load_checkpoint(run_directory.checkpoint)) is None:
            return
        try:
            self.load_state_dict(state_dict)
        except (KeyError, TypeError, RuntimeError) as error:
            raise UserError(
                f"{run_directory.checkpoint} is not a checkpoint of this run ({error!r:.200}): restore it"
            ) from None
        logger.info(f"Resuming after step {self.state.step}")
        if self.accelerator.is_main_process:
            run_directory.write_history(self.state.history)

    def _save(self, run_directory: RunDirectory, history_entry: HistoryEntry | None = None) -> None:
        """Write the checkpoint and the history. With `history_entry`, first end the current epoch."""
        # An update can make the weights non-finite although its loss was finite.
        if not torch.stack([weight.isfinite().all() for weight in self.step.model_with_loss.parameters()]).all():
            raise self._build_divergence_error("some weights are not finite")
        if history_entry is not None:
            self.state = TrainState([*self.state.history, history_entry], self.state.step)
        if self.accelerator.is_main_process:
            save_checkpoint(run_directory.checkpoint, self.state_dict())
            run_directory.write_history(self.state.history)
        self.accelerator.wait_for_everyone()  # a launcher kills rank 0 as soon as another process exits

    def _read_mean_losses(self) -> dict[str, float]:
        if self.step.reducer:
            self.step.reducer.check_consistency()
        item_count = self.state.epoch_item_count
        losses = {name: loss_sum.item() / item_count for name, loss_sum in sorted(self.step.loss_sums.items())}
        for name, loss in losses.items():
            if not math.isfinite(loss):
                raise self._build_divergence_error(f"the {name} loss is {loss}")
        return losses

    def _build_divergence_error(self, reason: str) -> UserError:
        epoch_count = len(self.state.history)
        status = f"The checkpoint of epoch {epoch_count} is kept" if epoch_count else "No epoch had finished"
        return UserError(
            f"training diverged in epoch {epoch_count + 1}: {reason}. {status}. "
            f"Try a lower --lr than {self.settings.training.lr:g}" + (", with another --out" if epoch_count else "")
        )
