"""Combines a config with the files of its detector and its method."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict

from ..utils.config import list_shipped_files, merge_configs, read_config, read_named_config, resolve_method
from ..utils.errors import require, require_choice
from ..utils.merged_checkpoint import read_merged_metadata


def override_config(config: str | Config, fields: dict[str, Any]) -> Config:
    """A copy of the config with these fields set, by dotted name. A value of None is ignored."""
    cfg = deepcopy(config) if isinstance(config, Config) else read_config(config)
    for name, value in fields.items():
        require_choice('setting', name.split('.')[0], list(cfg))
        if value is not None:
            cfg.merge_from_dict({name: str(value) if isinstance(value, Path) else value})
    return cfg


def check_stored_detector_name(name: str, source: object) -> str:
    """A stored file may select a shipped detector, but never a config to execute."""
    is_shipped = name in list_shipped_files('detector')
    require(is_shipped, f'{source} belongs to the detector {name}. Name its config with --detector.')
    return name


def resolve_detector_name(cfg: Config) -> str:
    """The config's detector; if it names none, that of a merged checkpoint, or else the default."""
    if not cfg.detector and (metadata := read_merged_metadata(cfg.get('load_from'))):
        return check_stored_detector_name(metadata['detector'], cfg.load_from)
    return cfg.detector or cfg.default_detector


def read_detector_file(cfg: Config) -> Config:
    """The config of the run's detector. A stock mmdet config is converted to one."""
    file = read_named_config('detector', resolve_detector_name(cfg))
    if 'detector' in file:
        return file
    from ..models.detectors import convert_stock_config  # imports mmdet's models, which is slow

    return convert_stock_config(file)


def resolve_detector_config(cfg: Config) -> ConfigDict:
    run = dict(_scope_='mmdet', device=cfg.device, precision=cfg.precision, file=resolve_detector_name(cfg))
    checkpoint = dict(checkpoint=str(cfg.load_from)) if cfg.get('load_from') else {}
    detector = read_detector_file(cfg).detector
    if cfg.get('max_detections'):
        run['max_detections'] = max(cfg.max_detections, detector.get('max_detections', 0))
    return merge_configs(detector, run, cfg.model.get('detector', {}), checkpoint)


def resolve_frozen_config(cfg: Config) -> dict[str, Any]:
    return dict(type='Adapter', _scope_='mmdet', detector=resolve_detector_config(cfg))


def resolve_adapter_config(cfg: Config) -> ConfigDict:
    """The method's settings, then the benchmark's, then the detector's, then the config's own `model`."""
    method_settings = [file.get('method_settings', {}) for file in (cfg, read_detector_file(cfg))]
    components = resolve_method(cfg.method, *method_settings, overrides=cfg.model)
    for component in components.values():
        if isinstance(component, dict) and 'source_images' in component:
            component['source_images'] = component['source_images'] or cfg.get('source_images')
    return merge_configs(dict(type='Adapter', _scope_='mmdet'), components, dict(detector=resolve_detector_config(cfg)))
