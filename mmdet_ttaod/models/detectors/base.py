"""The detector interface that adaptation and editing use."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...compat.openmmlab import use_rank_local_losses
from ...ops.hardware import choose_device, choose_dtype
from ...structures.detections import Detections, Queries
from ...utils.errors import require
from .checkpoints import Checkpoint, load_weights_strictly


class BaseDetectorWrapper(BaseModule, ABC):
    """A frozen detector. Inputs are (3, H, W) uint8 RGB tensors, already resized, and boxes are normalized xyxy.

    Args:
        net: The upstream model, with its state-dict keys unchanged.
        name: The detector's name in messages and stored files.
        resize: The config of the transform that resizes an image for prediction.
        max_detections: How many (box, class) pairs `select_detections` keeps for an image.
        checkpoint: The weights of `net`. If None, `load_weights` must be called before the first pass.
        file: The name or path of the config file that describes the detector.
        show_above: The default score threshold for visualization.
        pad_batches: Whether inputs of different sizes form one padded batch, as in mmdet. Padding makes an image's
            result depend on the other images in its batch.
        device: 'auto', 'cpu', 'cuda' or 'cuda:N'.
        precision: 'auto', 'fp32', 'bf16', or 'int8' for prediction on a CPU.
    """

    class_names: tuple[str, ...] | None = None  # None for an open-vocabulary detector
    has_class_names = False  # whether `class_names` holds names, and not just the labels as strings
    language_prefix = 'language_model'  # the name of the text encoder within `net`, if it has one
    box_end_offset = 0  # original-image pixels to add to x2 and y2 of a final box
    batches_on_cpu = True  # whether a CPU is faster on a batch than on single images

    def __init__(
        self,
        net: nn.Module,
        name: str,
        resize: dict[str, Any],
        max_detections: int,
        checkpoint: Checkpoint | None = None,
        file: str | None = None,
        show_above: float = 0.3,
        pad_batches: bool = False,
        device: str = 'auto',
        precision: str = 'auto',
    ) -> None:
        super().__init__()
        self.net: Any = net
        self.name, self.file, self.resize, self.precision = name, file or name, resize, precision
        self.max_detections, self.show_above, self.pad_batches = max_detections, show_above, pad_batches
        self.texts: tuple[str, ...] = ()
        self.has_weights = checkpoint is not None
        if checkpoint is not None:
            load_weights_strictly(net, self._convert_weights(checkpoint.weights), checkpoint.path, name, assign=True)
        net.requires_grad_(False)
        self._training_layers = self._find_training_layers()
        self.eval()
        self._set_device(choose_device(device))

    # Subclasses implement these.

    @abstractmethod
    def _prepare_classes(self, texts: Sequence[str]) -> None:
        """Prepares to score one class for each of `texts`, or raises `InputError`."""

    @abstractmethod
    def _predict_batch(self, inputs: Sequence[Tensor]) -> list[Queries]:
        """Runs one forward pass. The inputs have one size unless `pad_batches` is set."""

    @abstractmethod
    def _compute_batch_losses(self, inputs: Sequence[Tensor], targets: Sequence[Detections]) -> dict[str, Tensor]:
        """Returns the detector's own loss terms. Non-finite outputs give a NaN term, not an exception."""

    @abstractmethod
    def _find_training_layers(self) -> list[nn.Module]:
        """Returns the modules that `enable_training_layers` puts in training mode."""

    def _convert_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns a checkpoint's weights under the state-dict keys of `net`."""
        return weights

    def _clear_caches(self) -> None:
        """Discards everything that was computed from the weights."""

    def _set_device(self, device: torch.device) -> None:
        self.device, self.dtype = device, choose_dtype(self.precision, device)
        self.net.to(device)

    # The public interface.

    def load_weights(self, state_dict: Mapping[str, Tensor], source: object) -> None:
        """Copies a checkpoint into `net`.

        Args:
            state_dict: The weights, which must match the keys and shapes of `net`. Otherwise nothing is changed.
            source: The checkpoint's name in error messages.
        """
        load_weights_strictly(self.net, self._convert_weights(dict(state_dict)), source, self.name)
        self.has_weights = True
        self.__dict__.pop('fingerprint', None)
        self._clear_caches()

    def set_classes(self, texts: Sequence[str]) -> None:
        """Sets the text of each class. Column `i` of the scores, and label `i`, then belong to `texts[i]`."""
        if tuple(texts) != self.texts:
            self._prepare_classes(texts)
            self.texts = tuple(texts)
            self._clear_caches()

    def predict_queries(self, inputs: Sequence[Tensor]) -> list[Queries]:
        """Returns the candidate boxes of each (3, H, W) uint8 RGB input, under the prompts and weights in use."""
        self._require_weights()
        same_size = len({image.shape for image in inputs}) == 1
        is_batched = (self.batches_on_cpu or self.device.type != 'cpu') if same_size else self.pad_batches
        batches = [inputs] if is_batched and len(inputs) else [[image] for image in inputs]
        return [queries for batch in batches for queries in self._predict_batch(batch)]

    def forward(self, inputs: Sequence[Tensor]) -> list[Queries]:
        return self.predict_queries(inputs)

    def select_detections(self, queries: Queries, limit: int | None = None) -> Detections:
        """Returns the `limit` (default: `max_detections`) best (box, class) pairs, by descending score."""
        class_count = queries.scores.shape[1]
        scores, pairs = queries.scores.flatten().topk(min(limit or self.max_detections, queries.scores.numel()))
        return Detections(queries.boxes[pairs // class_count].clamp(0, 1), pairs % class_count, scores)

    def compute_losses(self, inputs: Sequence[Tensor], data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Returns the detector's loss terms against each sample's `gt_instances`, whose boxes are in input pixels."""
        targets = [
            Detections.from_pixels(sample.gt_instances.bboxes, sample.gt_instances.labels, image.shape[1:])
            for image, sample in zip(inputs, data_samples, strict=True)
        ]
        return self.compute_target_losses(inputs, targets)

    def compute_target_losses(self, inputs: Sequence[Tensor], targets: Sequence[Detections]) -> dict[str, Tensor]:
        """`compute_losses` for normalized boxes. Run it and its backward pass under `enable_training_layers`."""
        self._require_weights()
        with use_rank_local_losses():
            return self._compute_batch_losses(inputs, [target.to(self.device) for target in targets])

    def compute_total_loss(self, inputs: Sequence[Tensor], targets: Sequence[Detections]) -> Tensor:
        """Returns the sum of the terms of `compute_target_losses`."""
        return torch.stack([term.sum() for term in self.compute_target_losses(inputs, targets).values()]).sum()

    def enable_training_layers(self) -> AbstractContextManager[None]:
        """Turns on dropout and drop-path. The text encoder and BatchNorm statistics stay frozen."""
        return set_training_mode(self._training_layers)

    @contextmanager
    def use_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Computes with `weights` instead of the parameters of `net` with those names, which are not modified."""
        slots = [(self.net.get_submodule(name.rpartition('.')[0]), name.rpartition('.')[2]) for name in weights]
        originals = [module._parameters[key] for module, key in slots]
        try:
            for (module, key), weight in zip(slots, weights.values(), strict=True):
                module._parameters[key] = weight
            yield
        finally:
            for (module, key), original in zip(slots, originals, strict=True):
                module._parameters[key] = original
            if weights:
                self._clear_graphs()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights that were loaded."""
        return compute_fingerprint(dict(self.net.named_parameters()))

    # What MMEngine's runner calls.

    def init_weights(self) -> None:
        """Does nothing: weights come only from a checkpoint."""

    def train(self, mode: bool = True) -> 'BaseDetectorWrapper':
        """Stays in eval mode, so that a parent's `train()` cannot make BatchNorm statistics drift."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> 'BaseDetectorWrapper':
        """Follows `to(device)` on this module or on a parent."""
        super()._apply(*args, **kwargs)
        if (device := next(self.net.parameters()).device) != self.device:
            self._set_device(choose_device(str(device)))
        return self

    # Helpers for subclasses.

    def _clear_graphs(self) -> None:
        """Discards the CUDA graphs, if the subclass records any."""

    def _require_weights(self) -> None:
        require(self.has_weights, f'{self.name} has no weights. Give its checkpoint with --checkpoint or load_from.')

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def _disable_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)


@runtime_checkable
class SupportsPrompts(Protocol):
    """A detector whose text and image encoders take learned prompts."""

    def use_prompts(self, **prompts: Any) -> AbstractContextManager[None]: ...

    def compute_token_means(self, image: Tensor) -> list[Tensor]: ...


@runtime_checkable
class SupportsEditing(Protocol):
    """A detector whose FFN output projections can be edited."""

    def get_ffn_outputs(self) -> dict[str, nn.Linear]: ...

    def observe_keys(
        self, images: Iterable[Tensor], layers: Iterable[str], observe: Callable[[str, Tensor], None]
    ) -> None: ...


@contextmanager
def set_training_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Sets the `training` flag of `modules`, but not of their children. `train()` is too slow for a GPU step."""
    previous_flags = [module.training for module in modules]
    try:
        for module in modules:
            vars(module)['training'] = True
        yield
    finally:
        for module, flag in zip(modules, previous_flags, strict=True):
            vars(module)['training'] = flag


def compute_fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Returns a 16-digit hash of the names and values of `weights`."""
    sums = [(name, zlib.crc32(weights[name].detach().cpu().contiguous().numpy().data)) for name in sorted(weights)]
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]


def get_non_finite_loss(*outputs: Tensor) -> dict[str, Tensor]:
    """Returns a NaN loss term if any of `outputs` contains NaN, which would crash a matcher; else an empty dict."""
    has_nan = torch.stack([output.isnan().any() for output in outputs]).any()
    return {'loss': outputs[0].new_tensor(torch.nan)} if has_nan else {}
