"""The location of the shipped configs."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_ROOT = _PACKAGE / '.mim' / 'configs' if (_PACKAGE / '.mim' / 'configs').is_dir() else _PACKAGE.parent / 'configs'


def config_path(name: str) -> str:
    """Returns the absolute path of a shipped config, such as ``'ttaod/pascal_c.py'``."""
    return str(CONFIG_ROOT / name)
