"""What people mean by the names of folders, files and columns."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from posixpath import basename

from fedglad.core.errors import InputError
from fedglad.data.source import Role, some

_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), Role.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"), Role.TEST),
}
_SECOND_CHOICES = {"trainval", "dev", "eval", "evaluation", "holdout", "heldout"}
_PICTURES = {"image", "images", "img", "imgs", "jpegimages"}
_STORES = _PICTURES | {"data", "dataset", "files", "input", "jpg", "jpeg", "png", "photos", "pictures", "set"}
_FOLDS = {"fold", "split", "cv", "run"}
_PIECES = _FOLDS | {"part", "batch", "shard", "chunk", "subset", "of"}
_SITES = {"site", "client", "hospital", "clinic", "centre", "center", "institution", "silo", "user", "domain"}
_COMPANIONS = {"mask", "masks", "seg", "segmentation", "segmentations", "superpixels", "gt", "truth"}
_COMPANIONS |= {"groundtruth", "label", "labels", "annotation", "annotations", "overlay", "overlays", "depth"}
_COMPANIONS |= {"thumb", "thumbs", "thumbnail", "thumbnails", "preview", "previews", "heatmap", "heatmaps"}
_UNLABELLED = {"unlabeled", "unlabelled", "unsorted", "unsupervised"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_JOINED = re.compile(r"\b(train|training|val|valid|validation|test|testing)(set|data|images|imgs|labels)\b")
_COMPANION_MARK = re.compile(
    rf"(?:^|[\W_])(?:{'|'.join(_COMPANIONS)})(?:[\W_]\d)?$|^(?:masks?|gt|thumb)[\W_]"
)
_PICTURE_MARK = re.compile(rf"[\W_](?:{'|'.join(_PICTURES)})$|^(?:{'|'.join(_PICTURES)})[\W_]")


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case and without numbers: "TrainingSet_2" and "trainingset" give training and set."""
    found = " ".join(_WORD.findall(unicodedata.normalize("NFKC", name))).lower()
    return tuple(_JOINED.sub(r"\1 \2", re.sub(r"\b(hold|held) out\b", r"\1out", found)).split())


def role_of(name: str) -> Role | None:
    """The split that a name mentions. One that mentions several, as train_val does, is the first of them."""
    return min((_SPLITS[word] for word in words(name) if word in _SPLITS), default=None)


def is_split(name: str) -> bool:
    """Whether a name says a split and nothing else, unlike "test tube"."""
    return role_of(name) is not None and _extra_words(name)[0] == 0


def splits_among(names: Iterable[str], where: object) -> dict[str, Role]:
    """The names that are splits. Of several, such as train and train_extra, only the plainest is one."""
    chosen: dict[str, Role] = {}
    names = list(names)
    for role in Role:
        candidates = sorted((name for name in names if role_of(name) == role), key=_extra_words)
        plainest = [name for name in candidates if _extra_words(name) == _extra_words(candidates[0])]
        if not are_numbered(plainest):
            raise InputError(
                f"In {where}, each of {some(plainest, 4)} could be the {role.name.lower()} split. "
                "Keep one under that name, or merge them."
            )
        chosen |= dict.fromkeys(plainest, role)
    return {name: chosen[name] for name in names if name in chosen}


def _extra_words(name: str) -> tuple[int, bool]:
    others = [word for word in _kind(name) if word not in _STORES | _PIECES]
    return len(others) - 1, not _SECOND_CHOICES.isdisjoint(others)


def _kind(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if len(word) > 1)


def are_numbered(names: Iterable[str]) -> bool:
    """Whether names differ only in a number or a letter."""
    return len(set(map(_kind, names))) <= 1


def are_pieces(names: Collection[str]) -> bool:
    """Whether folders merely store images: images, or part_1 and part_2, or fold_0 and fold_1."""
    return are_numbered(names) and not (_STORES | _PIECES).isdisjoint(_kind(next(iter(names)))[-1:])


def are_folds(names: Collection[str]) -> bool:
    return len(names) > 1 and all(not _FOLDS.isdisjoint(words(name)) for name in names)


def are_sites(names: Iterable[str]) -> bool:
    return all(not _SITES.isdisjoint(words(name)) for name in names)


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def says_images(name: str) -> bool:
    return name.lower() in _PICTURES


def says_companion(name: str) -> bool:
    """Whether a folder may hold masks, previews or other pictures that go with the examples."""
    return not _COMPANIONS.isdisjoint(words(name))


def says_unlabelled(name: str) -> bool:
    return not _UNLABELLED.isdisjoint(words(name))


def without_shard(name: str) -> str:
    """Hugging Face numbers a split's files, and may add a hash: train-00000-of-00002-1f0c9e."""
    return re.sub(r"-\d+-of-\d+.*", "", name)


def image_id(path: str) -> tuple[str, bool]:
    """What a file shows, and whether as a companion: 7.png and 7_img.png give 7, and so does 7_mask.png."""
    stem = basename(path).rpartition(".")[0].lower()
    stem, marks = _COMPANION_MARK.subn("", stem)
    return _PICTURE_MARK.sub("", stem), marks > 0
