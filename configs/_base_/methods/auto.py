# Ours: takes no gradient, and has one setting for all streams. docs/auto.md describes the components.
tuned_as = 'auto'
model = dict(
    batch_size=2,
    correction=dict(type='InputCorrection', margin=0.02, certainty=1.64, window=32, recheck_interval=8, purity=3.0),
    clustering=dict(type='BoxClustering'),
    tiling=dict(type='AdaptiveTiling', max_passes=2.5),
    containment=dict(type='ContainmentSuppression'),
    rescoring=dict(type='NeighborRescoring'),
    normalization=dict(type='PeakNormalization'),
)
