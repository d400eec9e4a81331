"""The data set of a scored run, from one of our readers or from any mmdet data set."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import DATASETS
from mmengine import load
from mmengine.dataset import BaseDataset, Compose
from torch import Tensor

from ..structures.samples import copy_sample, limit_image_size, pack_image
from ..utils.errors import InputError, require
from .labelled import LabelledSet
from .transforms.loading import LoadImage

DataInfo = dict[str, Any]


class ScoredDataset(BaseDataset):
    """`load_sample` gives an image without its labels, and `get_data_info` gives the labels to the metrics.

    Args:
        data_list: mmdet's data info of each image, with `instances` whose `bbox` is (x1, y1, x2, y2) in pixels.
        metainfo: `classes` names the labels in order.
        category_ids: The annotations' own id of each label.
        digest: A hash of the classes, image names and boxes.
        pipeline: An mmdet test pipeline whose first transform loads `img`. Without one, images are read by `LoadImage`
            and resized by the detector's own view.
    """

    def __init__(
        self,
        data_list: list[DataInfo],
        metainfo: Mapping[str, Any],
        category_ids: Sequence[int],
        digest: str,
        pipeline: Sequence[Any] | None = None,
    ) -> None:
        transforms = list(pipeline or [LoadImage()])
        super().__init__(data_prefix={}, pipeline=transforms, test_mode=True, serialize_data=False, lazy_init=True)
        self.data_list, self._metainfo = data_list, dict(metainfo)
        self.category_ids, self.digest = list(category_ids), digest
        self.full_init()

    def load_data_list(self) -> list[DataInfo]:
        return self.data_list

    def get_data_info(self, idx: int) -> DataInfo:
        """A shallow copy. The base class's deep copy would take seconds for each domain of COCO."""
        return dict(self.data_list[idx], sample_idx=idx)

    @classmethod
    def from_labelled_set(cls, data: LabelledSet, pipeline: Sequence[Any] | None = None) -> 'ScoredDataset':
        labels = {name: label for label, name in enumerate(data.categories)}
        data_list = [
            dict(
                img_id=image.id,
                img_path=str(image.file.path),
                upright=image.file.upright,
                height=image.height,
                width=image.width,
                instances=[
                    dict(bbox=[x, y, x + width, y + height], bbox_label=labels[name], ignore_flag=int(ignored))
                    for name, (x, y, width, height), ignored in image.boxes
                ],
            )
            for image in data.images
        ]
        return cls(data_list, dict(classes=tuple(labels)), list(data.categories.values()), data.digest, pipeline)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], limit: int | None = None) -> 'ScoredDataset':
        """Builds any registered data set, or a wrapper of one, and takes its first `limit` images."""
        dataset = inner = DATASETS.build({'_scope_': 'mmdet', **config})
        require(len(dataset), f'test_dataloader.dataset ({config["type"]}) has no images.')
        while not hasattr(inner, 'pipeline'):
            inner = inner.datasets[0] if hasattr(inner, 'datasets') else inner.dataset
        require(len(inner.pipeline.transforms) > 1, 'test_dataloader.dataset.pipeline must load and pack an image.')
        names = configured_names = tuple(dataset.metainfo.get('classes') or ())
        require(names, 'test_dataloader.dataset names no classes. Set its metainfo=dict(classes=[...]).')
        category_ids = getattr(inner, 'cat_ids', None) or range(1, len(names) + 1)
        if hasattr(inner, 'COCOAPI'):  # Its labels follow the annotation file's order, whatever `metainfo` says.
            categories = {category['id']: category['name'] for category in load(inner.ann_file, 'json')['categories']}
            names = tuple(categories[category_id] for category_id in category_ids)
        data_list = [{'img_id': index, **dataset.get_data_info(index)} for index in range(len(dataset))[:limit]]
        content = [(info['img_id'], Path(info['img_path']).stem, info.get('instances')) for info in data_list]
        digest = hashlib.sha256(repr((names, content)).encode()).hexdigest()[:16]
        metainfo = dict(dataset.metainfo, classes=names, configured_classes=configured_names)
        return cls(data_list, metainfo, category_ids, digest, inner.pipeline.transforms)

    def map_image_paths(self, map_paths: Callable[[list[Path]], Sequence[Path]]) -> 'ScoredDataset':
        """A data set with the same labels, whose images are read from the files that `map_paths` returns."""
        data_list = [self.get_data_info(index) for index in range(len(self))]
        for info, path in zip(data_list, map_paths([Path(info['img_path']) for info in data_list]), strict=True):
            info['img_path'] = str(path)
        return ScoredDataset(data_list, self.metainfo, self.category_ids, self.digest, self.pipeline.transforms)

    def load_sample(
        self, index: int, corruption: Callable[[DataInfo], DataInfo], view: Callable[[np.ndarray], Tensor]
    ) -> dict[str, Any]:
        """Loads an image, applies `corruption` and runs the rest of the pipeline, or else `view`.

        Returns:
            (3, H, W) BGR `inputs`, and `data_samples`: an `AdaptationSample` without ground truth.
        """
        info: DataInfo = dict(self.get_data_info(index), instances=[])
        loader, *transforms = self.pipeline.transforms
        try:
            results = loader(info)
        except (OSError, AssertionError) as error:  # as mmcv's loader reports a missing or broken file
            raise InputError(f'Cannot read the image {info["img_path"]}: {error}') from error
        require('img' in (results or ()), f'The first transform of the pipeline, {loader}, must load the image.')
        results = corruption(results)
        image = np.ascontiguousarray(results['img'][..., ::-1], np.uint8)
        if not transforms:
            return pack_image(image, view, img_id=info['img_id'], img_path=info['img_path'])
        packed = Compose(transforms)(results)
        sample = copy_sample(packed['data_samples'])
        sample.set_metainfo({key: info[key] for key in ('img_id', 'img_path')})
        sample.original_image, sample.image = image, limit_image_size(image)
        return dict(inputs=packed['inputs'], data_samples=sample)
