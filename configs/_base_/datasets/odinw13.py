# ODinW-13 in mmdet's layout below data/odinw, with the class texts of mmdet's config for it.
# Braces enclose the words that are scored. The rest of a text is context.

odinw_directories = dict(
    AerialMaritimeDrone='AerialMaritimeDrone/large',
    Aquarium='Aquarium/Aquarium Combined.v2-raw-1024.coco',
    CottontailRabbits='CottontailRabbits',
    EgoHands='EgoHands/generic',
    NorthAmericaMushrooms='NorthAmericaMushrooms/North American Mushrooms.v1-416x416.coco',
    Packages='Packages/Raw',
    PascalVOC='PascalVOC',
    pistols='pistols/export',
    pothole='pothole',
    Raccoon='Raccoon/Raccoon.v2-raw.coco',
    ShellfishOpenImages='ShellfishOpenImages/raw',
    thermalDogsAndPeople='thermalDogsAndPeople',
    VehiclesOpenImages='VehiclesOpenImages/416x416',
)
odinw_prompts = dict(
    CottontailRabbits={'Cottontail-Rabbit': 'rabbit'},
    EgoHands={'hand': '{hand} of a person'},
    NorthAmericaMushrooms={'CoW': 'flat mushroom', 'chanterelle': 'yellow mushroom'},
    Packages={'package': 'there is a {package} on the porch'},
)
odinw = dict()
for _name, _directory in odinw_directories.items():
    # Pistols keeps all its splits in one directory.
    _train, _valid = ('train_', 'val_') if _name == 'pistols' else ('train/', 'valid/')
    odinw[_name] = dict(
        prompts=odinw_prompts.get(_name, dict()),
        train=dict(path=f'{_directory}/{_train}annotations_without_background.json'),
        test=dict(path=f'{_directory}/{_valid}annotations_without_background.json'),
    )
