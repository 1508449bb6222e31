"""An implementation of `Operations` that emits the nodes of an ONNX graph."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from emovote.features.encoders.base import GraphFamily, Weights, quantize_weight

_OPSETS = {"": 17, "com.microsoft": 1}
_IR_VERSION = 8
_ALIGNMENT = 4096  # bytes; ONNX Runtime memory-maps the weights


def write_graph(path: Path, weights_path: Path, family: GraphFamily, layer_count: int, *, int8: bool) -> None:
    """Write the graph to `path`, and stream its weights to `weights_path`, which must be in the same directory."""
    weights = family.load_weights(layer_count)
    with weights_path.open("wb") as weights_stream:
        graph = _GraphBuilder(weights, weights_stream, family.head_count, int8)
        statistics = family.run_layers(graph, {name: name for name in family.input_types}, layer_count)
    graph.nodes += [helper.make_node("Identity", [value], [name]) for name, value in statistics.items()]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in family.input_types.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in statistics]
    model = helper.make_model(
        helper.make_graph(graph.nodes, family.config["model_type"], inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()],
        ir_version=_IR_VERSION,
    )
    path.write_bytes(model.SerializeToString())


class _GraphBuilder:
    """Each operation appends nodes. A value is the name of a node's output."""

    def __init__(self, weights: Weights, weights_stream: BinaryIO, head_count: int, int8: bool) -> None:
        self.weights, self.weights_stream, self.head_count, self.int8 = weights, weights_stream, head_count, int8
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.widths: dict[str, int] = {}  # the output width of each linear layer, by value

    def apply_convolution(self, values: str, name: str, *, stride: int) -> str:
        channels_first = self._add_node("Transpose", values, perm=[0, 2, 1])
        convolved = self._add_node("Conv", channels_first, *self._store_parameters(name), pads=[1, 1], strides=[stride])
        return self._add_node("Transpose", convolved, perm=[0, 2, 1])

    def apply_linear(self, values: str, name: str) -> str:
        weight = self.weights[f"{name}.weight"]
        output = self._apply_weight(values, weight)
        if f"{name}.bias" in self.weights:
            output = self.add_tensors(output, self._store_tensor(self.weights[f"{name}.bias"]))
        self.widths[output] = len(weight)
        return output

    def apply_linear_to_activations(self, values: str, name: str) -> str:
        if not self.int8:
            return self.apply_linear(values, name)
        # Dynamic quantization uses one scale for all frames, so each frame is first divided by its own maximum.
        peaks = self._add_node("Max", self._add_node("ReduceMax", values, axes=[-1]), self._add_constant(np.float32(1)))
        scaled_product = self._apply_weight(self._add_node("Div", values, peaks), self.weights[f"{name}.weight"])
        product = self._add_node("Mul", scaled_product, peaks)
        return self.add_tensors(product, self._store_tensor(self.weights[f"{name}.bias"]))

    def apply_layer_norm(self, values: str, name: str) -> str:
        return self._add_node("LayerNormalization", values, *self._store_parameters(name))

    def gather_embeddings(self, indices: str, name: str) -> str:
        return self._add_node("Gather", self._store_tensor(self.weights[f"{name}.weight"]), indices)

    def gather_frames(self, values: str, indices: str) -> str:
        return self._add_node("Gather", values, indices, axis=1)

    def apply_gelu(self, values: str) -> str:
        return self._add_node("Gelu", values, domain="com.microsoft")

    def add_tensors(self, left: str, right: str) -> str:
        return self._add_node("Add", left, right)

    def apply_attention(self, queries: str, keys: str, values: str, bias: str) -> str:
        scale = (self.widths[queries] / self.head_count) ** -0.5
        by_head = (self._split_heads(queries, [0, 2, 1, 3]), self._split_heads(keys, [0, 2, 3, 1]))
        scores = self._add_node("FusedMatMul", *by_head, alpha=scale, domain="com.microsoft")
        attention = self._add_node("Softmax", self.add_tensors(scores, bias))
        context = self._add_node("MatMul", attention, self._split_heads(values, [0, 2, 1, 3]))
        return self._reshape_tensor(self._add_node("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])

    def compute_mean(self, values: str, weights: str) -> str:
        return self._add_node("MatMul", weights, values)

    def compute_deviation(self, values: str, weights: str) -> str:
        centered = self._add_node("Sub", values, self.compute_mean(values, weights))
        return self._add_node("Sqrt", self.compute_mean(self._add_node("Mul", centered, centered), weights))

    def _apply_weight(self, values: str, weight: np.ndarray) -> str:
        if not self.int8:
            return self._add_node("MatMul", values, self._store_tensor(weight.T))
        quantized, scales = quantize_weight(weight)
        operands = (values, self._store_tensor(quantized.T), self._store_tensor(scales))
        return self._add_node("DynamicQuantizeMatMul", *operands, domain="com.microsoft")

    def _split_heads(self, values: str, order: list[int]) -> str:
        return self._add_node("Transpose", self._reshape_tensor(values, [0, 0, self.head_count, -1]), perm=order)

    def _reshape_tensor(self, values: str, shape: list[int]) -> str:
        return self._add_node("Reshape", values, self._add_constant(np.array(shape, np.int64)))

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _store_parameters(self, name: str) -> tuple[str, str]:
        return self._store_tensor(self.weights[f"{name}.weight"]), self._store_tensor(self.weights[f"{name}.bias"])

    def _add_constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def _store_tensor(self, array: np.ndarray) -> str:
        self.weights_stream.write(bytes(-self.weights_stream.tell() % _ALIGNMENT))
        tensor = TensorProto(
            name=f"constant{len(self.constants)}",
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        location = {
            "location": Path(self.weights_stream.name).name,
            "offset": self.weights_stream.tell(),
            "length": array.nbytes,
        }
        for key, value in location.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights_stream.write(array.tobytes())
        self.constants.append(tensor)
        return tensor.name
