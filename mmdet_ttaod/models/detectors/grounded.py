"""The base of mmdet's caption-driven detectors: a Swin backbone, BERT, and padded batches."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict, DefaultScope
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops.recompute import Runner
from ...ops.swin import compute_swin_features
from ...structures.detections import Detections, Prompts, Queries
from .captions import Caption
from .checkpoints import build_uninitialized, read_checkpoint
from .model_configs import read_model_config
from .open_vocabulary import OpenVocabularyDetector


class GroundedDetector(OpenVocabularyDetector):
    """A vocabulary too long for one caption takes one pass over the backbone's features for each caption.

    Args:
        name, **options: See `OpenVocabularyDetector`. The defaults of `mean`, `std` and `max_detections` are the
            model config's.
        model, architecture, overrides: See `read_model_config`.
        checkpoint: A file, directory, URL or Hugging Face repository. None defers to `load_weights`.
    """

    batches_on_cpu = False
    ffn_output_pattern = r'.*\.ffn\.layers\.1|.*(encoder\.layer|dyhead_tower)\.\d+\.output\.dense'

    def __init__(
        self,
        name: str,
        model: dict[str, Any] | None = None,
        architecture: str | None = None,
        overrides: dict[str, Any] | None = None,
        checkpoint: str | None = None,
        **options: Any,
    ) -> None:
        loaded = read_checkpoint(checkpoint) if checkpoint else None
        self._model_config = config = read_model_config(model, architecture, overrides)
        config.language_model.type = 'CaptionEncoder'
        if loaded and (loaded.path.parent / 'vocab.txt').is_file():  # Such a directory needs no network.
            config.language_model.name = str(loaded.path.parent)
        self._prepare_config_and_weights(config, {})
        with DefaultScope.overwrite_default_scope('mmdet'):
            net = build_uninitialized(lambda: MODELS.build(config))
        preprocessor = config.data_preprocessor
        self.pad_to_multiple = preprocessor.get('pad_size_divisor', 1)
        defaults = dict(mean=preprocessor.mean, std=preprocessor.std, max_detections=config.test_cfg.max_per_img)
        super().__init__(net, name, checkpoint=loaded, **(defaults | options))

    def _convert_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._prepare_config_and_weights(self._model_config, weights)

    @staticmethod
    @abstractmethod
    def _prepare_config_and_weights(model: ConfigDict, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adjusts the model's config in place, and returns the weights under mmdet's keys."""

    @abstractmethod
    def _predict_caption_queries(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> Queries:
        """Returns the queries for one caption, each field with a leading batch axis. `text` is (B, T, width)."""

    @abstractmethod
    def _compute_caption_losses(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> dict[str, Tensor]: ...

    @property
    def visual_prompt_widths(self) -> list[int]:
        return [block.norm1.weight.numel() for stage in self.net.backbone.stages for block in stage.blocks]

    def _prepare_classes(self, texts: Sequence[str]) -> None:
        self.captions: list[Caption] = self.net.language_model.build_captions(texts, self.device)

    def _encode_text(self) -> Tensor:
        return torch.cat([self.net.language_model(caption) for caption in self.captions])

    def _compute_token_means(self, image: Tensor) -> list[Tensor]:
        means: list[Tensor] = []
        compute_swin_features(self.net.backbone, self._normalize(image)[None], token_means=means)
        return means

    def _extract_features(
        self, pixels: Tensor, visual_prompts: Sequence[Tensor] | None, run: Runner
    ) -> Sequence[Tensor]:
        """Returns the neck's feature maps for a normalized (B, 3, H, W) batch."""
        return self.net.neck(compute_swin_features(self.net.backbone, pixels, visual_prompts, run))

    def _encode_inputs(
        self, images: Sequence[Tensor], prompts: Prompts
    ) -> tuple[Any, list[DetDataSample], list[Tensor], Runner]:
        """Returns the feature maps, the samples with their shapes, each caption's text features, and the runner."""
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        height, width = height + -height % self.pad_to_multiple, width + -width % self.pad_to_multiple
        pixels = torch.stack(
            [F.pad(self._normalize(image), (0, width - image.shape[2], 0, height - image.shape[1])) for image in images]
        )
        samples = [
            DetDataSample(
                metainfo=dict(
                    img_shape=tuple(image.shape[1:]), batch_input_shape=(height, width), pad_shape=(height, width)
                )
            )
            for image in images
        ]
        run = self._get_layer_runner(pixels[:, 0].numel() * len(self.captions))
        maps = self._extract_features(pixels, prompts.visual, run)
        texts = (
            self._get_text_features(prompts)
            .expand(len(images), -1, -1)
            .split([c.tokens.shape[1] for c in self.captions], 1)
        )
        return maps, samples, list(texts), run

    def _predict_queries(self, images: Sequence[Tensor], prompts: Prompts) -> list[Queries]:
        """Images of several sizes are padded, as mmdet pads them."""
        maps, samples, texts, run = self._encode_inputs(images, prompts)
        parts = [
            self._predict_caption_queries(maps, samples, *pair, run) for pair in zip(self.captions, texts, strict=True)
        ]
        fields = (torch.cat(field, 1) for field in zip(*parts, strict=True))
        return [Queries(*image_fields) for image_fields in zip(*fields, strict=True)]

    def _compute_losses(
        self, images: Sequence[Tensor], targets: Sequence[Detections], prompts: Prompts
    ) -> dict[str, Tensor]:
        maps, samples, texts, run = self._encode_inputs(images, prompts)
        total: dict[str, Tensor] = {}
        for caption, text in zip(self.captions, texts, strict=True):
            for sample, target in zip(samples, targets, strict=True):
                sample.gt_instances = self._create_instances(caption, target.to_pixels(*sample.img_shape))
            if any(len(sample.gt_instances) for sample in samples) or not any(map(len, targets)):
                for name, term in self._compute_caption_losses(maps, samples, caption, text, run).items():
                    total[name] = total.get(name, 0) + term
        return total

    def _create_instances(self, caption: Caption, target: Detections) -> InstanceData:
        """Returns the targets that belong to the caption's classes, with boxes in input pixels, for mmdet's heads."""
        labels = target.labels - caption.first_class
        in_caption = (labels >= 0) & (labels < len(caption.class_tokens))
        tokens = caption.class_tokens[labels[in_caption]]
        return InstanceData(
            bboxes=target.boxes[in_caption],
            labels=labels[in_caption] % self.net.bbox_head.num_classes,  # only selects a denoising embedding
            positive_maps=F.pad(tokens, (0, self.net.language_model.max_tokens - tokens.shape[1])),
            text_token_mask=torch.ones_like(tokens, dtype=torch.bool),
        )
