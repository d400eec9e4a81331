"""The base of the open-vocabulary families: fast layers, prompts, a text cache and editable FFNs."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.accelerate import accelerate
from ...ops.cuda_graphs import CudaGraphCache
from ...ops.parameter_version import ParameterVersion
from ...ops.quantization import quantize_linear_layers
from ...ops.recompute import Runner, run_checkpointed, run_directly
from ...structures.detections import NO_PROMPTS, Detections, Prompts, Queries
from .base import BaseDetectorWrapper


class OpenVocabularyDetector(BaseDetectorWrapper):
    """A detector that implements `SupportsPrompts` and `SupportsEditing`, and runs on the fast layers of `ops`.

    Args:
        net, name, **options: See `BaseDetectorWrapper`.
        mean, std: Pixel statistics, in the channel order that `net` expects.
        recompute_above: A loss over more pixels than this recomputes activations to save memory.
    """

    fp32_layers: Sequence[str] = ()  # name prefixes of the linear layers that produce boxes and scores
    ffn_output_pattern: str  # matches the full names of the FFN output projections
    pad_to_multiple = 1
    replayable = False  # whether `_predict_queries` never synchronizes, so that a CUDA graph can capture it

    def __init__(
        self,
        net: nn.Module,
        name: str,
        mean: Sequence[float],
        std: Sequence[float],
        recompute_above: int = 3_000_000,
        **options: Any,
    ) -> None:
        self.pixel_mean, self.pixel_std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
        self.recompute_above, self.prompts = recompute_above, NO_PROMPTS
        self._text_cache: tuple[ParameterVersion, Tensor] | None = None
        super().__init__(net, name, **options)
        self._parameter_dicts = [module._parameters for module in net.modules() if module._parameters]

    # Families implement these.

    @property
    @abstractmethod
    def visual_prompt_widths(self) -> list[int]:
        """The token width of each block of the image encoder."""

    @abstractmethod
    def _encode_text(self) -> Tensor:
        """Returns the text encoder's (rows, width) output, to which a text prompt is added."""

    @abstractmethod
    def _compute_token_means(self, image: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _predict_queries(self, images: Sequence[Tensor], prompts: Prompts) -> list[Queries]: ...

    @abstractmethod
    def _compute_losses(
        self, images: Sequence[Tensor], targets: Sequence[Detections], prompts: Prompts
    ) -> dict[str, Tensor]: ...

    # Prompts.

    @property
    def text_prompt_shape(self) -> torch.Size:
        with torch.no_grad():
            return self._get_text_features(NO_PROMPTS).shape

    @contextmanager
    def use_prompts(self, **prompts: Any) -> Iterator[None]:
        """Applies the given fields of `Prompts` to every pass within the context."""
        previous, self.prompts = self.prompts, self.prompts._replace(**prompts)
        try:
            yield
        finally:
            self.prompts = previous

    @torch.no_grad()
    def compute_token_means(self, image: Tensor) -> list[Tensor]:
        """Returns the mean input token of each block of the image encoder, without prompts or padding."""
        with self._autocast():
            return self._compute_token_means(image)

    # Editing.

    def get_ffn_outputs(self) -> dict[str, nn.Linear]:
        """Returns the FFN output projections by their names within `net`."""
        modules = self.net.named_modules()
        return {name: module for name, module in modules if re.fullmatch(self.ffn_output_pattern, name)}

    @torch.no_grad()
    def observe_keys(
        self, images: Iterable[Tensor], layers: Iterable[str], observe: Callable[[str, Tensor], None]
    ) -> None:
        """Calls `observe(layer, keys)` with the (N, width) inputs of the linear `layers`, without padding.

        The text is encoded once, so its layers are observed once for any number of `images`.
        """
        self._require_weights()
        with ExitStack() as hooks:
            for name in layers:

                def hook(_: nn.Module, inputs: tuple[Tensor, ...], name: str = name) -> None:
                    with self._disable_autocast():
                        observe(name, self._remove_padding(name, inputs[0]).float())

                hooks.enter_context(self.net.get_submodule(name).register_forward_pre_hook(hook))
            self._clear_caches()
            for image in images:
                height, width = (side - side % self.pad_to_multiple for side in image.shape[1:])
                with self._autocast():  # A CUDA graph would skip the hooks.
                    self._predict_queries([image[:, :height, :width]], NO_PROMPTS)

    def _remove_padding(self, layer: str, keys: Tensor) -> Tensor:
        return keys.flatten(0, -2)

    # The methods of `BaseDetectorWrapper`.

    def _predict_batch(self, inputs: Sequence[Tensor]) -> list[Queries]:
        prompts = self.prompts
        if self._graphs is None or torch.is_grad_enabled() or self.net.training:
            with self._autocast():
                return self._predict_queries(inputs, prompts)
        image_count, text = len(inputs), [] if prompts.text is None else [prompts.text]

        def run_pass(tensors: Sequence[Tensor]) -> list[Tensor]:
            graph_prompts = Prompts(tensors[image_count] if text else None, tensors[image_count + len(text) :] or None)
            with self._autocast():
                return [
                    field
                    for queries in self._predict_queries(tensors[:image_count], graph_prompts)
                    for field in queries
                ]

        version = ParameterVersion.of(
            [weight for weights in self._parameter_dicts for weight in weights.values() if weight is not None]
        )
        fields = self._graphs(run_pass, [*inputs, *text, *(prompts.visual or ())], (image_count, len(text)), version)
        return [Queries(*fields[start : start + 3]) for start in range(0, len(fields), 3)]

    def _compute_batch_losses(self, inputs: Sequence[Tensor], targets: Sequence[Detections]) -> dict[str, Tensor]:
        with self._autocast():
            return self._compute_losses(inputs, targets, self.prompts)

    def _find_training_layers(self) -> list[nn.Module]:
        self.net.train()
        self.net.get_submodule(self.language_prefix).eval()
        return [module for module in self.net.modules() if module.training]

    def _set_device(self, device: torch.device) -> None:
        super()._set_device(device)
        self.pixel_mean, self.pixel_std = self.pixel_mean.to(device), self.pixel_std.to(device)
        accelerate(self.net, self.dtype, (self.language_prefix, *self.fp32_layers))
        if self.precision == 'int8':
            quantize_linear_layers(self.net, (self.language_prefix, *self.fp32_layers))
        self._graphs = CudaGraphCache(device) if self.replayable and device.type == 'cuda' else None
        self._text_cache = None
        if self.texts:
            self._prepare_classes(self.texts)

    def _clear_caches(self) -> None:
        self._text_cache = None
        self._clear_graphs()

    def _clear_graphs(self) -> None:
        """Call this when the cached text or the bf16 weights that the graphs read may have been replaced."""
        if self._graphs:
            self._graphs.clear()

    # Helpers for families.

    def _normalize(self, image: Tensor) -> Tensor:
        return (image.to(self.device, non_blocking=True) - self.pixel_mean) / self.pixel_std

    def _get_layer_runner(self, pixel_count: int) -> Runner:
        return run_checkpointed if pixel_count > self.recompute_above else run_directly

    def _get_text_features(self, prompts: Prompts) -> Tensor:
        """Returns the encoded text plus its prompt. The encoder runs again only when its weights have changed."""
        version = ParameterVersion.of(list(self.net.get_submodule(self.language_prefix).parameters()))
        with self._disable_autocast():
            if torch.is_grad_enabled() and any(weight.requires_grad for weight in version.weights):
                text = self._encode_text()
            elif self._text_cache and self._text_cache[0] == version:
                text = self._text_cache[1]
            else:
                text = self._encode_text()
                self._text_cache = (version, text)
        return text if prompts.text is None else text + prompts.text
