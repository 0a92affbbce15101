"""Whether a node means what Ferrule takes its operator to mean."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, SupportsInt, cast

import onnx
from onnx import AttributeProto

from ferrule.onnx_files.models import MICROSOFT_DOMAIN, STANDARD_DOMAINS

# Every version of the operators that are rewritten has been read up to here. Before raising this,
# read those that changed: Gemm's `transA`, for one, gained a new meaning in 29.
NEWEST_OPSET = 29


class _Signature(NamedTuple):
    least_inputs: int
    most_inputs: int
    most_outputs: int
    attributes: dict[str, int]  # The type of each.


# Version 1 of ONNX Runtime's own operators, of which the `onnx` package has no schemas.
_MICROSOFT = {
    "DequantizeLinear": _Signature(2, 3, 1, {"axis": AttributeProto.INT}),
    "MatMulNBits": _Signature(
        3,
        6,
        1,
        dict.fromkeys(
            ("K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"),
            AttributeProto.INT,
        ),
    ),
}
# ModelOpt puts the standard operator in this domain, where TensorRT reads it as the newest one.
TENSORRT_DOMAIN = "trt"


def _domain(name: str) -> str:
    return "ai.onnx" if name in STANDARD_DOMAINS else name


def meaningful_attributes(node: onnx.NodeProto) -> list[AttributeProto]:
    """ONNX leaves the names that start with two underscores to tools, for their own notes."""
    return [each for each in node.attribute if each.name[:2] != "__"]


class Opsets:
    """The definitions that a model gives to the operators of its graphs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._versions: dict[str, set[int]] = {}
        for each in model.opset_import:
            self._versions.setdefault(_domain(each.domain), set()).add(each.version)
        self._functions = {(_domain(each.domain), each.name) for each in model.functions}

    def version(self, node: onnx.NodeProto) -> int:
        """The opset of a node of which there is no `doubt`."""
        (version,) = self._versions[_domain(node.domain)]
        return version

    def doubt(self, node: onnx.NodeProto) -> str | None:
        """Why the node's meaning is not known, or None when it fits a definition that is."""
        domain = _domain(node.domain)
        if (domain, node.op_type) in self._functions or node.overload:
            return f"the model has its own definition of {node.op_type}"
        if len(self._versions.get(domain, ())) != 1:
            return f"the model does not import one opset of {domain}"
        version = self.version(node)
        signature = _signature(domain, node.op_type, version)
        if signature is None:
            return f"{node.op_type} is not known in opset {version} of {domain}"
        operator = f"{node.op_type} of opset {version}"
        if not (
            signature.least_inputs <= len(node.input) <= signature.most_inputs
            and all(node.input[: signature.least_inputs])
            and 0 < len(node.output) <= signature.most_outputs
        ):
            return f"{operator} has another number of inputs or outputs"
        attributes = meaningful_attributes(node)
        counts = Counter(each.name for each in attributes)
        for each in attributes:
            if each.name not in signature.attributes:
                return f"{operator} has no attribute {each.name!r}"
            expected = signature.attributes[each.name]
            if each.type != expected or each.ref_attr_name or counts[each.name] > 1:
                kind = AttributeProto.AttributeType.Name(expected)
                return f"{operator} takes one {kind} as {each.name!r}"
        return None


def _signature(domain: str, op_type: str, version: int) -> _Signature | None:
    if domain == MICROSOFT_DOMAIN:
        return _MICROSOFT.get(op_type) if version == 1 else None
    if (domain, op_type, version) == (TENSORRT_DOMAIN, "DequantizeLinear", 1):
        return _Signature(
            2, 3, 1, dict.fromkeys(("axis", "block_size", "output_dtype"), AttributeProto.INT)
        )
    # Past both, nothing here can tell whether the operator has changed.
    if not 0 < version <= max(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        return None
    try:
        schema = onnx.defs.get_schema(op_type, version)
    except onnx.defs.SchemaError:
        return None
    if schema.since_version > NEWEST_OPSET:
        return None
    # ONNX's stubs leave out that AttrType is an enumeration.
    kinds = {name: int(cast(SupportsInt, each.type)) for name, each in schema.attributes.items()}
    return _Signature(schema.min_input, schema.max_input, schema.max_output, kinds)
