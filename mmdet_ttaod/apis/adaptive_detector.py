"""A detector that adapts to the images it is called on."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Literal

import numpy as np
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.structures import InstanceData
from PIL import Image

from ..datasets.images import ImageLike, read_image
from ..datasets.sources import SkippedFrame, UnlabelledSource
from ..engine.config import override_config, resolve_adapter_config
from ..engine.loading import collate_samples, split_batches
from ..engine.unlabelled_outputs import check_label_options
from ..engine.unlabelled_stream import pack_frame
from ..engine.vocabulary import check_classes, resolve_vocabulary
from ..models.detectors.base import BaseDetectorWrapper
from ..structures.samples import AdaptationSample, pack_image
from ..utils.storage import STATE_KIND, check_overwritable, read_kind

_RETURNED_METAINFO = ('ori_shape', 'img_path', 'img_id', 'file_name', 'video_name', 'frame_index', 'time')


class AdaptiveDetector:
    """Predicts on each batch of images, then learns from it.

    With neither `threshold` nor `nms_iou`, results hold the detector's full ranking. With either, they hold one box and
    one class for each object.

    Args:
        classes: The class names. Labels are indices into `self.classes`. A closed-set detector defaults to its own.
        detector: A detector's name, a detector config, or the `detector` of another instance to share.
        method: A method's name or config.
        prompts: The text that the detector reads in place of a class name.
        checkpoint: A file, directory, URL or Hugging Face repository, in place of the official weights.
        threshold: The lowest score to keep, or 'auto' for the threshold of `ttaod run`.
        nms_iou: Of two boxes that overlap by more than this, whatever their classes, only the better one is kept.
        config: The config to start from.
        fields: Any other field of it, such as `device`, `precision`, `seed` or `model`.
    """

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        detector: str | BaseDetectorWrapper | None = None,
        method: str | None = None,
        *,
        prompts: Mapping[str, str] | None = None,
        checkpoint: str | PathLike[str] | None = None,
        batch_size: int | None = None,
        threshold: float | Literal['auto'] | None = None,
        nms_iou: float | None = None,
        config: str | Config = 'ttaod/own_data.py',
        **fields: Any,
    ) -> None:
        check_label_options(None if threshold == 'auto' else threshold, nms_iou)
        shared = detector if isinstance(detector, BaseDetectorWrapper) else None
        fields |= dict(detector=shared.file if shared else detector, method=method, load_from=checkpoint)
        cfg = override_config(config, fields | {'model.batch_size': batch_size})
        model, prompts = resolve_adapter_config(cfg), prompts or cfg.data.prompts
        check_classes(cfg, classes, prompts, model.detector)
        self.adapter = MODELS.build({**model, 'detector': shared or model.detector})
        self.vocabulary = resolve_vocabulary(cfg, classes, prompts, self.detector)
        self.seed, self.threshold, self.nms_iou = cfg.seed, threshold, nms_iou
        self.reset()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.vocabulary.names

    @property
    def detector(self) -> BaseDetectorWrapper:
        return self.adapter.detector

    def __call__(self, images: ImageLike | Iterable[ImageLike], learn: bool = True) -> Any:
        """Returns a `DetDataSample` for one image, and a list of them for several. Arrays are RGB.

        Boxes are (x1, y1, x2, y2) in the pixels of the original image, after its EXIF rotation.
        """
        if isinstance(images, str | PathLike | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            return self([images], learn)[0]  # type: ignore[list-item]
        return list(self._run_batches(map(self._pack_image, images), learn))

    def stream(self, source: Any, learn: bool = True, stride: int = 1) -> Iterator[DetDataSample]:
        """Yields a `DetDataSample` for each frame, and reads at most one batch ahead.

        Args:
            source: What `ttaod run` takes (paths, globs, videos, a camera index or a URL), or any iterable of images.
            stride: Take only every `stride`-th frame.

        Each sample also has the (H, W, 3) RGB `image`, and for a video its `frame_index` and `time` in seconds. A frame
        that cannot be read is skipped with a warning.
        """
        return self._run_batches(self._pack_frames(UnlabelledSource(source, stride)), learn, keep_images=True)

    def _pack_image(self, image: ImageLike) -> dict[str, Any]:
        path = fspath(image) if isinstance(image, str | PathLike) else None
        return pack_image(read_image(image), self.adapter.test_view, img_path=path)

    def _pack_frames(self, source: UnlabelledSource) -> Iterator[dict[str, Any]]:
        with source:
            for frame in source.iterate_frames(decode_images=False):
                packed = pack_frame(self.adapter.test_view, frame)
                if isinstance(packed, SkippedFrame):
                    warnings.warn(f'Skipped: {packed.message}', stacklevel=2)
                else:
                    yield packed

    def _run_batches(
        self, samples: Iterable[dict[str, Any]], learn: bool, keep_images: bool = False
    ) -> Iterator[DetDataSample]:
        for batch in map(collate_samples, split_batches(samples, self.adapter.batch_size)):
            outputs = self.adapter.test_step(batch, explore=learn)
            results = list(map(self._to_result, outputs))
            if learn:
                self.adapter.adapt_step(outputs)
            for result, source in zip(results, batch['data_samples'], strict=True):
                if keep_images:
                    result.image = source.original_image
                yield result

    def _to_result(self, sample: AdaptationSample) -> DetDataSample:
        """Keeps none of the working tensors, which would otherwise accumulate in the caller's list."""
        result = DetDataSample(metainfo={key: sample.get(key) for key in _RETURNED_METAINFO if key in sample})
        result.pred_instances = sample.pred_instances
        if self.threshold is not None or self.nms_iou is not None:
            threshold = None if self.threshold == 'auto' else self.threshold or 0.0
            labels = self.adapter.select_labels(sample, threshold, self.nms_iou).to_pixels(*sample.ori_shape)
            result.pred_instances = InstanceData(
                bboxes=labels.boxes,
                scores=labels.scores,
                labels=labels.labels,
                label_names=[self.classes[label] for label in labels.labels.tolist()],
            )
        return result

    def reset(self) -> None:
        """Discards all adaptation."""
        self.adapter.reset_state(self.vocabulary, self.seed)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the adaptation state. An existing file is replaced only if it is a state too."""
        check_overwritable(path, lambda file: read_kind(file) == STATE_KIND, 'path')
        self.adapter.save_state(path)

    def load(self, path: str | PathLike[str]) -> None:
        """Switches to a saved adaptation state. The detector's weights stay loaded."""
        self.adapter.load_state(path)

    def summary(self) -> dict[str, Any]:
        """What has been adapted since the last `reset` or `load`, as counts and as `notes`."""
        return self.adapter.get_summary()
