# CTTAOD: adapters beside the backbone's blocks align mean features to those of --source-images.
tuned_as = 'cttaod'
model = dict(
    batch_size=4,
    adapters=dict(type='BottleneckAdapters', lr=1e-3, reduction=32),
    teacher=dict(
        type='MeanTeacher', momentum=0.0, weight_decay=0.0, max_grad_norm=5.0, optimizer=dict(type='SGD', momentum=0.9)
    ),
    alignment=dict(type='MeanAlignment', source_images=None, rate=1 / 128, threshold=0.7),
)
