"""Lists the columns and path parts that could be groups, with what their names indicate."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankmatch_jax.data.dataset import Dataset, GroupRule
from rankmatch_jax.data.groups.group_rules import list_columns, match_paths
from rankmatch_jax.data.tables import column_inference
from rankmatch_jax.data.tables.table import tokenize_name

MAX_PATH_PARTS = 5
MAX_SMALL_GROUP_SIZE = 12

_SUBJECT = "patient|subject|subj|participant|person|individual|identity|donor|speaker|volunteer"
_UNIT = (
    "case|study|exam|series|lesion|specimen|slide|animal|mouse|rat|plant|tree|video|vid|clip|scene"
    "|sequence|recording|session|family|household|customer|client|pat|pt|sub|ref|reference|original"
)
_ID_SUFFIX = "u?id|instanceuid|identifier|no|nr|num|number|(?:bar)?code|key|hash|tag|name|img|image"
_SUBJECT_HEADER = re.compile(rf"(id|anon)?({_SUBJECT})|.*({_SUBJECT})({_ID_SUFFIX})|pid|ptid|mrn")
_UNIT_HEADER = re.compile(rf"({_SUBJECT}|{_UNIT})({_ID_SUFFIX})?")
_SUBJECT_IN_PATH = rf"(?i)(?<![a-z])((?:{_SUBJECT}|case)[-_ ]?\d+)"
_UNIT_KEY = re.compile(rf"({_SUBJECT}|{_UNIT})[-_ ]?\d+|.+\.rf")
# Attributes that unrelated samples share.
_ATTRIBUTE = re.compile(
    "sex|gender|race|ethnicity|site|center|centre|hospital|clinic|country|region|scanner|device"
    "|manufacturer|camera|cam|modality|view|class|label|category|type|finding|diagnosis|grade|stage"
    "|level|score|rating|fold|split|age|year|month|day|hour|width|height|weight|size|count|total"
    "|votes|std|sd|var|mean|license|keywords"
)
# Words that distinguish the views or augmented versions of one subject.
_VIEW = re.compile(
    "left|right|l|r|od|os|cc|mlo|front|back|side|top|frontal|lateral|aug|augmented|flip|flipped"
    "|hflip|vflip|mirror|mirrored|rot|rotated|crop|copy|mask|small|thumb|resized|png|jpe?g|tiff?"
)
# Dates, timestamps, image sizes and the numbered parts of an archive.
_NON_IDENTIFIER = re.compile(
    r"\D*(19|20)\d\d([-_./]?[01]\d([-_./]?[0-3]\d([-_. t:]*\d+)*)?)?"
    r"|\d+x\d+|(batch|part|chunk|shard|images?)[-_ ]?\d+"
)
_SHARD_PATH = re.compile(r"(.*/)?([\da-f]{2})/\2[\da-f]{6}[^/]*")
_TOKEN, _SEPARATOR = r"[^-_. /]+", r"[-_. ]+"
_EXTENSION = r"\.\w+(?:\.gz)?$"
_NAME_END = rf"(?:[-_. ][^/]*)?{_EXTENSION}"


class Candidate(NamedTuple):
    """A possible source of groups.

    Attributes:
      rule: how to derive the groups.
      keys: each sample's group under `rule`, or "".
      name_rank: 2 if named like a person or reference file, 1 if like another unit, else 0.
      is_identifier: whether its form or position is that of an id, and not of a counter.
      is_feature: whether the model would otherwise read it.
    """

    rule: GroupRule
    keys: Sequence[str]
    name_rank: int
    is_identifier: bool
    is_feature: bool = False


def _is_mostly_matched(pattern: str | re.Pattern[str], values: set[str]) -> bool:
    return sum(bool(re.fullmatch(pattern, value)) for value in values) > 0.8 * len(values)


def _is_id_header(name: str) -> bool:
    """Returns whether a numeric feature with this header identifies a sampling unit."""
    header = "".join(tokenize_name(name))
    unit = _UNIT_HEADER.fullmatch(header)
    return bool(_SUBJECT_HEADER.fullmatch(header) or (unit and unit[2]))


def list_column_candidates(dataset: Dataset) -> Iterator[Candidate]:
    """Yields the columns, except real-valued ones and attributes such as sex or site."""
    feature_names = {feature.name for feature in dataset.features}
    for column in list_columns(dataset, _is_id_header):
        tokens, values = tokenize_name(column.name), set(column.values) - {""}
        header, is_feature = "".join(tokens), column.name in feature_names
        is_numeric = _is_mostly_matched(r"[-+]?[\d.,]+", values)
        if (
            len(values) < 3
            or (any(map(_ATTRIBUTE.fullmatch, tokens)) and not _SUBJECT_HEADER.fullmatch(header))
            or column_inference.is_rater_name(column.name)
            or column_inference.is_note_name(column.name)
            or (is_numeric and any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", v) for v in values))
        ):
            continue
        unit = _UNIT_HEADER.fullmatch(header)
        if _SUBJECT_HEADER.fullmatch(header) or (unit and column.paths):
            name_rank = 2
        else:
            is_id = column.name and column_inference.is_id_name(column.name) and not is_feature
            name_rank = int(bool(unit or is_id or _is_mostly_matched(_UNIT_KEY, values)))
        is_code = _is_mostly_matched(r"(?=.*\d)[a-z]\S*|\d{5,}|[\da-f-]{8,}", values)
        yield Candidate(
            rule=GroupRule(kind="column", value=column.name, description=f"column '{column.name}'"),
            keys=column.values,
            name_rank=name_rank,
            is_identifier=is_code and not _is_mostly_matched(_NON_IDENTIFIER, values),
            is_feature=is_feature,
        )


def _list_path_patterns() -> Iterator[tuple[str, str, bool]]:
    """Yields each regular expression, its description, and whether it usually captures an id."""
    yield _SUBJECT_IN_PATH, "the subject in each path", True
    for count in range(MAX_PATH_PARTS):
        yield rf"([^/]+){'/[^/]+' * (count + 1)}$", "the directory", True
    for count in range(MAX_PATH_PARTS):
        pattern = rf"(?:^|/)((?:{_TOKEN}{_SEPARATOR}){{{count}}}{_TOKEN}){_NAME_END}"
        yield pattern, "the start of the file name", True
    yield rf"(?:^|/)([^/]+)[-_. ]{_TOKEN}{_EXTENSION}", "the start of the file name", True
    yield rf"(?:^|/)([^\d/]*\d+)(?:[A-Za-z]+\d*)?{_EXTENSION}", "the start of the file name", True
    for count in range(1, MAX_PATH_PARTS):
        pattern = rf"(?:^|/)(?:{_TOKEN}{_SEPARATOR}){{{count}}}({_TOKEN}){_NAME_END}"
        yield pattern, f"part {count + 1} of the file name", False


def _compare_members(keys: Sequence[str], paths: Sequence[str]) -> tuple[bool, bool]:
    """Returns whether most groups' paths differ by a view token, and if most share a parent."""
    members = collections.defaultdict(list)
    for key, path in zip(keys, paths, strict=True):
        members[key].append(path)
    groups = [group[:20] for key, group in members.items() if key and len(group) > 1][:200]
    view_count = directory_count = 0
    for group in groups:
        tokens = [set(tokenize_name(path)) for path in group]
        differing = set.union(*tokens) - set.intersection(*tokens)
        other_tokens = [w for w in differing if not (w.isdigit() or _VIEW.fullmatch(w))]
        view_count += any(map(_VIEW.fullmatch, differing)) and len(other_tokens) < 2
        directory_count += len({path.rpartition("/")[0] for path in group}) < len(group)
    return 2 * view_count > len(groups), 2 * directory_count > len(groups)


def list_path_candidates(paths: Sequence[str]) -> Iterator[Candidate]:
    """Yields the directories and file name parts that most of `paths` have, and some share."""
    seen_hashes, is_sharded = set(), _is_mostly_matched(_SHARD_PATH, set(paths))
    for pattern, description, is_leading in _list_path_patterns() if any(paths) else ():
        keys = match_paths(pattern, paths)
        counts = collections.Counter(filter(None, keys))
        is_subject = pattern == _SUBJECT_IN_PATH
        if len(counts) < 3 or counts.total() == len(counts) or hash(tuple(keys)) in seen_hashes:
            continue
        if 2 * counts.total() < len(paths) and not is_subject and "file" in description:
            continue
        seen_hashes.add(hash(tuple(keys)))
        values = set(counts)
        if _is_mostly_matched(rf"({_ATTRIBUTE.pattern})[-_ ]?\d+", values):
            continue
        has_views, shares_directory = _compare_members(keys, paths)
        is_named = _is_mostly_matched(_UNIT_KEY, values) or (
            has_views and counts.total() <= MAX_SMALL_GROUP_SIZE * len(values)
        )
        is_leading &= not is_sharded if description == "the directory" else shares_directory
        example = counts.most_common(1)[0][0]
        description += f", such as '{example}' in {paths[keys.index(example)]}"
        yield Candidate(
            rule=GroupRule(kind="pattern", value=pattern, description=description),
            keys=keys,
            name_rank=2 if is_subject else int(is_named),
            is_identifier=is_leading and not _is_mostly_matched(_NON_IDENTIFIER, values),
        )
