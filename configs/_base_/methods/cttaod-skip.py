# CTTAOD, learning only while the stream's features are far from the source's or moving away.
_base_ = ['cttaod.py']

model = dict(skipping=dict(type='DistanceSkipping', source_ratio=2.2, average_ratio=1.05, momentum=0.99, interval=10))
