# Pascal-C: VOC2007 test under the 15 corruptions at severity 5, scored by COCO's AP50.
_base_ = ['../_base_/runtime.py']

voc_classes = (
    'aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person '
    'pottedplant sheep sofa train tvmonitor'
)
# VOC counts pixels from 1. As in mmdet, voc_offset is subtracted from all four coordinates.
data = dict(path='data/VOCdevkit', voc_offset=1, known_classes=voc_classes.split())
corruption = 'all'
metric = 'AP50'

method = 'ttaod'
method_settings = dict(ttaod=dict(enhancement=dict(alpha=5.0, beta=5.0)))

# Published figures, from Table 1 of the TTAOD-F paper: the 15 corruptions, then the mean.
paper_rows = {
    'frozen': (31.8, 38.6, 35.7, 43.3, 20.1, 36.4, 33.1, 59.2, 64.8, 75.9, 75.7, 54.8, 42.1, 10.3, 49.7, 44.8),
    'mean-teacher': (42.7, 48.1, 46.6, 48.4, 30.0, 45.6, 37.1, 64.6, 67.1, 75.5, 75.8, 64.4, 49.3, 19.4, 58.3, 51.5),
    'ttaod': (46.9, 52.0, 51.9, 47.9, 38.6, 48.6, 39.4, 66.7, 68.6, 77.7, 77.8, 66.5, 54.2, 42.8, 63.7, 56.2),
}
# The same table's Faster R-CNN R50, which was trained on the source domain.
faster_rcnn_rows = {
    'frozen': (11.9, 16.0, 13.6, 16.7, 13.0, 18.4, 25.7, 38.2, 41.7, 64.2, 69.5, 23.8, 42.7, 26.0, 35.8, 30.5),
    'bn': (4.7, 6.8, 5.1, 7.4, 4.5, 9.8, 13.4, 19.1, 22.1, 35.3, 39.5, 20.6, 17.1, 9.1, 10.5, 15.0),
    'tent': (3.1, 4.0, 3.3, 2.6, 2.5, 5.3, 4.8, 12.8, 13.7, 19.0, 19.6, 9.9, 11.0, 8.8, 4.5, 8.3),
    't3a': (6.1, 8.4, 6.5, 11.0, 6.4, 10.1, 13.8, 16.8, 20.6, 32.7, 36.9, 12.5, 19.7, 13.2, 14.8, 15.3),
    'shot': (12.0, 19.9, 16.4, 18.9, 11.6, 19.7, 27.6, 42.5, 45.8, 67.5, 72.0, 31.7, 46.6, 33.1, 41.8, 33.8),
    'mean-teacher': (24.8, 29.0, 26.5, 21.7, 18.9, 24.8, 27.7, 46.1, 50.5, 67.8, 71.4, 37.3, 52.7, 39.7, 51.1, 39.3),
    'stfar': (29.8, 38.0, 34.9, 30.8, 31.5, 32.8, 29.3, 51.4, 53.1, 68.3, 71.4, 47.9, 58.4, 48.9, 50.8, 45.2),
}
published = dict(
    detectors=['mm-gdino-t'],
    images=4952,
    metric='AP50',
    rows=paper_rows,
    other_weights={'faster-rcnn-r50': faster_rcnn_rows},
)
