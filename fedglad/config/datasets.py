"""The named datasets. Each entry is a function `(DataSettings, Listener) -> Source`."""

from fedglad.core.registry import Registry

IMAGENET_SUBSETS = {
    "imagenet-imagenette": (0, 217, 482, 491, 497, 566, 569, 571, 574, 701),
    "imagenet-imagewoof": (193, 182, 258, 162, 155, 167, 159, 273, 207, 229),
    "imagenet-fruits": (953, 954, 949, 950, 951, 957, 952, 945, 943, 948),
    "imagenet-yellow": (309, 986, 954, 951, 987, 779, 599, 291, 72, 11),
    "imagenet-cats": (281, 282, 283, 284, 285, 291, 292, 290, 289, 287),
    "imagenet-birds": (84, 130, 88, 144, 145, 22, 96, 9, 100, 89),
    "imagenet-geo": (980, 970, 975, 974, 973, 977, 976, 978, 972, 979),
    "imagenet-food": (933, 934, 932, 963, 930, 928, 924, 959, 931, 927),
    "imagenet-mammals": (386, 387, 354, 340, 338, 104, 103, 279, 334, 366),
    "imagenet-marine": (148, 2, 397, 327, 33, 150, 107, 108, 119, 392),
    "imagenet-misc": (971, 719, 920, 506, 614, 486, 507, 873, 562, 940),
    "imagenet-a": (255, 376, 984, 364, 500, 986, 333, 576, 148, 135),
    "imagenet-b": (129, 916, 90, 275, 995, 874, 102, 259, 685, 139),
    "imagenet-c": (565, 94, 554, 535, 92, 392, 291, 136, 324, 11),
    "imagenet-d": (9, 258, 13, 262, 19, 339, 321, 24, 93, 322),
    "imagenet-e": (816, 96, 100, 145, 739, 713, 783, 76, 688, 326),
}
"""The classes of each subset, in label order, as places among the 1,000 sorted synsets."""

EMNIST_SPLITS = ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")

DATASETS = Registry(
    "dataset",
    {
        "CIFAR10": "fedglad.data.named.cifar:cifar10",
        "CIFAR100": "fedglad.data.named.cifar:cifar100",
        "MNIST": "fedglad.data.named.mnist:mnist",
        "FashionMNIST": "fedglad.data.named.mnist:fashion_mnist",
        **{f"EMNIST-{split}": "fedglad.data.named.emnist:emnist" for split in EMNIST_SPLITS},
        "SVHN": "fedglad.data.named.svhn:svhn",
        "CelebA": "fedglad.data.readers.celeba:celeba",
        "Imagenette": "fedglad.data.named.imagenet:imagenette",
        **dict.fromkeys(IMAGENET_SUBSETS, "fedglad.data.named.imagenet:subset"),
    },
    aliases={
        "CIFAR-10": "CIFAR10",
        "CIFAR-100": "CIFAR100",
        "Fashion-MNIST": "FashionMNIST",
        "EMNIST": "EMNIST-balanced",
    },
)
