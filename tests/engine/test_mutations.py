"""Whatever is done to a plan or a model, it runs or is refused with a FerruleError."""

import copy
import random
from collections import Counter

import pytest
from networks import branching_model, rows
from plan_editing import edited, signed
from releases.support import STORED

import ferrule

NUMBERS = [-1, 0, 1, 2, 3, 7, 9, 33, 2**31, 2**40, 2**63 - 1, -(2**63)]
TEXTS = [
    "",
    "x",
    "b",
    "rows",
    "0",
    "1",
    "Sum",
    "NonZero",
    "a",
    "constant_inputs",
    "\0",
    "%s%n",
    "é",
]
JSON_VALUES = [
    *NUMBERS,
    *TEXTS,
    10**30,
    0.5,
    1e300,
    True,
    None,
    [],
    {},
    "\ud800",
    "int8",
    {"array": "0"},
]


def mutate_bytes(data, generator):
    start = generator.randrange(len(data))
    end = start + generator.choice([0, 1, 1, 1, 1, 8, len(data)])
    return data[:start] + generator.randbytes(generator.choice([0, 1, 1, 1, 1, 8])) + data[end:]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate_json(document, generator):
    found = list(places(document))
    (parent, key), (other, other_key) = generator.choices(found, k=2)
    action = generator.randrange(5)
    if action == 0:
        del parent[key]
    elif action == 1 and isinstance(parent, list):
        parent.insert(key, parent[key])
    elif action == 2:
        parent[key] = copy.deepcopy(other[other_key])
    else:
        alike = [value for value in JSON_VALUES if type(value) is type(parent[key])]
        parent[key] = generator.choice(alike if action == 3 and alike else JSON_VALUES)


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from messages(part)


def mutate_message(model, generator):
    message = generator.choice([each for each in messages(model.graph) if each.ListFields()])
    field, value = generator.choice(message.ListFields())
    choices = {
        str: TEXTS,
        bytes: [b"", b"\xff", bytes(16)],
        float: [float("nan"), 0.0],
        int: NUMBERS,
    }
    try:
        if generator.random() < 0.2 or hasattr(value, "ListFields"):
            message.ClearField(field.name)
        elif type(value) in choices:
            setattr(message, field.name, generator.choice(choices[type(value)]))
        elif field.message_type:
            value.insert(generator.randrange(len(value)), generator.choice(value))
        else:
            value[generator.randrange(len(value))] = generator.choice(choices[type(value[0])])
    except ValueError:  # Out of the field's range.
        mutate_message(model, generator)


def mutated_plan(seed):
    data, generator = (STORED / "samples.plan").read_bytes(), random.Random(seed)
    if seed % 4 == 0:
        return mutate_bytes(data, generator)
    # The rest get a right checksum, or nothing behind it would be tried.
    if seed % 4 == 1:
        return signed(mutate_bytes(data, generator))
    return edited(data, lambda document: mutate_json(document, generator))


def mutated_model(seed):
    model, generator = branching_model(), random.Random(seed)
    if seed % 2:
        return mutate_bytes(model.SerializeToString(), generator)
    mutate_message(model, generator)
    return model.SerializeToString()


def open_plan(path):
    return ferrule.Engine.load(path, device="cpu", time_tactics=False)


def open_model(path):
    profile = {"x": [(1, 3), (2, 3), (8, 3)]}
    return ferrule.build(ferrule.Network.from_onnx(path), profile, device="cpu", time_tactics=False)


@pytest.mark.parametrize(
    ("mutated", "open_engine"), [(mutated_plan, open_plan), (mutated_model, open_model)]
)
@pytest.mark.slow
def test_a_thousand_mutations(mutated, open_engine, tmp_path):
    path, outcomes = tmp_path / "mutant", Counter()
    for seed in range(1000):
        path.write_bytes(mutated(seed))
        try:
            engine = open_engine(path)
            results = engine.context().run({"x": rows(4)})
        except ferrule.FerruleError:
            outcomes["refused"] += 1
            continue
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        outcomes["ran"] += 1
        for output in engine.describe()["outputs"]:
            result = results[output["name"]]
            assert result.dtype.name == output["dtype"]
            assert all(
                a <= b <= c
                for a, b, c in zip(output["min"], result.shape, output["max"], strict=True)
            )
    assert outcomes["ran"] > 50
    assert outcomes["refused"] > 500
