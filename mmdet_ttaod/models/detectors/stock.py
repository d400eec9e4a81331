"""Any mmdet detector, run through its own `predict` and `loss` with none of its layers replaced."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks import DropPath
from mmcv.transforms import Compose
from mmdet.evaluation import get_classes
from mmdet.models import GLIP
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import DefaultScope
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from ...datasets.vocabulary import normalize_class_name, split_prompt_context
from ...structures.detections import Detections, Queries
from ...utils.attributes import override_attributes
from ...utils.errors import require, require_choice
from .base import BaseDetectorWrapper, compute_fingerprint, set_training_mode
from .checkpoints import build_uninitialized, read_checkpoint
from .model_configs import read_model_config
from .stock_outputs import OutputRecorder, has_query_head

_STOCHASTIC_LAYERS = (_DropoutNd, DropPath, nn.MultiheadAttention)
_UNLIMITED_DETECTIONS = 100_000  # for a model without `max_per_img`, such as YOLOX


@MODELS.register_module()
class StockDetector(BaseDetectorWrapper):
    """The queries of a DETR-like model are its decoder's. Those of any other model are its final detections.

    Args:
        name, **options: See `BaseDetectorWrapper`.
        model, architecture, overrides: See `read_model_config`.
        checkpoint: A file, directory, URL or Hugging Face repository. None defers to `load_weights`.
        class_names: The names of a closed-set model's classes, in label order, or a dataset's name such as 'coco'.
            Names in the checkpoint take precedence. With neither, `set_classes` takes one text for each label.
        transforms: The transforms that follow `resize` in the model's test pipeline, such as `Pad`.
        bf16_modules: The submodules that run under bf16 autocast if `precision` allows. With none, 'auto' means
            fp32, which keeps the results equal to mmdet's, and 'bf16' applies to the backbone.
    """

    batches_on_cpu = False
    precisions: Sequence[str] = ('auto', 'fp32', 'bf16')

    def __init__(
        self,
        name: str,
        model: dict[str, Any] | None = None,
        architecture: str | None = None,
        overrides: dict[str, Any] | None = None,
        checkpoint: str | None = None,
        class_names: str | Sequence[str] | None = None,
        transforms: Sequence[dict[str, Any]] = (),
        bf16_modules: Sequence[str] = (),
        precision: str = 'auto',
        **options: Any,
    ) -> None:
        loaded = read_checkpoint(checkpoint) if checkpoint else None
        config = read_model_config(model, architecture, overrides)
        test_config = config.get('test_cfg') or {}
        test_config = test_config.get('rcnn') or test_config
        options.setdefault('max_detections', test_config.get('max_per_img', _UNLIMITED_DETECTIONS))
        if 'max_per_img' in test_config and 'nms' in test_config:
            test_config['max_per_img'] = options['max_detections']
        with DefaultScope.overwrite_default_scope('mmdet'):
            net = revert_sync_batchnorm(build_uninitialized(lambda: MODELS.build(config)))
            self.transforms = Compose(list(transforms))
        require_choice(f'precision for {name}', precision, self.precisions)
        precision = 'fp32' if precision == 'auto' and not bf16_modules else precision
        super().__init__(net, name, checkpoint=loaded, precision=precision, **options)
        self.bf16_modules = bf16_modules or ['backbone']
        self._has_text = hasattr(net, self.language_prefix)
        self.box_end_offset = int(isinstance(net, GLIP))
        self._has_queries = has_query_head(net)
        # A neck that upsamples by a fixed factor needs every level to be exactly half the size of the one before.
        upsamples = isinstance(getattr(getattr(net, 'neck', None), 'upsample', None), nn.Upsample)
        self._size_divisor = 2 ** (2 + len(net.neck.in_channels)) if upsamples else 1
        self._deterministic_layers = [
            module for module in net.modules() if not isinstance(module, (_NormBase, *_STOCHASTIC_LAYERS))
        ]
        if isinstance(class_names, str):  # mmdet's lists have underscores for spaces.
            class_names = [name.replace('_', ' ') for name in get_classes(class_names)]
        if not self._has_text:
            self._set_class_names(loaded and loaded.class_names, class_names)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the BatchNorm statistics that were loaded."""
        return compute_fingerprint(self.net.state_dict())

    def _set_class_names(self, *candidates: Sequence[str] | None) -> None:
        """Uses the first of `candidates` that has one name for each label, or else the labels as strings."""
        heads = [module for name, module in self.net.named_modules() if 'bbox_head' in name]
        class_count = next((head.num_classes for head in heads if hasattr(head, 'num_classes')), None)
        require(class_count, f'{self.name} ({type(self.net).__name__}) has no bbox_head, so it predicts no boxes.')
        names = next((names for names in candidates if names and len(names) == class_count), None)
        self.has_class_names = names is not None
        self.class_names = tuple(map(str, names or range(class_count or 0)))
        self._labels = list(range(len(self.class_names)))

    def _prepare_classes(self, texts: Sequence[str]) -> None:
        if self.class_names is None:
            self._labels = list(range(len(texts)))
        elif self.has_class_names:
            names = [normalize_class_name(re.sub(r'[()]', ' ', name)) for name in self.class_names]
            requested = [normalize_class_name(split_prompt_context(text)[1]) for text in texts]
            for text in requested:
                require(
                    text in names,
                    f'{self.name} is a closed-set detector without the class {text!r}. Its classes are: '
                    f'{", ".join(self.class_names)}. Select some with --classes, or map a name to one with '
                    '--prompt NAME=CLASS.',
                )
            self._labels = [names.index(text) for text in requested]
        else:
            require(
                len(texts) == len(self.class_names),
                f'{self.name} has num_classes={len(self.class_names)}, but {len(texts)} class names were given.',
            )

    def _find_training_layers(self) -> list[nn.Module]:
        return [
            module
            for name, module in self.net.named_modules()
            if isinstance(module, _STOCHASTIC_LAYERS) and not name.startswith(self.language_prefix)
        ]

    def disable_training_layers(self) -> AbstractContextManager[None]:
        """Turns off dropout and drop-path within `enable_training_layers`."""
        return override_attributes(self._training_layers, training=False)

    def select_detections(self, queries: Queries, limit: int | None = None) -> Detections:
        """Selects as the model does: several classes for a box only if it is a query with sigmoid scores."""
        if self._has_queries and self.net.bbox_head.loss_cls.use_sigmoid:
            return super().select_detections(queries, limit)
        scores, labels = queries.scores.max(1)
        order = scores.argsort(descending=True, stable=True)[: limit or self.max_detections]
        detections = Detections(queries.boxes.clamp(0, 1) if self._has_queries else queries.boxes, labels, scores)
        return detections[order[scores[order] > 0]]

    def _predict_batch(self, inputs: Sequence[Tensor]) -> list[Queries]:
        pixels, samples = self._preprocess(inputs, self.transforms)
        with self._configure_pass(), OutputRecorder(self.net) as recorder:
            samples = self.net.predict(pixels, samples, rescale=True)
        queries = recorder.get_queries(samples, self._labels)
        offset = pixels.new_tensor([0, 0, 1, 1]) * self.box_end_offset  # The caller adds it again after rescaling.
        return [
            item._replace(boxes=(item.boxes - offset) / item.boxes.new_tensor([image.shape[2], image.shape[1]] * 2))
            for image, item in zip(inputs, queries, strict=True)
        ]

    def _compute_batch_losses(self, inputs: Sequence[Tensor], targets: Sequence[Detections]) -> dict[str, Tensor]:
        pixels, samples = self._preprocess(inputs, Compose([]))
        labels = torch.tensor(self._labels, device=self.device)
        for sample, target in zip(samples, targets, strict=True):
            boxes = target.to_pixels(*sample.img_shape).boxes
            sample.gt_instances = InstanceData(bboxes=boxes, labels=labels[target.labels])
        try:
            with self._configure_pass(), set_training_mode(self._deterministic_layers):
                losses = self.net.loss(pixels, samples)
        except ValueError as error:
            if not re.search('invalid numeric entries|infeasible', str(error)):  # SciPy's matcher on NaN costs
                raise
            return {'loss': pixels.new_tensor(torch.nan)}
        return {
            name: torch.stack([term.mean() for term in (terms if isinstance(terms, list) else [terms])]).sum()
            for name, terms in losses.items()
            if 'loss' in name
        }

    def _preprocess(self, inputs: Sequence[Tensor], transforms: Compose) -> tuple[Tensor, list[DetDataSample]]:
        """Returns the normalized (B, 3, H, W) batch and its samples, whose original size is that of `inputs`."""
        images, samples = [], []
        for image in inputs:
            size = tuple(image.shape[1:])
            results: dict[str, Any] = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
            bgr = image.flip(0)
            if transforms.transforms:
                results = transforms(dict(results, img=bgr.permute(1, 2, 0).float().contiguous().cpu().numpy()))
                bgr = torch.from_numpy(results.pop('img')).permute(2, 0, 1)
            if self._has_text:
                results.update(text=tuple(split_prompt_context(text)[1] for text in self.texts), custom_entities=True)
            images.append(bgr)
            samples.append(DetDataSample(metainfo=results))
        batch = self.net.data_preprocessor(dict(inputs=images, data_samples=samples), False)
        pixels, samples = batch['inputs'], batch['data_samples']
        pixels = F.pad(pixels, (0, -pixels.shape[3] % self._size_divisor, 0, -pixels.shape[2] % self._size_divisor))
        for sample in samples:
            sample.set_metainfo(dict(batch_input_shape=tuple(pixels.shape[2:])))
        return pixels, samples

    @contextmanager
    def _configure_pass(self) -> Iterator[None]:
        """For one pass, turns off the mask head and runs `bf16_modules` under autocast."""
        with ExitStack() as stack:
            roi_head = getattr(self.net, 'roi_head', None)
            if roi_head is not None and roi_head.with_mask:
                stack.callback(setattr, roi_head, 'mask_head', roi_head.mask_head)
                roi_head.mask_head = None
            for name in self.bf16_modules if self.dtype == torch.bfloat16 else ():
                module, autocast = self.net.get_submodule(name), stack.enter_context(ExitStack())

                def enter_autocast(*_: Any, autocast: ExitStack = autocast) -> None:
                    autocast.enter_context(self._autocast())

                def exit_autocast(_module: Any, _inputs: Any, output: Any, autocast: ExitStack = autocast) -> Any:
                    autocast.close()
                    return output.float() if isinstance(output, Tensor) else tuple(item.float() for item in output)

                stack.enter_context(module.register_forward_pre_hook(enter_autocast))
                stack.enter_context(module.register_forward_hook(exit_autocast))
            yield
