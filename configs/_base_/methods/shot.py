# SHOT: information maximization and pseudo-labels, on the backbone. The optimizer's settings are STFAR's.
tuned_as = 'shot'
model = dict(
    batch_size=4,
    weights=dict(type='DetectorWeights', lr=1e-4, module='backbone'),
    teacher=dict(
        type='MeanTeacher', momentum=0.0, weight_decay=0.0, max_grad_norm=None, optimizer=dict(type='SGD', momentum=0.9)
    ),
    objective=dict(type='InformationMaximization', queries=20, threshold=0.9, weight=0.1),
)
