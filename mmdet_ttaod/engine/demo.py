"""The demo's data: views of the photos that scikit-image ships, labelled by the frozen detector."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import MODELS, RUNNERS
from mmengine import Config
from PIL import Image

from ..datasets.photos import load_bundled_photos
from ..datasets.vocabulary import Vocabulary
from ..evaluation.coco_results import to_box_table
from ..structures.samples import pack_image
from ..utils.progress import Progress
from ..utils.storage import check_overwritable, write_atomically, write_json
from .config import resolve_frozen_config
from .hooks.pictures import EXAMPLES
from .loading import collate_samples
from .runner import AdaptationRunner


@RUNNERS.register_module()
class DemoRunner(AdaptationRunner):
    def __init__(self, cfg: Config) -> None:
        cfg.work_dir = str(self.resolve_work_dir(cfg))
        if cfg.data.path:
            cfg.note = None
        else:
            cfg.data.path = str(Path(cfg.work_dir, 'photos', 'model_labelled.json'))
            if not Path(cfg.data.path).exists():
                _write_labelled_photos(cfg, Path(cfg.data.path))
        super().__init__(cfg)

    def print_results(self, results: dict[str, Any]) -> None:
        super().print_results(results)
        print('Picture:', self.directory.path / self.domains[0].directory / EXAMPLES)


def _crop_photos(count: int) -> list[np.ndarray]:
    """Cycles through the photos with a random crop each time, and mirrors every second one."""
    photos, generator, views = load_bundled_photos(), np.random.default_rng(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        top, bottom, left, right = (generator.uniform(0, 0.08, 4) * np.repeat(photo.shape[:2], 2)).astype(int)
        view = photo[top : photo.shape[0] - bottom, left : photo.shape[1] - right]
        views.append(np.ascontiguousarray(view[:, ::-1] if index % 2 else view))
    return views


def _write_labelled_photos(cfg: Config, path: Path) -> None:
    adapter = MODELS.build(resolve_frozen_config(cfg))
    class_names = cfg.data.classes or adapter.detector.class_names or cfg.photos.classes
    adapter.reset_state(Vocabulary.from_names(class_names))
    path.parent.mkdir(parents=True, exist_ok=True)
    views, images, rows = _crop_photos(min(cfg.photos.count, cfg.limit or cfg.photos.count)), [], []
    with Progress('labelling the clean photos', len(views)) as progress:
        for number, view in enumerate(views, 1):
            file, encoded = path.parent / f'{number:03d}.png', BytesIO()
            Image.fromarray(view).save(encoded, 'PNG', compress_level=1)
            check_overwritable(file, lambda file: file.read_bytes() == encoded.getvalue(), '--work-dir')  # noqa: B023
            with write_atomically(file) as scratch:
                scratch.write_bytes(encoded.getvalue())
            images.append(dict(id=number, file_name=file.name))
            (sample,) = adapter.predict_frozen(collate_samples([pack_image(view, adapter.test_view)]))
            labels = adapter.select_labels(sample, cfg.photos.threshold).to_pixels(*view.shape[:2])
            rows += to_box_table(number, labels.boxes, labels.scores, labels.labels).tolist()
            progress.update(number)
    annotations = [
        dict(id=number, image_id=int(image), category_id=int(label), bbox=box, area=box[2] * box[3], iscrowd=0)
        for number, (image, *box, _, label) in enumerate(rows, 1)
    ]
    categories = [dict(id=label, name=name) for label, name in enumerate(adapter.vocabulary.names)]
    info = dict(description=f'Photos from scikit-image. Boxes are model-labelled, by {adapter.detector.name}.')
    write_json(path, dict(info=info, images=images, categories=categories, annotations=annotations))
