"""Importing this module fills mmdet's registries, which import it on their first look-up."""

from ..models import adapter  # noqa: F401
from . import demo, runner  # noqa: F401
from .hooks import adaptation, pictures, progress  # noqa: F401
