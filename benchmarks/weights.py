"""Writes full-size stock mmdet checkpoints for timing.

BERT has its trained weights. All other weights are random.

    python benchmarks/weights.py mm-gdino-t
"""

import sys
from pathlib import Path

import torch

from mmdet_ttaod import config_path

CHECKPOINT_DIRECTORY = Path(torch.hub.get_dir(), 'checkpoints', 'mmdet_ttaod_benchmarks')


def build_stock_model(name: str) -> torch.nn.Module:
    import stock
    from mmengine import Config

    detector = Config.fromfile(config_path(f'_base_/detectors/{name}.py')).detector
    return stock.build_model(detector.architecture, detector.overrides)


def get_checkpoint(name: str = 'mm-gdino-t') -> Path:
    path = CHECKPOINT_DIRECTORY / f'{name}.pth'
    if not path.exists():
        import stock

        from mmdet_ttaod.utils.storage import write_atomically

        model = build_stock_model(name)
        stock.randomize_weights(model, skip=('language_model',))
        if name == 'mm-gdino-t':
            _calibrate_scores(model)
        with write_atomically(path) as temporary_path:
            torch.save(dict(state_dict=model.state_dict()), temporary_path)
    return path


@torch.no_grad()
def _calibrate_scores(model: torch.nn.Module) -> None:
    """Sets the score bias so that a photo has about five boxes above the paper's threshold of 0.3."""
    import stock
    from mmdet.evaluation.functional import voc_classes
    from skimage import data

    model.decoder.norm.bias.zero_()
    image = torch.from_numpy(data.coffee()).permute(2, 0, 1)
    fifth_score = model.predict(*stock.prepare_batch(model, [image], voc_classes()))[0].pred_instances.scores[4]
    for branch in model.bbox_head.cls_branches:
        branch.bias += torch.logit(torch.tensor(0.3)) - torch.logit(fifth_score)


if __name__ == '__main__':
    print(get_checkpoint(*sys.argv[1:]))
