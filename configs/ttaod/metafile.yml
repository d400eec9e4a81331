Collections:
  - Name: TTAOD-F
    README: docs/methods.md
    Paper:
      Title: Test-Time Adaptive Object Detection with Foundation Model
      URL: https://arxiv.org/abs/2510.25175

# Measured results only.
Models:
  - Name: owlvit-b32_frozen_coco-c
    In Collection: TTAOD-F
    Config: configs/ttaod/coco_c.py
    Metadata:
      Flags: --detector owlvit-b32 --method frozen --corruption contrast --precision fp32
    Results:
      - Task: Object Detection
        Dataset: 500 images of COCO val2017, contrast at severity 5
        Metrics:
          box AP: 9.3
  - Name: owlvit-b32_ttaod_coco-c
    In Collection: TTAOD-F
    Config: configs/ttaod/coco_c.py
    Metadata:
      Flags: --detector owlvit-b32 --method ttaod --corruption contrast --precision fp32
    Results:
      - Task: Object Detection
        Dataset: 500 images of COCO val2017, contrast at severity 5
        Metrics:
          box AP: 10.4
