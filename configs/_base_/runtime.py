# Every field of a run, with its default. docs/configs.md explains them.
custom_imports = dict(imports=['mmdet_ttaod'])
default_scope = 'mmdet'
runner_type = 'AdaptationRunner'

detector = None
default_detector = 'mm-gdino-t'
load_from = None
device = 'auto'
precision = 'auto'

method = 'auto'
method_settings = dict()  # a benchmark's settings for each method
source_images = None  # for the methods that align features to those of the source domain
model = dict()  # overrides any component of the method, or the detector

data = dict(path=None, images=None, split=None, classes=None, prompts=dict(), corrupted=None, voc_offset=0)
corruption = 'none'
severity = 5
corruption_jpeg_quality = None
protocol = 'reset'
limit = None
seed = 0
baseline = False
metric = 'mAP'
max_detections = None

work_dir = None
resume = False
launcher = 'none'
ranks = 'spread'
deterministic = False

test_cfg = dict(type='AdaptationLoop', snapshot_interval=30)
test_dataloader = dict(num_workers=None)  # by the number of cores
test_evaluator = dict()
default_hooks = dict(
    memory=dict(type='InstanceMemoryHook'),
    mean_teacher=dict(type='MeanTeacherStepHook'),
    visualization=dict(type='PictureHook'),
    progress=dict(type='StreamProgressHook'),
)
visualizer = dict(type='mmengine.Visualizer', vis_backends=[dict(type='LocalVisBackend')])
env_cfg = dict(mp_cfg=dict(), dist_cfg=dict(backend='nccl'))
