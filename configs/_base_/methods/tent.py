# Entropy minimisation on the normalisation layers. With no momentum, the teacher is the student.
tuned_as = 'tent'
model = dict(
    batch_size=4,
    weights=dict(type='DetectorWeights', lr=1e-4, normalisation_only=True),
    teacher=dict(type='MeanTeacher', momentum=0.0, weight_decay=0.0),
    objective=dict(type='EntropyMinimisation', batch_statistics=True),
)
