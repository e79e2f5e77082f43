"""What each data set is, and where it is published."""

from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase, digits

SAMPLE = "fashion-mnist-sample"
ARCHIVE = "gzip.zip"
IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


@dataclass(frozen=True)
class Entry:
    """One published data set."""

    title: str
    classes: tuple[str, ...]
    folder: str
    files: tuple[str, ...]  # training images, training labels, test images, test labels
    url: str  # a download's address is this followed by its name
    downloads: dict[str, str]  # name -> published md5; either `files` or the one ARCHIVE that holds them
    digests: tuple[str, ...] = ()  # SHA-256 of each of `files` after decompression, where known
    stored_digests: tuple[str, ...] = ()  # SHA-256 of each of `files` before decompression, where known
    transposed: bool = False
    first_label: int = 0


# SHA-256 of the archive's members as they are stored, in the order of IDX_FILES. They were taken from a mirror of the
# archive, not from NIST.
_EMNIST_MEMBERS = {
    "mnist": (
        "5f9942f441031c0f1f2e4d162059fd6e19ea808b34c328b6d16cab0ed24c78f2",
        "00c6d3c2342fdffb1711e0b5656cac4ce5862d2826399d383a9bac07d612e9f8",
        "b25640fa9e356c618132f5df347c95ef5bae6d9c2596be1de40f7e0ae1c3eac6",
        "bcc5385d38f083dba046f5f756e99b32f5ea7fad122c6243c71c2239873065ca",
    ),
    "letters": (
        "6288f418a917e007bf5fddb823a2dc7a5c6a35031401b93292a539cb12bd881f",
        "9759af91ea6bccdf07a6040fd085861f2ec88e37f7c3f5760f6feb57106fbe5c",
        "50f0e93d75b99b463e9760b8345866f22587fa2c2fba472730a5ba09c693412d",
        "924955c31fe7fd809b7303b5c0141282955f4b8390c74cdfd5d80435e0f4b4cb",
    ),
    "balanced": (
        "74295e75e4e9fa2c102147460ee7eb763653d5132d883a84fb88932bfb8d2db4",
        "b46d41e5156a0a8aaaa4d18979fdd1588850fa8571018acffd5d93b325a7d6ed",
        "117fc12b015e37ea98bfb2cbba3f77c3782c056cdbd219b87abfc8661d7135db",
        "a67cac948379b67270b9a4d0a01c8ec661598accf2f2b1964340b7c83cb175cd",
    ),
    "byclass": (
        "9e21987f03a6eb8b870187e785883ddad96947299587908f1a7ec2ca0f4be5f0",
        "f7ef403d48dc18a89dae0d83d11ee69cecb6e1c12c3a961d03712e495c02a8fa",
        "5ec835bd5d5b1a66378a132e727fef20fe994b3cc666899befcca5ac766f50cd",
        "501e305eeeacb093b162592d80e8a2632040872360fa6d85cfcb2200d91ca92a",
    ),
}


def _emnist(split: str, title: str, characters: str, first_label: int = 0) -> Entry:
    return Entry(
        title=f"EMNIST {title}",
        classes=tuple(characters),
        folder="emnist",
        files=tuple(f"emnist-{split}-{name.replace('t10k', 'test')}" for name in IDX_FILES),
        url="https://biometrics.nist.gov/cs_links/EMNIST/",
        downloads={ARCHIVE: "58c8d27c78d21e728a6bc7b3cc06412e"},
        stored_digests=_EMNIST_MEMBERS[split],
        transposed=True,
        first_label=first_label,
    )


CATALOG = {
    "mnist": Entry(
        title="MNIST",
        classes=tuple(digits),
        folder="mnist",
        files=IDX_FILES,
        url="https://ossci-datasets.s3.amazonaws.com/mnist/",
        downloads={
            IDX_FILES[0]: "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            IDX_FILES[1]: "d53e105ee54ea40749a09fcbcd1e9432",
            IDX_FILES[2]: "9fb629c4189551a2d022fa330f9573f3",
            IDX_FILES[3]: "ec29112dd5afa0611ce80d1b7f02629c",
        },
        digests=(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Entry(
        title="Fashion-MNIST",
        classes=(
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ),
        folder="fashion-mnist",
        files=IDX_FILES,
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        downloads={
            IDX_FILES[0]: "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            IDX_FILES[1]: "25c81989df183df01b3e8a0aad5dffbe",
            IDX_FILES[2]: "bef4ecab320f06d8554ea6380940ec79",
            IDX_FILES[3]: "bb300cfdad3c16e7a12a480ee83cd310",
        },
        digests=(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "emnist-mnist": _emnist("mnist", "MNIST", digits),
    "emnist-letters": _emnist("letters", "Letters", ascii_uppercase, first_label=1),
    "emnist-balanced": _emnist("balanced", "Balanced", digits + ascii_uppercase + "abdefghnqrt"),
    "emnist-byclass": _emnist("byclass", "ByClass", digits + ascii_uppercase + ascii_lowercase),
    "kmnist": Entry(
        title="KMNIST",
        classes=("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
        folder="kmnist",
        files=IDX_FILES,
        url="https://codh.rois.ac.jp/kmnist/dataset/kmnist/",
        downloads={
            IDX_FILES[0]: "bdb82020997e1d708af4cf47b453dcf7",
            IDX_FILES[1]: "e144d726b3acfaa3e44228e80efcd344",
            IDX_FILES[2]: "5c965bf0a639b31b8f53240b1b52f4d7",
            IDX_FILES[3]: "7320c461ea6c1c855c0b718fb2a4b134",
        },
        stored_digests=(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
    ),
}

DATASETS = (*CATALOG, SAMPLE)
TRAINING_IMAGES = {
    "mnist": 60_000,
    "fashion-mnist": 60_000,
    "emnist-mnist": 60_000,
    "emnist-letters": 124_800,
    "emnist-balanced": 112_800,
    "emnist-byclass": 697_932,
    "kmnist": 60_000,
    "svhn": 73_257,
    SAMPLE: 6_000,
}
SVHN_EXTRA_IMAGES = 531_131


def canonical_name(name: str, *, sample: bool = False) -> str:
    """Return the member of DATASETS that `name` spells, such as "emnist-letters" for "EMNIST:Letters"."""
    key = str(name).lower().replace(":", "-").replace("fmnist", "fashion-mnist")
    if key not in DATASETS:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(DATASETS)}")
    if sample and key not in ("fashion-mnist", SAMPLE):
        raise ValueError(f"{key} has no bundled sample; only fashion-mnist has one")
    return SAMPLE if sample else key
