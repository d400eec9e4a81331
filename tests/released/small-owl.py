# The detector of the files in this directory. Its paths are relative, so use it from here or from a copy.
_base_ = [__import__('mmdet_ttaod').config_path('_base_/detectors/owlvit-b32.py')]

resize = dict(type='ResizeView', short_side=32, resample='bicubic')
detector = dict(name='small-owl', pretrained='./owl', resize=resize, max_detections=6)
training = dict(
    batch_size=2,
    teacher=dict(momentum=0.5),
    pseudo_labels=dict(threshold=0.3),
    objective=dict(strong_view=[resize]),
)
method_settings = {
    'mean-teacher': dict(training, weights=dict(lr=1e-3)),
    'tent': dict(batch_size=2, weights=dict(lr=1e-2)),
    'ttaod': dict(
        training,
        text_prompts=dict(lr=1e-2),
        visual_prompts=dict(dropout=0.0),
        memory=dict(capacity=2, encoder=dict(pretrained='./dinov2', size=28)),
        enhancement=dict(threshold=0.3),
        hallucination=None,
    ),
}
finetune = dict(layers=None, steps=3, lr=1e-2, view=[resize])
