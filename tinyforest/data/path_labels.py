"""Labels from the names of directories and files, for --label-from-path."""

import re
from collections import Counter
from collections.abc import Sequence

from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.names import format_names

NORMAL_WORDS = {"normal", "nominal", "regular", "healthy", "good", "ok", "baseline"}
FAULT_WORDS = {"fault", "faults", "faulty", "anomaly", "anomalies", "anomalous", "abnormal", "bad", "broken"}
FAULT_WORDS |= {"defect", "defective", "damaged", "failure", "unhealthy", "nok", "ng"}
LABELS_BY_PATH_WORD = (
    dict.fromkeys(NORMAL_WORDS, NORMAL)
    | dict.fromkeys(FAULT_WORDS, FAULT)
    | dict.fromkeys(("unlabelled", "unlabeled", "unknown"), UNLABELLED)
)
LABELS_BY_DIRECTORY_NAME = {"0": NORMAL, "1": FAULT}
PATH_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
NEGATION = re.compile(r"\b(?:not|non|no|without) ?(\w+)|\b(\w+) ?free\b")


def assign_path_labels(paths: Sequence[tuple[str, ...]]) -> tuple[list[int], str]:
    """Return the label of each of `paths` (directory names, then the file name), and a note about them.

    Beside a normal class, a class with any other name, such as `imbalance`, is a fault.
    """
    if not all(paths):
        raise TinyforestError("--label-from-path cannot label a pipe: give files or directories")
    parsed = [_parse_path(parts) for parts in paths]
    other_classes = dict.fromkeys(
        parts[1] if len(parts) > 2 else parts[-1].partition(".")[0]
        for parts, label in zip(paths, parsed, strict=True)
        if label is None
    )
    if other_classes and NORMAL not in parsed:
        raise TinyforestError(
            f"--label-from-path finds no label in {format_names(other_classes)}: "
            "put normal or fault in the name of each directory or file"
        )
    labels = [FAULT if label is None else label for label in parsed]
    counts = Counter(labels)
    note = f"Files labelled by path: {counts[NORMAL]:,} normal, {counts[FAULT]:,} fault"
    note += f" (including {format_names(other_classes)})" if other_classes else ""
    return labels, note + (f", {counts[UNLABELLED]:,} unlabelled." if counts[UNLABELLED] else ".")


def _parse_path(parts: tuple[str, ...]) -> int | None:
    """A name that is only a label outranks one that contains a label; then the innermost name decides."""
    *directories, file_name = parts
    names = [file_name.partition(".")[0], *reversed(directories)]
    words = [_split_words(name) for name in names]
    exact = [
        LABELS_BY_PATH_WORD[only[0]] for only in words if len(only) == 1 and only[0] in LABELS_BY_PATH_WORD
    ]
    # The directory above class directories names the data set, as in bearing_faults/imbalance/1.csv.
    class_words = [_split_words(file_name), *words[1 : -1 if len(directories) > 1 else None]]
    label_sets = [
        {LABELS_BY_PATH_WORD[word] for word in each if word in LABELS_BY_PATH_WORD} for each in class_words
    ]
    contained = [labels.pop() for labels in label_sets if len(labels) == 1]
    numbered = [
        LABELS_BY_DIRECTORY_NAME[name] for name in directories[-1:] if name in LABELS_BY_DIRECTORY_NAME
    ]
    return next(iter([*exact, *contained, *numbered]), None)


def _split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, with a negated label such as `no fault` replaced."""

    def invert_label(match: re.Match[str]) -> str:
        word = match[1] or match[2]
        return "normal" if word in FAULT_WORDS else "fault" if word in NORMAL_WORDS else match[0]

    return NEGATION.sub(invert_label, " ".join(PATH_WORD.findall(name)).lower()).split()
