"""Draws the pictures of a scored run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from PIL import Image

from ...models.components.memory.instance_memory import InstanceMemory
from ...utils.storage import check_overwritable, write_atomically
from ...visualization.drawing import draw_detections, make_contact_sheet, save_image
from ..scored_stream import ScoredStream

EXAMPLES, MEMORY, HALLUCINATED = REPORT_PICTURES = ('examples.jpg', 'memory.jpg', 'hallucinated.jpg')
_JPEG_COMMENT = b'mmdet_ttaod'  # marks the files in `test_out_dir` that a later run may replace
_EXAMPLE_HEIGHT, _CROP_SIDE, _MAX_CROP_CLASSES, _MAX_CROPS_PER_CLASS = 260, 72, 8, 10


@HOOKS.register_module()
class PictureHook(Hook):
    """Saves each domain's last images, the memory's crops and hallucinated samples for the report.

    Args:
        examples: How many images of each domain to show.
        test_out_dir: A directory that gets a picture of every image.
        mmdet_flags: `draw`, `show` and `wait_time`, which mmdet's `tools/test.py` sets. No window is opened.
    """

    priority = 'BELOW_NORMAL'

    def __init__(self, examples: int = 4, test_out_dir: str | None = None, **mmdet_flags: Any) -> None:
        self.example_count, self.show_directory = examples, test_out_dir

    def _get_picture_path(self, domain_directory: str, index: int, image_path: str) -> Path:
        return Path(self.show_directory or '', domain_directory, f'{index + 1:06d}_{Path(image_path).stem}.jpg')

    def before_test(self, runner: Any) -> None:
        for domain in runner.domains if self.show_directory else ():
            for index in range(len(domain.dataset)):
                path = self._get_picture_path(domain.directory, index, domain.dataset.get_data_info(index)['img_path'])
                check_overwritable(path, _has_own_comment, '--show-dir')

    def before_stream(self, runner: Any, stream: ScoredStream) -> None:
        # The last images of each domain, when most has been learned.
        self.example_indices = {
            domain.directory: stream.get_image_order(index)[::-1][: self.example_count].tolist()
            for index, domain in enumerate(stream.domains)
        }
        self.example_rows: dict[str, dict[str, list[Image.Image]]] = {name: {} for name in self.example_indices}
        self.hallucinated: list[Image.Image] = []

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        adapter, frozen_outputs = runner.model, runner.test_loop.step.frozen_outputs
        names, changed_domains = adapter.vocabulary.names, set()
        for index, (source, sample) in enumerate(zip(data_batch['data_samples'], outputs, strict=True)):
            if self.show_directory:
                labels = adapter.select_labels(sample)
                scale = torch.tensor(sample.input_extent / source.original_image.shape[:2]).flip(0).repeat(2)
                picture = draw_detections(source.image, replace(labels, boxes=labels.boxes * scale), names)
                with write_atomically(
                    self._get_picture_path(sample.domain, sample.sample_idx, source.img_path)
                ) as path:
                    picture.save(path, quality=88, comment=_JPEG_COMMENT)
            if sample.sample_idx in self.example_indices[sample.domain]:
                changed_domains.add(sample.domain)
                shown = {'Frozen': frozen_outputs[index]} if frozen_outputs else {}
                shown[f'Method: {Path(runner.cfg.method).stem}, on the inputs as it processed them'] = sample
                for caption, item in shown.items():
                    picture = draw_detections(item.image, adapter.select_labels(item), names, _EXAMPLE_HEIGHT)
                    self.example_rows[sample.domain].setdefault(caption, []).append(picture)
            if 'hallucination' in sample and len(self.hallucinated) < self.example_count:
                view, labels = sample.hallucination
                self.hallucinated.append(draw_detections(view.permute(1, 2, 0).numpy(), labels, names, _EXAMPLE_HEIGHT))
        for directory in changed_domains:
            sheet = make_contact_sheet(list(self.example_rows[directory].items()))
            save_image(sheet, Path(runner.work_dir, directory, EXAMPLES))

    def after_stream(self, runner: Any, stream: ScoredStream, results: Any) -> None:
        directory = Path(runner.work_dir, stream.domains[-1].directory)
        if self.hallucinated:
            sheet = make_contact_sheet([("Hallucinated samples, as the student's inputs", self.hallucinated)])
            save_image(sheet, directory / HALLUCINATED)
        memory = runner.model.find_component(InstanceMemory)
        if memory and memory.queues:
            largest = sorted(memory.queues.items(), key=lambda item: -len(item[1]))[:_MAX_CROP_CLASSES]
            rows = [
                (stream.vocabulary.names[label], [_resize_crop(item.crop) for item in queue[:_MAX_CROPS_PER_CLASS]])
                for label, queue in largest
            ]
            save_image(make_contact_sheet(rows), directory / MEMORY)


def _resize_crop(crop: torch.Tensor) -> Image.Image:
    return Image.fromarray(crop.numpy()).resize((_CROP_SIDE, _CROP_SIDE))


def _has_own_comment(path: Path) -> bool:
    with path.open('rb') as file:
        return _JPEG_COMMENT in file.read(256)
