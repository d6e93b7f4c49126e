"""`precision.layers`: which of a decoder's matrices get a wider type than the others.

A name is a layer's number, a part of every layer, or one matrix: `3`, `down` or `3.down`.
"""

from typing import Any, NamedTuple

PARTS = ("qkv", "out", "up", "down")
HEAD, FLOAT = "head", "float"
TYPES = ("int8", "int10", FLOAT)  # the narrower first


class Step(NamedTuple):
    """One matrix in one type."""

    type: str
    harm: float  # what it adds to the KL
    nbytes: int


def names(layers: int) -> list[str]:
    """Of all the matrices, in the order in which they run."""
    return [*(f"{number}.{part}" for number in range(layers) for part in PARTS), HEAD]


def type_of(name: str, mapping: dict[Any, str]) -> str | None:
    """The widest type that `mapping` gives this matrix, if any."""
    found = [kind for key, kind in mapping.items() if str(key) in _spellings(name)]
    return max(found, key=TYPES.index, default=None)


def fault(mapping: dict[Any, Any], layers: int, precision: str, wider: list[str]) -> str | None:
    """Returns why a model with so many layers cannot take `mapping`, with the fix."""
    known = {spelling for name in names(layers) for spelling in _spellings(name)}
    for key, kind in mapping.items():
        if str(key) not in known:
            return (
                f"precision.layers: this model has no {str(key)[:80]!r}. Name a layer from 0 to "
                f"{layers - 1}, a part of each ({', '.join(PARTS)}), both as in 0.down, or {HEAD}."
            )
        if kind not in wider:
            return (
                f"precision.layers: {key} cannot be {str(kind)[:80]!r}. Use a type that is wider "
                f"than {precision} and that this back end has: {' or '.join(wider)}."
            )
    if all(type_of(name, mapping) for name in names(layers)[:-1]):
        return f"precision.layers leaves no layer in {precision}. Use a wider precision instead."
    return None


def widened(
    steps: dict[str, list[Step]], mapping: dict[Any, str], share: float, most_growth: float
) -> dict[str, str] | None:
    """Returns a mapping with at most `share` of the harm that `mapping` has, for the fewest bytes.

    Each matrix's `steps` start with its own type. None where the bytes would grow by more than the
    factor `most_growth`, or where no layer would keep its type.
    """
    left = {}  # each matrix's steps, from its present one on
    for name, own in steps.items():
        types, wider = [step.type for step in own], type_of(name, mapping)
        left[name] = own[types.index(wider) :] if wider in types else own

    def total(field: str) -> float:
        return sum(getattr(own[0], field) for own in left.values())

    def gain_per_byte(name: str) -> float:
        now, wider = left[name][:2]
        return (now.harm - wider.harm) / max(1, wider.nbytes - now.nbytes)

    most_harm, most_bytes = share * total("harm"), most_growth * total("nbytes")
    while total("harm") > most_harm:
        name = max((name for name in left if left[name][1:]), key=gain_per_byte)
        left[name] = left[name][1:]
    found = {name: own[0].type for name, own in left.items() if own[0] != steps[name][0]}
    if total("nbytes") > most_bytes or found.keys() >= steps.keys() - {HEAD}:
        return None
    return found


def _spellings(name: str) -> tuple[str, ...]:
    return name, *name.split(".")
