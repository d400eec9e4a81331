"""Detector wrappers: one interface over open-vocabulary families and stock mmdet models."""

from .base import BaseDetectorWrapper, SupportsEditing, SupportsPrompts
from .builder import build_detector, convert_stock_config
from .detr import DETRDetector
from .glip import GLIPDetector
from .grounding_dino import GroundingDINODetector
from .owlvit import OwlViTDetector
from .stock import StockDetector

__all__ = [
    'BaseDetectorWrapper',
    'DETRDetector',
    'GLIPDetector',
    'GroundingDINODetector',
    'OwlViTDetector',
    'StockDetector',
    'SupportsEditing',
    'SupportsPrompts',
    'build_detector',
    'convert_stock_config',
]
