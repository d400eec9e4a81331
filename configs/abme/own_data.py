# Every field of editing, with its default. docs/editing.md explains them.
_base_ = ['../_base_/runtime.py']

# learn
shots = None
unlabelled = None  # more images of the task, which are learned with the settings of fit.py
finetuned = None
other_layers = None
finetune = dict()  # overrides `finetune_defaults` and the detector file's `finetune`
color_operations = [[dict(type=name, min_mag=0.7, max_mag=1.3)] for name in ('Color', 'Contrast', 'Brightness')]
augmentation = [dict(type='RandomFlip', prob=0.5), dict(type='RandAugment', aug_space=color_operations, aug_num=2)]
finetune_defaults = dict(
    layers=None,
    loss='detector',  # or 'quality-focal'
    lr=1e-4,
    lr_factors=dict(backbone=0.1),  # for weights with this in their name: Swin's and BERT's
    full_lr_images=dict(),  # also by name: with fewer images than this, the learning rate is scaled down
    schedule=None,  # one of MMEngine's parameter schedulers, which runs over all the steps
    warmup_steps=0,
    weight_decay=1e-4,
    max_grad_norm=0.1,
    batch_size=2,
    epochs=15,
    min_steps=30,
    steps=None,
    ewc=0.0,
    shrinkage=2.0,
    zoom=(0.75, 1.4),
    mosaic=0.5,
    min_statistics_views=20,
    view=[*augmentation, dict(type='ResizeView', short_side=(480, 800), long_side=1333)],
)

# merge
solver = None  # auto, or the solver of a total
ridge = None
retain = None  # by default a few bundled photos
retain_classes = None  # by default COCO's class names
max_retained = 64
retention = 1.0
overwrite = False

# benchmark
tasks = dict()
old_data = dict(path='data/coco/annotations/instances_val2017.json')
benchmark_shots = [1, 5, 10, 30, 50]
solvers = ['auto', 'abme']
baselines = []  # sequential, ewc, adam-nscl or sd-lora; with a solver stacked on it, as in ewc+abme
orders = 2  # task orders for each baseline
continual = dict(  # docs/baselines.md explains them
    ewc=dict(strength=1e5),
    adam_nscl=dict(eigenvalue_ratio=10.0, floor=1e-4),
    sd_lora=dict(rank=10, magnitude=0.8, lr_factor=10.0),
)
