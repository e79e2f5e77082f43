"""Which columns of a table are the variables, and in which order."""

from collections import Counter
from collections.abc import Sequence

from pcnum.io.tables.changes import DROP_ADVICE, quoted
from pcnum.io.tables.columns import Columns, key


def is_numbering(names: Sequence[str]) -> bool:
    """True for 0, 1, 2 and so on, which is the header that pandas gives a table without one."""
    return all(name == str(place) for place, name in enumerate(names))


def variable_places(names: list[str], columns: Columns, variables: int | None) -> list[int]:
    """The place among `names` of each variable. `variables` is a circuit's number of them, or None for a first table.

    Columns are matched by name if both sides have names, and otherwise by position.
    """
    keys = [key(name, columns.match_case) for name in names]
    dropped = set(map(key, columns.dropped))
    kept = [place for place, name in enumerate(names) if key(name) not in dropped]
    unknown = dropped - set(map(key, names))
    if unknown and variables is None:
        raise ValueError(f"it has no column {min(unknown)!r} to drop; it has {quoted(names)}")
    for name, count in Counter(keys[place] for place in kept).items():
        if not name:
            raise ValueError(f"column {keys.index('')}, counting from 0, has values but no name; name it or remove it")
        if count > 1:
            raise ValueError(f"{count} columns are named {names[keys.index(name)]!r}")

    wanted = columns.names
    numbers = tuple(map(str, range(len(names))))
    if not wanted and len(names) == variables and set(names) == set(numbers):
        wanted = numbers  # a data frame's own numbers, in any order
    if wanted and not is_numbering(names):
        places = {keys[place]: place for place in kept}
        lacking = [name for name in wanted if key(name, columns.match_case) not in places]
        if lacking:
            raise ValueError(f"it lacks the circuit's columns {quoted(lacking)}; it has {quoted(names)}")
        kept = [places.pop(key(name, columns.match_case)) for name in wanted]
        if places:
            others = [names[place] for place in places.values()]
            raise ValueError(f"the circuit has no column {quoted(others)}; {DROP_ADVICE}")
    elif len(names) == variables:  # the columns that the first table lost are gone already
        kept = list(range(len(names)))
    if variables is not None and len(kept) != variables:
        raise ValueError(f"it has {len(kept):,} columns, but the circuit has {variables:,} variables")
    if not kept:
        raise ValueError("it has no columns")
    return kept
