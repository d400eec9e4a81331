"""Chooses and builds the wrapper for a detector config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS, MODELS
from mmengine import Config, ConfigDict, DefaultScope

from ...utils.errors import require
from .base import BaseDetectorWrapper
from .glip import GLIPDetector
from .grounding_dino import GroundingDINODetector
from .stock import StockDetector

_DEFAULT_RESIZE = dict(type='ResizeView', short_side=800, long_side=1333)


def build_detector(config: Mapping[str, Any] | BaseDetectorWrapper) -> BaseDetectorWrapper:
    """Returns the wrapper for `config`: a wrapper, a wrapper's config, or the `model` field of an mmdet config.

    In the last case the caller loads the weights with `load_weights` and moves the wrapper to its device. The
    wrapper then computes in fp32 and pads batches, as the unwrapped model does.
    """
    if isinstance(config, BaseDetectorWrapper):
        return config
    require(isinstance(config, Mapping) and 'type' in config, f'detector must be a config with a type; got {config!r}.')
    with DefaultScope.overwrite_default_scope('mmdet'):
        model_class = MODELS.get(config['type']) if isinstance(config['type'], str) else config['type']
        if not (isinstance(model_class, type) and issubclass(model_class, BaseDetectorWrapper)):
            config = dict(_create_wrapper_config(config), device='cpu', precision='fp32', pad_batches=True)
        return MODELS.build(dict(config))


def convert_stock_config(config: Config) -> Config:
    """Returns the detector file that is equivalent to an mmdet config. A detector file is returned unchanged."""
    if 'detector' in config:
        return config
    require('type' in config.get('model', {}), f'{config.filename} defines neither detector nor model.type.')
    model = config.model.detector if config.model.type == 'Adapter' else config.model
    detector = _create_wrapper_config(model) | dict(name=Path(config.filename).stem, checkpoint=config.get('load_from'))
    dataset = (config.get('test_dataloader') or config.get('val_dataloader') or {}).get('dataset') or {}
    while 'dataset' in dataset or 'datasets' in dataset:
        dataset = dataset.get('dataset') or dataset['datasets'][0]
    pipeline = dataset.get('pipeline') or config.get('test_pipeline')
    require(pipeline, f'{config.filename} has no test_dataloader.dataset.pipeline, which sets the input size.')
    transforms = [step for step in pipeline if not _get_type_name(step).startswith(('Load', 'Pack'))]
    has_resize = transforms and 'Resize' in _get_type_name(transforms[0])
    detector['resize'] = transforms.pop(0) if has_resize else dict(type='Resize', scale_factor=1.0)
    if transforms or detector['type'] == StockDetector.__name__:
        detector.update(type=StockDetector.__name__, transforms=transforms, class_names=_get_class_names(dataset))
    return Config(
        dict(detector=detector, **{key: config[key] for key in ('method_settings', 'finetune') if key in config})
    )


def _create_wrapper_config(model: Mapping[str, Any]) -> dict[str, Any]:
    wrapper_class = _select_wrapper_class(ConfigDict(model))
    return dict(type=wrapper_class.__name__, name=_get_type_name(model), model=model, resize=_DEFAULT_RESIZE)


def _select_wrapper_class(model: ConfigDict) -> type[BaseDetectorWrapper]:
    """Returns a fast wrapper only for the architectures that it reimplements."""
    parts = [model, *(model.get(name) or {} for name in ('backbone', 'neck', 'bbox_head', 'language_model'))]
    types, text = [_get_type_name(part) for part in parts], parts[-1]
    if types[1] != 'SwinTransformer' or types[-1] != 'BertModel':
        return StockDetector
    if model.backbone.get('use_abs_pos_embed') or text.get('num_layers_of_embedded', 1) != 1:
        return StockDetector
    is_rgb = model.get('data_preprocessor', {}).get('bgr_to_rgb')
    if types[::3] == ['GroundingDINO', 'GroundingDINOHead'] and types[2] == 'ChannelMapper' and is_rgb:
        return GroundingDINODetector if text.get('use_sub_sentence_represent') else StockDetector
    if types[::3] == ['GLIP', 'ATSSVLFusionHead'] and model.bbox_head.get('early_fuse') and not is_rgb:
        return GLIPDetector
    return StockDetector


def _get_type_name(config: Mapping[str, Any]) -> str:
    """Returns the `type` of `config` without its scope. In a pure-Python config, `type` is a class."""
    kind = config.get('type', '')
    return (kind if isinstance(kind, str) else kind.__name__).removeprefix('mmdet.')


def _get_class_names(dataset: Mapping[str, Any]) -> list[str] | None:
    """Returns the `classes` of a dataset config's metainfo, without reading any annotations."""
    dataset_class = DATASETS.get(_get_type_name(dataset)) if 'type' in dataset else None
    metainfo = {**getattr(dataset_class, 'METAINFO', {}), **(dataset.get('metainfo') or {})}
    names = metainfo.get('classes')
    return list(names) if isinstance(names, list | tuple) else None
