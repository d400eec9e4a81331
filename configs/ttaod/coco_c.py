# COCO-C: val2017 under the 15 corruptions at severity 5.
_base_ = ['../_base_/runtime.py']

data = dict(path='data/coco/annotations/instances_val2017.json')
corruption = 'all'

method = 'ttaod'
method_settings = dict(ttaod=dict(enhancement=dict(alpha=1.0, beta=5.0)))

# Published figures, from Table 2 of the TTAOD-F paper: the 15 corruptions, then the mean.
paper_rows = {
    'frozen': (13.7, 16.0, 15.0, 16.8, 7.5, 13.6, 6.7, 27.5, 32.5, 44.2, 44.1, 21.9, 22.5, 5.3, 21.1, 20.6),
    'mean-teacher': (18.6, 20.8, 20.4, 18.4, 11.0, 16.6, 7.6, 30.9, 34.6, 45.3, 44.8, 28.8, 25.8, 12.3, 25.7, 24.1),
    'ttaod': (20.2, 22.0, 21.4, 17.8, 14.5, 16.9, 7.9, 31.1, 34.7, 45.1, 44.9, 30.6, 29.9, 23.6, 29.2, 26.0),
}
# The same table's Faster R-CNN R50, for which the paper starts from SoftTeacher's weights.
faster_rcnn_rows = {
    'frozen': (8.2, 10.0, 9.1, 12.9, 4.7, 9.1, 4.9, 19.8, 24.0, 38.9, 38.4, 22.9, 16.5, 6.2, 13.2, 15.9),
    'bn': (1.4, 1.8, 1.5, 1.7, 0.8, 1.8, 2.0, 5.8, 8.3, 13.6, 15.2, 3.4, 7.3, 2.2, 3.1, 4.7),
    'tent': (1.5, 1.7, 1.6, 0.5, 0.5, 1.6, 0.8, 5.4, 6.4, 9.7, 8.5, 5.6, 5.0, 2.4, 2.2, 3.6),
    't3a': (4.6, 5.8, 5.2, 8.3, 3.1, 5.8, 3.5, 13.8, 17.2, 28.9, 28.8, 15.9, 11.3, 4.1, 9.0, 11.0),
    'shot': (11.0, 13.0, 12.1, 14.7, 7.2, 11.0, 6.4, 22.0, 26.7, 41.5, 40.9, 26.6, 19.7, 9.7, 16.4, 18.6),
    'mean-teacher': (12.3, 12.6, 13.6, 14.4, 8.7, 11.9, 5.9, 25.1, 27.0, 38.5, 37.8, 28.7, 21.2, 1.5, 19.3, 18.6),
    'stfar': (14.8, 17.6, 16.7, 15.1, 13.4, 14.1, 7.5, 26.5, 27.2, 38.5, 38.4, 29.2, 26.3, 18.5, 22.4, 21.7),
    'cttaod': (14.9, 17.0, 15.9, 14.1, 12.4, 13.7, 7.7, 25.5, 27.6, 39.4, 38.8, 29.3, 27.7, 26.3, 24.8, 22.3),
    'cttaod-skip': (14.3, 16.2, 15.3, 14.2, 11.9, 13.2, 7.3, 24.0, 26.9, 39.0, 38.9, 28.3, 26.2, 25.4, 23.7, 21.7),
}
published = dict(
    detectors=['mm-gdino-t'],
    images=5000,
    metric='mAP',
    rows=paper_rows,
    other_weights={'faster-rcnn-r50': faster_rcnn_rows},
)
