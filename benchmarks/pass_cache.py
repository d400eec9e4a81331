"""A component that keeps the detector's outputs for each view on disk, so that repeating an experiment is quick."""

import hashlib
from pathlib import Path

import torch
from mmdet.registry import MODELS

from mmdet_ttaod.models.components.base import AdaptationComponent, Batch, PredictFunction
from mmdet_ttaod.structures.detections import Queries
from mmdet_ttaod.utils.storage import write_atomically


@MODELS.register_module()
class PassCache(AdaptationComponent):
    """Valid only for methods that train nothing. Features are stored in fp16."""

    priority = 1000

    def __init__(self, directory: str) -> None:
        super().__init__()
        self.directory = directory

    def setup(self) -> None:
        if self.adapter.get_trainable_components():
            raise ValueError('PassCache cannot serve a method that trains prompts or weights.')

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        detector, outputs = self.adapter.detector, []
        precision = 'int8' if detector.precision == 'int8' else str(detector.dtype).removeprefix('torch.')
        for sample in batch:
            view = sample.inputs.cpu().contiguous()
            key = hashlib.sha1(view.numpy().tobytes() + repr((tuple(view.shape), detector.texts)).encode())
            path = Path(self.directory, f'{detector.fingerprint}-{precision}', f'{key.hexdigest()}.pt')
            if not path.exists():
                boxes, scores, features = predict_next([sample])[0]
                with write_atomically(path) as scratch:
                    torch.save((boxes.clone(), scores.clone(), features.half()), scratch)
            outputs.append(Queries(*(tensor.float() for tensor in torch.load(path, detector.device))))
        return outputs
