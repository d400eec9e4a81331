# TTAOD-F, learning from one batch in ten once the stream has settled.
_base_ = ['ttaod.py']

model = dict(skipping=dict(type='ConfidenceSkipping', first_batches=50, interval=10, tolerance=0.25))
