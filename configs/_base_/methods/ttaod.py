# TTAOD-F with the paper's settings: the mean teacher on prompts alone, and the instance memory.
_base_ = ['mean-teacher.py']

tuned_as = 'ttaod'
model = dict(
    weights=None,
    text_prompts=dict(type='TextPrompts', lr=0.02),
    visual_prompts=dict(type='VisualPrompts', lr=0.2, count=10, dropout=0.1, warm_start=True),
    memory=dict(
        type='InstanceMemory',
        capacity=20,
        encoder=dict(type='DINOv2Encoder', pretrained='facebook/dinov2-large', center_crop=True),
    ),
    enhancement=dict(type='MemoryEnhancement', alpha=1.0, beta=5.0, threshold=0.3),
    hallucination=dict(type='MemoryHallucination', max_instances=3, max_iou=0.2),
)
