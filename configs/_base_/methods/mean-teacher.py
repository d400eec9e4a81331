# Self-training of all the weights, the paper's baseline. The paper gives no learning rate for it.
color_operations = [
    'ColorTransform',
    'AutoContrast',
    'Equalize',
    'Sharpness',
    'Posterize',
    'Solarize',
    'Color',
    'Contrast',
    'Brightness',
]
tuned_as = 'mean-teacher'  # the key of `method_settings` for this file and for those that inherit it
model = dict(
    batch_size=4,
    weights=dict(type='DetectorWeights', lr=1e-5),
    teacher=dict(type='MeanTeacher', momentum=0.999, weight_decay=1e-4, max_grad_norm=0.1),
    pseudo_labels=dict(
        type='PseudoLabeller',
        threshold=0.3,
        weak_view=[dict(type='ResizeView', short_side=(480, 800), long_side=1333)],
    ),
    objective=dict(
        type='SelfTraining',
        strong_view=[
            dict(type='RandAugment', aug_space=[[dict(type=name)] for name in color_operations], aug_num=1),
            dict(type='ResizeView', short_side=(400, 1200), long_side=1333),
            dict(type='RandomErasing', n_patches=(1, 4), ratio=(0, 0.2)),
        ],
    ),
)
