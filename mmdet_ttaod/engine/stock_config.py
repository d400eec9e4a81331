"""Completes an mmdet config with the fields of an adaptation run."""

from mmengine import Config

from ..models.detectors import convert_stock_config
from ..utils.config import read_config

# mmdet's hooks of these names serve training, or log what `StreamProgressHook` already does.
_IGNORED_HOOKS = ('timer', 'logger', 'param_scheduler', 'checkpoint', 'sampler_seed', 'runtime_info')


def extend_stock_config(stock: Config) -> Config:
    """Returns our defaults with the detector, data set, metrics and visualizer of `stock`, and any field of ours in it.

    Its `model` is an `Adapter`, whose method, components and `custom_hooks` are kept, or a plain detector.
    """
    defaults = read_config('ttaod/own_data.py').to_dict()
    cfg = Config(defaults, filename=stock.filename, cfg_text=stock.text, format_python_code=False)
    shared_fields = defaults.keys() - {'model', 'test_cfg', 'default_hooks', 'env_cfg', 'visualizer'}
    cfg.merge_from_dict({key: stock[key] for key in shared_fields if stock.get(key) is not None})
    cfg.detector, cfg.visualizer = stock.filename, stock.get('visualizer') or cfg.visualizer
    cfg.test_cfg.update({key: value for key, value in (stock.get('test_cfg') or {}).items() if 'snapshot' in key})
    if stock.model.type == 'Adapter':
        cfg.model = {key: value for key, value in stock.model.items() if key not in ('type', 'method', '_scope_')}
        cfg.method = stock.get('method') or stock.model.get('method') or 'frozen'
        cfg.custom_hooks = stock.get('custom_hooks')
    cfg.model.detector = convert_stock_config(stock).detector
    for name, hook in (stock.get('default_hooks') or {}).items():
        if hook and name not in _IGNORED_HOOKS and (name != 'visualization' or hook.get('draw')):
            cfg.default_hooks[f'stock_{name}'] = hook
    return cfg
