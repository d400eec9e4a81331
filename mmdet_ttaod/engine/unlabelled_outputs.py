"""The files that `ttaod run` writes for each image."""

from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets.exporters import EXPORT_FORMATS, build_exporter
from ..datasets.video_writer import VideoWriter
from ..evaluation.comparison import ComparedImage, ComparisonWriter
from ..evaluation.writers import ImageListWriter, PredictionWriter, YoloLabelWriter
from ..models.adapter import Adapter
from ..structures.detections import Detections
from ..structures.samples import AdaptationSample
from ..utils.errors import require, require_choice
from ..visualization.drawing import draw_detections, save_image
from .loop import Step
from .scored_stream import PREDICTIONS

IMAGES = 'images.json'


def check_label_options(threshold: float | None, nms_iou: float | None) -> None:
    for name, value in dict(threshold=threshold, nms_iou=nms_iou).items():
        is_valid = value is None or (not isinstance(value, str) and 0 <= value <= 1)
        require(is_valid, f'{name} must be in [0, 1]; got {value!r}.')


@dataclass(frozen=True)
class OutputOptions:
    """The flags of `ttaod run` that select its outputs. `threshold` and `nms_iou` go to `Adapter.select_labels`."""

    pictures: bool = True
    yolo: bool = False
    export: tuple[str, ...] = ()
    baseline: bool = False
    threshold: float | None = None
    nms_iou: float | None = None

    def __post_init__(self) -> None:
        check_label_options(self.threshold, self.nms_iou)
        for name in self.export:
            require_choice('export format', name, EXPORT_FORMATS)

    def get_output_names(self) -> list[str]:
        names = [PREDICTIONS, IMAGES, 'annotated', 'annotated.mp4', 'labels', 'classes.txt']
        return names + ['baseline'] * self.baseline + [f'export/{name}' for name in self.export]


class UnlabelledOutputs:
    """All writers of a run.

    Args:
        is_single_video: Whether the annotated video is `annotated.mp4`, and not a file in `annotated/`.
        state: The `state_dict` of an interrupted run. What was written after it is cut off.
    """

    def __init__(
        self, directory: Path, adapter: Adapter, options: OutputOptions, is_single_video: bool, state: dict[str, Any]
    ) -> None:
        self.directory, self.adapter, self.options, self.is_single_video = directory, adapter, options, is_single_video
        self.class_names = names = adapter.vocabulary.names
        self.predictions = PredictionWriter(directory / PREDICTIONS, len(names), state.get('predictions'))
        self.images = ImageListWriter(directory / IMAGES, names, state.get('images'))
        self.yolo_labels = YoloLabelWriter(directory, names) if options.yolo else None
        self.exporters = {
            name: build_exporter(name, directory / 'export' / name, names, state.get(name)) for name in options.export
        }
        if options.baseline:
            self.frozen = PredictionWriter(directory / 'baseline' / PREDICTIONS, len(names), state.get('frozen'))
            self.comparison = ComparisonWriter(directory, names, options.pictures, state.get('comparison'))
            # The frozen side's default threshold follows its own scores, as in a run of its own.
            self.frozen_threshold = copy(adapter.components.label_threshold)
            self.frozen_threshold.set_extra_state(state.get('frozen_threshold', []))
        self.video_name: str | None = state.get('video_name')
        self.video = VideoWriter(directory / self.video_name, state['video']) if self.video_name else None

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: exporter.state_dict() for name, exporter in self.exporters.items()}
        state.update(predictions=self.predictions.entries.flush(), images=self.images.entries.flush())
        if self.options.baseline:
            state.update(frozen=self.frozen.entries.flush(), comparison=self.comparison.state_dict())
            state.update(frozen_threshold=self.frozen_threshold.get_extra_state())
        if self.video:
            state.update(video_name=self.video_name, video=self.video.state_dict())
        return state

    def close(self) -> None:
        for writer in filter(None, (self.video, *self.exporters.values())):
            writer.close()
        self.video, self.exporters = None, {}

    def write_predictions(self, step: Step) -> None:
        self._compared_images = []
        for index, (source, sample) in enumerate(zip(step.data_batch['data_samples'], step.outputs, strict=True)):
            labels = self._write_ranking(self.predictions, sample, self.options.threshold)
            self._write_image(source, labels)
            if self.options.baseline:
                frozen, threshold = step.frozen_outputs[index], self.options.threshold
                if threshold is None:
                    threshold = self.frozen_threshold.compute_threshold(frozen.queries)
                frozen_labels = self._write_ranking(self.frozen, frozen, threshold)
                self._compared_images.append(
                    ComparedImage(source.img_id, source.file_name, source.image, frozen_labels, labels)
                )

    def write_comparison(self, step: Step) -> None:
        if self.options.baseline:
            self.frozen_threshold.update_state(step.frozen_outputs)
            self.comparison.write_batch(self._compared_images, step.counts, step.seconds, step.frozen_seconds)

    def _write_ranking(self, writer: PredictionWriter, sample: AdaptationSample, threshold: float | None) -> Detections:
        """Writes the sample's predictions, and returns its labels: one normalized box for each confident object."""
        labels = self.adapter.select_labels(sample, threshold, self.options.nms_iou)
        instances = sample.pred_instances
        writer.write(sample.img_id, Detections(instances.bboxes, instances.labels, instances.scores))
        if len(instances) >= self.adapter.detector.max_detections:  # The cap must not drop a confident object.
            rest = labels[labels.scores <= instances.scores.min()].to_pixels(*sample.ori_shape)
            is_written = torch.isclose(rest.boxes[:, None], instances.bboxes, atol=1).all(2).any(1)
            writer.write(sample.img_id, rest[~is_written])
        return labels

    def _write_image(self, sample: AdaptationSample, labels: Detections) -> None:
        height, width = sample.ori_shape
        frame = dict(video=sample.video_name, frame_index=sample.frame_index, time=sample.time)
        self.images.write(id=sample.img_id, file_name=sample.file_name, height=height, width=width, **frame)
        if self.yolo_labels:
            self.yolo_labels.write(sample.stem, labels)
        for exporter in self.exporters.values():
            boxes, path = labels.to_pixels(height, width).boxes.numpy(), sample.img_path and Path(sample.img_path)
            exporter.write(sample.img_id, sample.stem, sample.original_image, boxes, labels.labels.numpy(), path)
        if not self.options.pictures:
            return
        picture = draw_detections(sample.image, labels, self.class_names)
        if sample.video_stem is None:
            save_image(picture, self.directory / 'annotated' / f'{sample.stem}.jpg')
        else:
            self._get_video_writer(sample.video_stem).write(np.array(picture), sample.time, sample.duration)

    def _get_video_writer(self, stem: str) -> VideoWriter:
        name = 'annotated.mp4' if self.is_single_video else f'annotated/{stem}.mp4'
        if self.video is None or name != self.video_name:
            if self.video:
                self.video.close()
            self.video, self.video_name = VideoWriter(self.directory / name), name
        return self.video
