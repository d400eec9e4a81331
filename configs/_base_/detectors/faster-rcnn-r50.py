# Faster R-CNN with ResNet-50 and FPN, the detector of the TTAOD-F paper's closed-set baselines.
# The default weights are mmdet's, trained on COCO for 12 epochs. They are not the paper's.
detector = dict(
    type='StockDetector',
    name='faster-rcnn-r50',
    architecture='faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    checkpoint='https://download.openmmlab.com/mmdetection/v2.0/faster_rcnn/faster_rcnn_r50_fpn_1x_coco/'
    'faster_rcnn_r50_fpn_1x_coco_20200130-047c8118.pth',
    class_names='coco',
    resize=dict(type='Resize', scale=(1333, 800), keep_ratio=True),
    show_above=0.5,
)

# As for DETR, softmax scores of 0.3 would make most false boxes pseudo-labels. This is STFAR's threshold.
method_settings = {'mean-teacher': dict(pseudo_labels=dict(threshold=0.7))}
