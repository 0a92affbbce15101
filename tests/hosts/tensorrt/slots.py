"""Calls a V3 library by vtable slot, with none of Ferrule's declarations in between.

Unlike Ferrule's host, it sends whatever it is told to, in any order.
"""

import ctypes
import operator
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p

import numpy as np

TYPES = ["float32", "float16", "int8", "int32", "bool", "uint8", "float8", "bfloat16", "int64"]
FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, CHAR, DIMS, UNKNOWN, BF16, INT64 = range(11)
FIELD_DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "S1", None, "u1", None, "i8"]
BUILD, RUNTIME = 0, 1


class Dims(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("extents", c_int64 * 8))


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class Fields(ctypes.Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


class Desc(ctypes.Structure):
    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class Dynamic(ctypes.Structure):
    _fields_ = (("desc", Desc), ("min", Dims), ("max", Dims), ("opt", Dims))


def call(this, slot, result, *arguments):
    table = ctypes.cast(this, POINTER(POINTER(c_void_p)))[0]
    return CFUNCTYPE(result)(table[slot])(c_void_p(this), *arguments)


def array(kind, items):
    items = list(items)
    return (kind * len(items))(*items)


def dims(shape):
    return Dims(len(shape), tuple(shape))


def desc(dtype, shape, *, format=0, scale=-1.0):
    return Desc(dims(shape), TYPES.index(str(dtype)), format, scale)


def dynamic(dtype, low, high=None, **options):
    high = low if high is None else high
    shape = [a if a == b else -1 for a, b in zip(low, high, strict=True)]
    return Dynamic(desc(dtype, shape, **options), dims(low), dims(high), dims(high))


def field(name, value, kind=None, length=None):
    """Text has its final zero, as the ONNX parser sends it. `kind` and `length` may lie."""
    if isinstance(value, str):
        value = np.frombuffer(value.encode() + b"\0", "S1")
    value = np.ascontiguousarray(value)
    kind = FIELD_DTYPES.index(value.dtype.str[1:]) if kind is None else kind
    made = Field(name.encode(), value.ctypes.data, kind, value.size if length is None else length)
    made.keep = value
    return made


class Expressions(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("extents", c_void_p * 8))


class Calculator:
    """An expression builder that knows every value, but calls only literals constant."""

    OPERATIONS = (
        *(operator.add, operator.mul, max, min, operator.sub, operator.eq, operator.lt),
        *(operator.floordiv, lambda a, b: -(-a // b)),
    )

    def __init__(self):
        self.kept, self.values, self.size_tensors = [], {}, []
        self.handle = self.wrap(
            CFUNCTYPE(c_void_p, c_void_p, c_int64)(lambda _, value: self.number(value, True)),
            CFUNCTYPE(c_void_p, c_void_p, c_int32, c_void_p, c_void_p)(self.operation),
            CFUNCTYPE(c_void_p, c_void_p, c_int32, c_void_p, c_void_p)(self.size_tensor),
        )

    def wrap(self, *methods):
        """The address of a handle, whose object has these methods after its destructors."""
        table = array(c_void_p, [None, None, *(ctypes.cast(each, c_void_p) for each in methods)])
        inner = c_void_p(ctypes.addressof(table))
        handle = array(c_void_p, [None, ctypes.addressof(inner)])
        self.kept += [methods, table, inner, handle]
        return ctypes.addressof(handle)

    def number(self, value, is_constant=False):
        handle = self.wrap(
            CFUNCTYPE(c_bool, c_void_p)(lambda _: is_constant),
            CFUNCTYPE(c_int64, c_void_p)(lambda _: value),
        )
        self.values[handle] = value
        return handle

    def operation(self, _, code, a, b):
        try:
            return self.number(int(self.OPERATIONS[code](self.values[a], self.values[b])))
        except ZeroDivisionError:
            return None

    def size_tensor(self, _, output, _optimum, upper):
        self.size_tensors.append(output)
        return self.number(self.values[upper])


class Library:
    def __init__(self, path):
        self.handle = ctypes.CDLL(str(path))
        # This finder lies in no TensorRT, so the library logs to stderr.
        self.finder = c_void_p(None)
        self.handle.getCreators.restype = POINTER(c_void_p)
        count = c_int32()
        creators = self.handle.getCreators(ctypes.byref(count))[: count.value]
        self.creators = {call(c, 6, c_char_p).decode(): c for c in creators}

    def field_names(self, name):
        return {f.name.decode(): f.type for f in _listed(call(self.creators[name], 5, c_void_p))}

    def create(self, name, *fields, phase=BUILD, on_cpu=True):
        """None when the library refuses."""
        self.handle.setLoggerFinder(ctypes.byref(self.finder))
        fields = [*fields, field("ferrule_on_cpu", "")] if on_cpu else fields
        collection = Fields(len(fields), array(Field, fields))
        made = call(self.creators[name], 4, c_void_p, b"layer 7", ctypes.byref(collection), phase)
        return Plugin(made) if made else None


def _listed(address):
    collection = Fields.from_address(address)
    return collection.fields[: collection.count]


class Plugin:
    def __init__(self, address):
        self.address = address
        self.core, self.build, self.runtime = (call(address, 4, c_void_p, i) for i in range(3))

    def __del__(self):
        call(self.address, 3, None)

    def clone(self):
        return Plugin(call(self.address, 5, c_void_p))

    def attach(self):
        """None when the library refuses."""
        attached = call(self.runtime, 7, c_void_p, None)
        return Plugin(attached) if attached else None

    def serialized(self):
        """Copies of the fields, by name."""
        copies = {}
        for given in _listed(call(self.runtime, 8, c_void_p)):
            dtype = np.dtype(FIELD_DTYPES[given.type])
            data = ctypes.string_at(given.data, given.length * dtype.itemsize)
            copies[given.name.decode()] = np.frombuffer(data, dtype)
        return copies

    def output_types(self, *inputs):
        count = call(self.build, 8, c_int32)
        outputs, given = array(c_int32, [-1] * count), array(c_int32, map(TYPES.index, inputs))
        status = call(self.build, 5, c_int32, outputs, count, given, len(given))
        return None if status else [TYPES[output] for output in outputs]

    def output_shapes(self, *inputs, values=()):
        """The largest shapes, and the outputs that were declared as size tensors."""
        builder, outputs = Calculator(), (Expressions * call(self.build, 8, c_int32))()
        tensors, known = (
            array(Expressions, [(len(s), tuple(map(builder.number, s))) for s in side])
            for side in (inputs, values)
        )
        arguments = tensors, len(tensors), known, len(known), outputs, len(outputs)
        assert call(self.build, 6, c_int32, *arguments, c_void_p(builder.handle)) == 0
        shapes = [tuple(builder.values[e] for e in each.extents[: each.rank]) for each in outputs]
        return shapes, builder.size_tensors

    def supports(self, inputs, outputs):
        """Asks position by position, as the builder does, with junk in those not yet reached."""
        wanted = [*inputs, *outputs]
        shown = (Dynamic * len(wanted))()
        ctypes.memset(shown, 0x7F, ctypes.sizeof(shown))
        for position, descriptor in enumerate(wanted):
            shown[position] = descriptor
            if not call(self.build, 7, c_bool, position, shown, len(inputs), len(outputs)):
                return False
        return True

    def configure(self, inputs, outputs):
        """The workspace and the tactics, or None."""
        both = (array(Dynamic, inputs), len(inputs), array(Dynamic, outputs), len(outputs))
        if call(self.build, 4, c_int32, *both):
            return None
        tactics = (c_int32 * call(self.build, 11, c_int32))()
        assert call(self.build, 10, c_int32, tactics, len(tactics)) == 0
        return call(self.build, 9, ctypes.c_size_t, *both), list(tactics)

    def aliased_input(self, output):
        return call(self.build, 15, c_int32, output)

    def timing_cache_id(self):
        return call(self.build, 12, c_char_p)

    def set_tactic(self, tactic):
        assert call(self.runtime, 4, c_int32, tactic) == 0

    def run(self, inputs, outputs, *, shapes=None, scales=(), workspace=1 << 16, device="cpu"):
        """The status. `shapes` replaces the outputs' own, and an empty tensor has no address."""
        tensors = [*inputs, *outputs]
        all_shapes = [t.shape for t in inputs] + list(shapes or [t.shape for t in outputs])
        scales = [*scales, *[-1.0] * (len(tensors) - len(scales))]
        descs = [
            desc(t.dtype, s, scale=k) for t, s, k in zip(tensors, all_shapes, scales, strict=True)
        ]
        ins, outs = array(Desc, descs[: len(inputs)]), array(Desc, descs[len(inputs) :])
        if status := call(self.runtime, 5, c_int32, ins, len(ins), outs, len(outs)):
            return status
        scratch = np.full(workspace + 256, 0xA5, np.uint8)
        placed = [*tensors, scratch]
        if device != "cpu":
            from arrays import to_device  # Scripts import this module without the other helpers.

            placed = [to_device(t, device) for t in placed]
        *starts, start = (t.ctypes.data if device == "cpu" else t.data_ptr() for t in placed)
        starts = [at if t.size else None for at, t in zip(starts, tensors, strict=True)]
        addresses = array(c_void_p, starts[: len(inputs)]), array(c_void_p, starts[len(inputs) :])
        start = c_void_p(-(-start // 256) * 256 if workspace else None)
        status = call(self.runtime, 6, c_int32, ins, outs, *addresses, start, None)
        for output, result in zip(outputs, placed[len(inputs) : -1], strict=True):
            output[...] = result if device == "cpu" else result.cpu().numpy()
        return status
