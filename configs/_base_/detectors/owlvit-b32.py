# OWL-ViT B/32.
detector = dict(
    type='OwlViTDetector',
    name='owlvit-b32',
    pretrained='google/owlvit-base-patch32',
    resize=dict(type='ResizeView', short_side=768, resample='bicubic'),
    mean=[122.7709, 116.746, 104.0937],
    std=[68.5005, 66.6322, 70.3232],
    max_detections=100,
    show_above=0.1,
    recompute_above=10_000_000,
)

# Its scores are lower than Grounding DINO's, it repeats boxes, and its input is a square of at most 768.
color_operations = [
    dict(type=name, min_mag=0.6, max_mag=1.4) for name in ('Color', 'Contrast', 'Brightness', 'Sharpness')
]
self_training = dict(
    teacher=dict(start_weight=10),
    pseudo_labels=dict(threshold=0.15, nms_iou=0.5, weak_view=None),
    objective=dict(
        keep_unlabelled=False,
        strong_view=[
            dict(type='RandAugment', aug_space=[[operation] for operation in color_operations], aug_num=1),
            dict(type='RandomFlip', prob=0.5),
            dict(type='ResizeView', short_side=576, resample='bicubic'),
            dict(type='RandomErasing', n_patches=(1, 4), ratio=(0, 0.2)),
        ],
    ),
)
method_settings = {
    'mean-teacher': dict(self_training, weights=dict(lr=2e-6)),
    'ttaod': dict(
        self_training,
        text_prompts=dict(lr=1e-4),
        visual_prompts=dict(lr=0.02),
        memory=dict(encoder=dict(pretrained='facebook/dinov2-small', size=112, center_crop=False)),
        enhancement=dict(alpha=1.0, threshold=0.15, max_boxes=20),
    ),
}

# The text encoder's last FFN moves each class's embedding on its own, so tasks hardly collide there.
# The image encoder's first four are left alone: edits there do most of the harm to other images.
finetune = dict(
    layers=r'vision_model\.encoder\.layers\.(?![0-3]\.)|text_model\.encoder\.layers\.11',
    loss='quality-focal',
    lr=1.5e-4,
    lr_factors=dict(text_model=4 / 3),
    schedule=dict(type='CosineAnnealingLR', eta_min=0),
    warmup_steps=5,
    batch_size=1,
    epochs=3,
    min_steps=80,
    view=[
        dict(type='RandomFlip', prob=0.5),
        dict(type='RandAugment', aug_space=[[operation] for operation in color_operations[:3]], aug_num=1),
        dict(type='ResizeView', short_side=768, resample='bicubic'),
    ],
)
