"""Writes `unfinished/METHOD/`: a run that was interrupted in its second domain, with an unbroken run's predictions.

Run it from this directory with version 0.1 on the path.
"""

import shutil
from pathlib import Path
from unittest.mock import patch

from mmdet_ttaod.cli import main

ARGUMENTS = (
    'test ttaod/own_data.py --detector small-owl.py --data shapes/shapes.json --device cpu '
    '--precision fp32 --corruption brightness contrast '
    '--cfg-options test_cfg.snapshot_interval=0 test_dataloader.num_workers=0 default_hooks.visualization=None'
)


def write_unfinished_run(method):
    from mmdet_ttaod.adaptation.adapter import Adapter

    learn, calls, directory = Adapter.learn, [], Path('unfinished', method)

    def learn_or_interrupt(adapter):
        calls.append(adapter)
        if len(calls) == 4:  # Each domain has two batches.
            raise KeyboardInterrupt
        learn(adapter)

    main([*ARGUMENTS.split(), '--method', method, '--work-dir', 'finished'])
    with patch.object(Adapter, 'learn', learn_or_interrupt):
        main([*ARGUMENTS.split(), '--method', method, '--work-dir', str(directory)])
    shutil.copy('finished/contrast/predictions.json', directory / 'expected_predictions.json')
    for unused in ('finished', *directory.glob('2*')):
        shutil.rmtree(unused)
    (directory / '.lock').unlink(missing_ok=True)


if __name__ == '__main__':
    for method in ('auto', 'ttaod'):
        write_unfinished_run(method)
