# GLIP-T, trained on Objects365, GoldG, CC3M and SBU. The architecture is the one with training losses.
detector = dict(
    type='GLIPDetector',
    name='glip-t',
    architecture='glip/glip_atss_swin-t_fpn_dyhead_16xb2_ms-2x_funtune_coco.py',
    checkpoint='https://download.openmmlab.com/mmdetection/v3.0/glip/glip_tiny_mmdet-c24ce662.pth',
    overrides=dict(
        language_model=dict(name='google-bert/bert-base-uncased'),
        bbox_head=dict(lang_model_name='google-bert/bert-base-uncased'),
    ),
    resize=dict(type='ResizeView', short_side=800, long_side=1333),
    mean=[103.53, 116.28, 123.675],
    std=[57.375, 57.12, 58.395],
    max_detections=100,
    show_above=0.5,
    recompute_above=1_000_000,
)

# Its scores are square roots, so the paper's 0.3 would let nearly every box through.
self_training = dict(pseudo_labels=dict(threshold=0.55))
method_settings = {'mean-teacher': self_training, 'ttaod': dict(self_training, enhancement=dict(threshold=0.55))}
