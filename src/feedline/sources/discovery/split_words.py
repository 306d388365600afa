"""What the names of files and folders say about splits, alone and beside their siblings.

A name *mentions* a split if it holds one of that split's words between separators, as `my_train`
does and `contest` does not. One name proves little, since `bullet_train` may be a class. So names
are judged together with their siblings, the other names in the same folder.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from enum import IntEnum

TRAIN = "train"
SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_WORD = f"({'|'.join(SPLIT_OF_WORD)})(?![^-._ 0-9/])"
USUAL_SPELLING = re.compile(f"(?<![^-._ 0-9/]){_WORD}")
"""Finds the words as Hugging Face Datasets does: in lower case, and between separators."""
ANY_SPELLING = re.compile(f"(?<![^-._ 0-9/=]){_WORD}", re.IGNORECASE | re.ASCII)
"""Also finds the words in `Train` and `split=train`."""
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


class Clarity(IntEnum):
    """How clearly a group of siblings is named after splits."""

    NONE = 0
    """No name mentions a split: `{cat,dog}`."""
    MENTION = 1
    """Some name does, perhaps by chance: `{bullet_train,cat}`."""
    EXACT = 2
    """A name is the word alone, or two names are a pair among many others: `{train,extra}`."""
    DIVISION = 3
    """The names mostly stand for different splits: `{train,val}`."""


def mentioned_splits(name: str, spelling: re.Pattern[str] = ANY_SPELLING) -> list[str]:
    return list(dict.fromkeys(SPLIT_OF_WORD[word.lower()] for word in spelling.findall(name)))


def split_of_name(name: str) -> str | None:
    """The split that a name mentions, as `test_hard` does "test". None unless there is just one."""
    splits = mentioned_splits(name)
    return splits[0] if len(splits) == 1 else None


def is_word_alone(name: str) -> bool:
    """True for `train`, `Train.csv` and `split=train`, but not for `my_train`."""
    return name.partition(".")[0].rpartition("=")[2].lower() in SPLIT_OF_WORD


def spelled_as(asked: str, known: Collection[str]) -> str | None:
    """The one known split that a name stands for, as `val` may for `validation`.

    >>> spelled_as("val", ["train", "dev"]), spelled_as("eval", ["validation", "test"])
    ('dev', None)
    """
    if asked in known:
        return asked
    word = asked.lower()
    # To most people `eval` is the validation split, but to Datasets it is the test split.
    meant = (
        {"validation", "test"} if word.startswith("eval") else {SPLIT_OF_WORD.get(word)} - {None}
    )
    same = [name for name in known if name.lower() == word]
    same = same or [name for name in known if SPLIT_OF_WORD.get(name.lower()) in meant]
    return same[0] if len(same) == 1 else None


def with_digits_zeroed(names: Iterable[str]) -> list[str]:
    """No rule tells digits apart, so thousands of numbered files can be judged as one name."""
    text = "/".join(names).encode(errors="surrogatepass").translate(_DIGITS_TO_ZERO)
    return text.decode(errors="surrogatepass").split("/")


def count_mentioning(names: Iterable[str]) -> Counter[str]:
    """The names that mention a split, with their digits zeroed, and how often each then occurs."""
    counts = Counter(with_digits_zeroed(names))
    return Counter({name: count for name, count in counts.items() if ANY_SPELLING.search(name)})


def paired(names: Iterable[str]) -> dict[str, str]:
    """The names that differ from another only by split and by numbers, each with its split.

    >>> sorted(paired(["x_train", "x_val2", "bullet_train"]).items())
    [('x_train', 'train'), ('x_val2', 'validation')]
    """
    mentions, splits_of_rest = [], defaultdict(set)
    for name in names:
        for word in ANY_SPELLING.finditer(name):
            rest = _SEPARATORS.sub("", f"{name[: word.start()]}/{name[word.end() :]}").lower()
            split = SPLIT_OF_WORD[word[0].lower()]
            splits_of_rest[rest].add(split)
            mentions.append((name, rest, split))
    # In reverse, so that a name with several such words gets the split of the first.
    return {
        name: split for name, rest, split in reversed(mentions) if len(splits_of_rest[rest]) > 1
    }


def clarity_of(siblings: Collection[str]) -> Clarity:
    if not (mentioning := count_mentioning(siblings)):
        return Clarity.NONE
    most_mention = 2 * mentioning.total() >= len(siblings)
    all_mention = mentioning.total() == len(siblings)
    has_pair = bool(paired(mentioning))
    several_splits = len({mentioned_splits(name)[0] for name in mentioning}) > 1
    if (has_pair and most_mention) or (several_splits and all_mention):
        return Clarity.DIVISION
    if has_pair or (most_mention and any(map(is_word_alone, mentioning))):
        return Clarity.EXACT
    return Clarity.MENTION


def are_splits(siblings: Collection[str]) -> bool:
    """Whether the names are surely splits. `{bullet_train,test_tube}` may well be classes."""
    if clarity_of(siblings) != Clarity.DIVISION:
        return False
    mentioning = count_mentioning(siblings)
    return any(map(is_word_alone, mentioning)) or bool(paired(mentioning))


def splits_of_siblings(
    siblings: Collection[str], any_spelling: Collection[str]
) -> dict[str, list[str]]:
    """The splits that each name stands for.

    An unusual spelling counts only for the names in `any_spelling`, and only if no sibling has
    that split in a usual spelling.
    """
    mentioning = filter(ANY_SPELLING.search, siblings)
    usual = {name: mentioned_splits(name, USUAL_SPELLING) for name in mentioning}
    spelled_as_usual = {
        split_of_name(name)
        for name in usual
        if USUAL_SPELLING.findall(name) == ANY_SPELLING.findall(name)
    }
    named_exactly = {split_of_name(name) for name in usual if is_word_alone(name)}
    pairs, found = paired(usual), {}
    for name, splits in usual.items():
        if not splits and name in any_spelling:
            splits = [split for split in mentioned_splits(name) if split not in spelled_as_usual]
        if splits and name in pairs:
            splits = [pairs[name]]
        elif len(splits) > 1 and TRAIN in splits:
            # Beside `train` and `val`, `train_val` is their union, and belongs to neither.
            splits = [split for split in splits if split not in named_exactly]
        found[name] = splits
    return found
