"""Converts between the data samples of an mmdet pipeline and those that components work on."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmdet.models.utils import samplelist_boxtype2tensor
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ..datasets.vocabulary import Vocabulary
from ..structures.detections import Detections
from ..structures.samples import AdaptationSample, copy_sample, limit_image_size
from ..utils.errors import require


def read_vocabulary(model: Any, samples: Sequence[DetDataSample]) -> Vocabulary:
    """The classes under a stock runner: a closed-set detector's own, else the samples' `text`, else the data set's."""
    texts = {text if isinstance(text := sample.get('text') or (), str) else tuple(text) for sample in samples}
    require(len(texts) == 1, f'The samples of a batch must have one text; got {len(texts)}. Set batch_size=1.')
    dataset_names, own_names = getattr(model, 'dataset_meta', {}).get('classes') or (), model.detector.class_names
    if own_names and not model.detector.has_class_names and len(dataset_names) == len(own_names):
        own_names = dataset_names
    names = own_names or texts.pop() or dataset_names
    require(names, 'The samples have no text. Set return_classes=True in the data set, or pass a text prompt.')
    if isinstance(names, str):  # a caption, such as 'cat . traffic light .'
        names = [name for name in map(str.strip, names.split('.')) if name]
    prompts = convert_caption_prompts(samples[0].get('caption_prompt'), names)
    return _build_vocabulary(tuple(names), tuple(prompts.items()))


def convert_caption_prompts(caption_prompt: Mapping[str, Any] | None, names: Sequence[str]) -> dict[str, str]:
    """mmdet's `caption_prompt` as our prompts, in which braces mark the scored words."""
    return {
        name: f'{parts.get("prefix", "")} {{{parts.get("name", name)}}} {parts.get("suffix", "")}'
        for name, parts in (caption_prompt or {}).items()
        if name in names
    }


@lru_cache(maxsize=8)
def _build_vocabulary(names: tuple[str, ...], prompts: tuple[tuple[str, str], ...]) -> Vocabulary:
    return Vocabulary.from_names(names, dict(prompts), allow_commas=True)


def _get_input_extent(sample: DetDataSample, input_shape: Sequence[int]) -> np.ndarray:
    """The (height, width) that the input covers in the original image's pixels. Padding makes it the larger."""
    if 'scale_factor' not in sample:
        return np.array(sample.get('ori_shape', input_shape)[:2], float)
    return np.array(input_shape) / sample.scale_factor[1::-1]


def unpack_sample(inputs: Tensor, source: DetDataSample, device: torch.device, explore: bool) -> AdaptationSample:
    """A copy of `source` without ground truth, and with the pixel fields for its (3, H, W) BGR `inputs`."""
    sample = copy_sample(source)
    sample.inputs, sample.explore = inputs.to(device, non_blocking=True).flip(0), explore
    sample.input_extent = _get_input_extent(source, inputs.shape[1:])
    if 'original_image' not in sample or not np.allclose(sample.input_extent, sample.original_image.shape[:2], 0.01):
        # The input itself stands in, so that normalized boxes are the same in both.
        sample.original_image = inputs.flip(0).permute(1, 2, 0).clamp(0, 255).byte().contiguous().cpu().numpy()
        sample.pop('image', None)
    if 'image' not in sample:
        sample.image = limit_image_size(sample.original_image)
    return sample


def set_predictions(
    sample: AdaptationSample,
    detections: Detections,
    class_names: Sequence[str],
    source: DetDataSample,
    box_end_offset: int,
) -> None:
    """Sets `pred_instances` from normalized detections, and restores the ground truth of `source` for the metrics."""
    detections = detections.to('cpu').to_pixels(*sample.input_extent.tolist())
    sample.pred_instances = InstanceData(
        bboxes=detections.boxes + torch.tensor([0, 0, box_end_offset, box_end_offset]),
        scores=detections.scores,
        labels=detections.labels,
        label_names=[class_names[label] for label in detections.labels.tolist()],
    )
    sample.set_metainfo({name: value for name, value in source.metainfo_items() if name not in sample})
    sample.set_data({name: value for name, value in source.items() if name not in sample})
    samplelist_boxtype2tensor([sample])  # as mmdet's data preprocessor does; its visualizer takes no box types
