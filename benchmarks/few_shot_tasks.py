# The four tasks of docs/editing.md, for `ttaod abme benchmark`. Paths are relative to its --data.
_base_ = [__import__('mmdet_ttaod').config_path('abme/own_data.py')]

default_detector = 'owlvit-b32'
bccd_prompts = dict(RBC='red blood cell', WBC='white blood cell', Platelets='platelet')
tasks = dict(
    aquarium=dict(path='aquarium', train=dict(split='test'), test=dict(split='valid')),
    thermal=dict(path='thermal', train=dict(split='train'), test=dict(split='valid')),
    pothole=dict(path='pothole', train=dict(split='test'), test=dict(split='valid')),
    bccd=dict(path='bccd', prompts=bccd_prompts, train=dict(split='train'), test=dict(split='test')),
)
solvers = ['auto']
