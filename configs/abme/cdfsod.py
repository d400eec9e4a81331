# CD-FSOD. The 1, 5 and 10 shots are the benchmark's own; other counts are drawn from its training sets.
_base_ = ['own_data.py']

default_detector = 'gdino-b-coco'
finetune = dict(shrinkage=0, min_statistics_views=0)  # as in the paper
data = dict(path='data/cdfsod')
# The steel set unpacks as NEU-DET or as NEUDET, by release. A path in braces takes the alternative that exists.
task_directories = {name: name for name in ('ArTaxOr', 'clipart1k', 'DIOR', 'FISH', 'NEUDET', 'UODD')}
task_directories['NEUDET'] = '{NEU-DET,NEUDET}'
tasks = {
    name: dict(
        train=dict(path=f'{directory}/annotations/train.json', images=f'{directory}/train'),
        test=dict(path=f'{directory}/annotations/test.json', images=f'{directory}/test'),
        shot_files={shots: f'{directory}/annotations/{shots}_shot.json' for shots in ('1', '5', '10')},
    )
    for name, directory in task_directories.items()
}

# Published figures, from Table 2 of the ABME paper: mean AP on the tasks, COCO AP, RR and AGR.
published = dict(
    detector='Grounding DINO',
    tasks=list(tasks),
    rows={
        '1': (21.7, 57.5, 96.3, 98.6),
        '5': (38.5, 57.0, 95.5, 97.2),
        '10': (41.0, 56.8, 95.1, 95.6),
        '30': (46.7, 55.1, 92.3, 95.5),
        '50': (48.0, 54.5, 91.3, 95.0),
    },
    baseline_rows={
        '1': {'ewc': (20.0, 57.6, 96.5, 90.9), 'sd-lora': (19.8, 52.5, 87.9, 90.0)},
        '5': {'adam-nscl': (29.1, 57.8, 96.8, 73.5)},
    },
)
