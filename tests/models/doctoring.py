"""Seeded ways to spoil a model file. Each takes the file's bytes and a NumPy generator, and also says what it did."""

import copy
import io
import json
import zipfile

import numpy as np

_JSON_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 2**31, 10**18, 0.5, -1e308, "", "x", "text", "timestamps", "double", "null"),
    *([], [[]], [0], ["x"], {}, {"float": "nan"}, {"float": "inf"}, {"mapping": []}, {"parts": [[]]}),
    *({"arrow": "string", "values": ["x", None]}, {"arrow": "int64", "values": []}),
]
_ITEM_TYPES = ["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", ">f8", "c16", "U3"]


def unpacked(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        arrays = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()[1:]]
        return json.loads(archive.read("model.json")), arrays


def packed(index, arrays):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("model.json", json.dumps(index))
        for number, array in enumerate(arrays):
            with archive.open(f"arrays/{number}.npy", "w") as member:
                np.save(member, array)
    return content.getvalue()


def flip_a_bit(content, rng):
    spoilt, at, bit = bytearray(content), rng.integers(len(content)), rng.integers(8)
    spoilt[at] ^= 1 << bit
    return bytes(spoilt), f"bit {bit} of byte {at}"


def change_the_index(content, rng):
    """Remove or repeat a value, or replace it: by an odd one, or by another from the same file."""
    index, arrays = unpacked(content)
    places = list(_places(index["model"], "model"))
    (path, parent, key), (other_path, other_parent, other_key) = _pick(places, rng), _pick(places, rng)
    match rng.integers(6):
        case 0:
            del parent[key]
            done = "removed"
        case 1 if isinstance(parent, list):
            parent.append(_copied(parent[key], arrays))
            done = "repeated"
        case 2:
            parent[key], done = _copied(other_parent[other_key], arrays), f"= {other_path}"
        case _:
            parent[key] = _pick(_JSON_VALUES, rng)
            done = f"= {parent[key]!r}"
    return packed(index, arrays), f"{path} {done}"


def change_an_array(content, rng):
    index, arrays = unpacked(content)
    if not arrays:
        return content, "nothing"
    number, (done, change) = rng.integers(len(arrays)), _pick(list(_ARRAY_CHANGES.items()), rng)
    with np.errstate(all="ignore"):
        arrays[number] = change(arrays[number], rng)
    return packed(index, arrays), f"array {number}: {done}"


def _pick(options, rng):
    return options[rng.integers(len(options))]


def _places(value, path):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key != "params" or path == "model":
            yield f"{path}.{key}", value, key
            yield from _places(value[key], f"{path}.{key}")


def _copied(value, arrays):
    """With arrays of its own, or else it would be refused for sharing them."""
    for _, parent, key in list(_places(holder := [copy.deepcopy(value)], "")):
        if key == "array":
            arrays.append(arrays[parent[key]])
            parent[key] = len(arrays) - 1
    return holder[0]


def _one_bit(array, rng):
    return np.frombuffer(flip_a_bit(array.tobytes(), rng)[0], array.dtype).reshape(array.shape) if array.size else array


def _one_extreme(array, rng):
    extremes = [np.nan, np.inf, 0, -1e30] if array.dtype.kind == "f" else [-1, 0, 2**31 - 1, 2**62, array.size]
    changed = array.copy()
    changed.reshape(-1)[rng.integers(max(1, array.size)) :][:1] = np.array(_pick(extremes, rng)).astype(array.dtype)
    return changed


_ARRAY_CHANGES = {
    "one bit": _one_bit,
    "one extreme value": _one_extreme,
    "shuffled": lambda array, rng: rng.permuted(array),
    "zeros": lambda array, rng: np.zeros_like(array),
    "another type": lambda array, rng: array.astype(_pick(_ITEM_TYPES, rng)),
    "emptied": lambda array, rng: array[:0],
    "shorter": lambda array, rng: array[:-1],
    "narrower": lambda array, rng: array[..., :-1],
    "longer": lambda array, rng: np.concatenate([array, array]),
    "transposed": lambda array, rng: array.T,
    "another axis": lambda array, rng: array[..., None],
    "one number": lambda array, rng: np.zeros((), array.dtype),
}
