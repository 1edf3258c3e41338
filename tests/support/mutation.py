"""Seeded damage to bytes and to nested documents."""

import copy

ODD_VALUES = (
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        3,
        7,
        8,
        16,
        33,
        2**31,
        2**63,
        10**30,
        -(10**9),
        0.5,
        1e308,
        float("nan"),
    ),
    *("", " ", "x", "0", "-1", "re:(", "re:(a+)+$", "+:.*", "-:.*", "../x", "/", "\0", "é" * 300, "<b>"),
    *(
        "group",
        "channel",
        "tensor",
        "block",
        "float",
        "int",
        "uint3",
        "F16",
        "I32",
        "U8",
        "local",
        "NVFP4",
        "FP8",
    ),
    *([], [[]], [None], [0], [1, 1], [-1, 2**40], ["x"], [{}], {}, {"": {}}, {"x": None}),
)


def mutate_bytes(data, rng, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at = rng.randrange(min(reach or len(data), len(data)) or 1)
        match rng.randrange(5):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randrange(1, 9)]
            case 2:
                data[at:at] = rng.choice((b"[" * 99, b"9" * 30, b'"', b"\\ud800", b"\xff", b"-", b"\n"))
            case _:
                data[at : at + 1] = bytes([rng.choice((rng.randrange(256), *b"0123456789"))])
    return bytes(data)


def mutate_document(document, rng, odd_values=ODD_VALUES):
    """A copy with a value or two replaced, removed, moved or renamed. Leaves are shared, not copied."""
    document = _copy_containers(document)
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        places = list(_places(document))
        if not places:
            break
        holder, key = rng.choice(places)
        match rng.randrange(8):
            case 0:
                del holder[key]
            case 1:
                other, other_key = rng.choice(places)
                holder[key] = _copy_containers(other[other_key])
            case 2 if isinstance(holder, dict):
                holder[str(rng.choice(ODD_VALUES))] = holder.pop(key)
            case 3 if type(holder[key]) is int:
                holder[key] = rng.choice(
                    (holder[key] * 2, holder[key] // 2, holder[key] + 1, holder[key] - 1)
                )
            case _:
                holder[key] = copy.deepcopy(rng.choice(odd_values))
    return document


def _copy_containers(value):
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
