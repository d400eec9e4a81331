# STFAR: a mean teacher on the backbone, with its features aligned to those of --source-images.
_base_ = ['mean-teacher.py']

tuned_as = 'stfar'
model = dict(
    weights=dict(lr=1e-4, module='backbone'),
    teacher=dict(momentum=0.999, max_grad_norm=None, optimizer=dict(type='SGD', momentum=0.9)),
    pseudo_labels=dict(threshold=0.7),
    objective=dict(weight=4.0),
    alignment=dict(type='GaussianAlignment', source_images=None, weight=0.1, rate=1 / 64, threshold=0.7),
)
