# ODinW-13, with shots drawn from its training sets.
_base_ = ['own_data.py', '../_base_/datasets/odinw13.py']

default_detector = 'gdino-b-coco'
finetune = dict(shrinkage=0, min_statistics_views=0)  # as in the paper
data = dict(path='data/odinw')
tasks = _base_.odinw
