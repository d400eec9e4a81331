# ODinW-13: thirteen uncorrupted data sets, each with its own classes.
_base_ = ['../_base_/runtime.py', '../_base_/datasets/odinw13.py']

data = dict(path='data/odinw')
suite = {name: dict(path=member['test']['path'], prompts=member['prompts']) for name, member in _base_.odinw.items()}

method = 'ttaod'
method_settings = dict(
    ttaod=dict(visual_prompts=dict(count=5), memory=dict(capacity=3), enhancement=dict(alpha=1.0, beta=5.0))
)

# Published figures, from the TTAOD-F paper: the sets' sizes (Table 5) and the mean mAP (section 4.3).
published = dict(
    detectors=['mm-gdino-t'],
    images=dict(zip(suite, (15, 127, 19, 480, 5, 4, 3422, 297, 133, 29, 116, 41, 250), strict=True)),
    metric='mAP',
    rows={'frozen': (52.8,), 'mean-teacher': (53.1,), 'ttaod': (54.2,)},
)
