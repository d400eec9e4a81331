"""Reads and merges config files, and those of methods and detectors by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict

from .errors import require, require_choice
from .paths import CONFIG_ROOT


def read_config(path: str | Path, **options: Any) -> Config:
    """A config by its path, or a shipped one by its name, such as ``ttaod/pascal_c.py``."""
    shipped = CONFIG_ROOT / str(path).removeprefix('mmdet_ttaod::').removeprefix('configs/')
    file = Path(path) if Path(path).is_file() else shipped
    names = ', '.join(sorted(item.relative_to(CONFIG_ROOT).as_posix() for item in CONFIG_ROOT.glob('[!_]*/*.py')))
    require(file.is_file(), f'There is no config {path}. The shipped ones are {names}.')
    return Config.fromfile(str(file), **options)


def list_shipped_files(kind: str) -> dict[str, Path]:
    """The files of the shipped detectors or methods, by name. `kind` is 'detector' or 'method'."""
    return {file.stem: file for file in sorted((CONFIG_ROOT / '_base_' / f'{kind}s').glob('*.py'))}


def read_named_config(kind: str, name: str, **options: Any) -> Config:
    """The file of a detector or a method: a shipped one by name, or the user's own by path."""
    if not name.endswith('.py'):
        require_choice(kind, name, list_shipped_files(kind))
    return read_config(list_shipped_files(kind).get(name, name), **options)


def merge_configs(*layers: Mapping[str, Any]) -> ConfigDict:
    """Later layers win. None switches a value off, and a dict with another `type` replaces the one before it."""
    result = ConfigDict()
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict):
                base = result.get(key)
                inherits = isinstance(base, dict) and value.get('type', base.get('type')) == base.get('type')
                value = merge_configs(base if inherits and not value.get('_delete_') else {}, value)
            if key != '_delete_':
                result[key] = value
    return result


def resolve_method(name: str, *method_settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """The components of a method, and its batch size.

    Args:
        name: A shipped method, or the path of a method file, which may also define component classes.
        method_settings: For each method name, the settings of a benchmark or a detector. A file that inherits a
            shipped method takes that method's settings, except where the file itself changes a value.
        overrides: Applied last.
    """
    method = read_named_config('method', name, lazy_import=False)
    require('model' in method, f'The method file {name} does not define `model`, the dict of its components.')

    def get_settings(method_name: str) -> list[dict[str, Any]]:
        # Settings adjust the components that the method has, and bring back none that it leaves out.
        layers = [settings.get(method_name, {}) for settings in method_settings]
        return [{key: value for key, value in layer.items() if method.model.get(key, True)} for layer in layers]

    layers = [method.model]
    if (base_name := method.get('tuned_as', Path(name).stem)) != Path(name).stem or name.endswith('.py'):
        base = read_named_config('method', base_name).model if base_name in list_shipped_files('method') else {}
        layers += [*get_settings(base_name), _subtract_config(method.model, base) if base else {}]
    if not name.endswith('.py') or base_name != Path(name).stem:
        layers += get_settings(Path(name).stem)
    return merge_configs(*layers, overrides)


def _subtract_config(config: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `config` that differ from those of `base`."""
    changes = {key: value for key, value in config.items() if key not in base or base[key] != value}
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and value.get('type') == base[key].get('type'):
            changes[key] = _subtract_config(value, base[key])
    return changes
