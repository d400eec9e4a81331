# BN: the statistics of every BatchNorm layer follow the stream. docs/baselines.md describes the baselines.
tuned_as = 'bn'
model = dict(batch_size=4, batch_norm=dict(type='BatchNormAdaptation', prior_images=128))
