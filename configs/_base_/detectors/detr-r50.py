# DETR with ResNet-50, trained on COCO. A closed-set detector: its classes are COCO's 80.
detector = dict(
    type='DETRDetector',
    name='detr-r50',
    architecture='detr/detr_r50_8xb2-150e_coco.py',
    checkpoint='facebook/detr-resnet-50',
    class_names='coco',
    resize=dict(type='ResizeView', short_side=800, long_side=1333),
    bf16_modules=['backbone', 'encoder'],
    show_above=0.7,
)

# Its softmax scores are high for false boxes too, so 0.3 would pass most of them as pseudo-labels.
# It was trained with frozen BatchNorm statistics, and finds nothing with those of a small batch.
method_settings = {
    'mean-teacher': dict(pseudo_labels=dict(threshold=0.8)),
    'tent': dict(objective=dict(batch_statistics=False)),
}
