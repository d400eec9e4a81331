# `ttaod fit`: distills a frozen teacher into the FFN output projections. docs/fit.md explains the fields.
_base_ = ['own_data.py']

method = 'auto'  # the teacher
model = dict(tiling=dict(max_passes=5))
max_images = 200
distillation = dict(
    lr=3e-5,
    schedule=None,
    lr_factors=dict(text_model=2 / 3),
    warmup_steps=0,
    batch_size=2,
    epochs=3,
    min_steps=40,
    max_steps=120,
    threshold_ratio=0.35,
    zoom=(0.66, 1.5),
    augmentation=_base_.augmentation,
)
