"""An ONNX graph's matrices and embeddings in 8 bits, in standard operators only.

ONNX Runtime's own `quantize_dynamic` has one scale for a whole batch of activations, and one for a whole table of
embeddings. A few tokens' outliers then cost all others their precision, and a text's result depends on its batch.
Here each token has a scale of its own.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

# Without VNNI, x86 adds two products of an activation and a weight in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_LARGEST = 127
_TINY = 1e-12


def quantize_graph(graph: GraphProto) -> None:
    """In place: every product with a stored matrix, and every lookup in one."""
    stored = {one.name: one for one in graph.initializer if one.data_type == TensorProto.FLOAT and len(one.dims) == 2}
    writer = _Writer(graph)
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in stored:
            writer.multiply(node.input[0], stored[node.input[1]], node.output[0])
        elif node.op_type == "Gather" and node.input[0] in stored and not any(one.i for one in node.attribute):
            writer.look_up(stored[node.input[0]], node.input[1], node.output[0])
        else:
            writer.nodes.append(node)
    del graph.node[:]
    graph.node.extend(writer.nodes)
    read = {name for node in graph.node for name in node.input}
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name in stored.keys() - read:
            del graph.initializer[i]


class _Writer:
    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.made: set[str] = set()

    def multiply(self, states: str, matrix: TensorProto, result: str) -> None:
        weights, weight_scales = self._rounded(matrix, 0, _LARGEST_WEIGHT)
        zero, one = self._constant("int8.zero", np.uint8(128)), self._constant("int8.one", np.float32(1))
        sizes = self._node("Abs", [states], f"{states}.sizes")
        most = self._node("ReduceMax", [sizes, self._constant("int8.axis", np.array([-1]))], f"{states}.most")
        most = self._node("Max", [most, self._constant("int8.tiny", np.float32(_TINY))], f"{states}.nonzero")
        scales = self._node("Div", [most, self._constant("int8.largest", np.float32(_LARGEST))], f"{states}.scales")
        steps = self._node("Div", [states, scales], f"{states}.steps")
        rounded = self._node("QuantizeLinear", [steps, one, zero], f"{states}.int8")
        sums = self._node("MatMulInteger", [rounded, weights, zero], f"{result}.sums")
        sums = self._node("Cast", [sums], f"{result}.float", to=TensorProto.FLOAT)
        self._node("Mul", [self._node("Mul", [sums, weight_scales], f"{result}.steps"), scales], result)

    def look_up(self, table: TensorProto, ids: str, result: str) -> None:
        rows, scales = self._rounded(table, 1, _LARGEST)
        rows = self._node("Gather", [rows, ids], f"{result}.rows")
        rows = self._node("Cast", [rows], f"{result}.float", to=TensorProto.FLOAT)
        self._node("Mul", [rows, self._node("Gather", [scales, ids], f"{result}.row_scales")], result)

    def _rounded(self, matrix: TensorProto, axis: int, largest: int) -> tuple[str, str]:
        """With a scale for each column, or along axis 1 for each row."""
        values, name = numpy_helper.to_array(matrix), f"{matrix.name}.{axis}"
        scales = np.abs(values).max(axis, keepdims=bool(axis)).clip(min=_TINY) / np.float32(largest)
        rounded = np.rint(values / scales).astype(np.int8)
        return self._constant(f"{name}.int8", rounded), self._constant(f"{name}.scales", scales)

    def _constant(self, name: str, values: Any) -> str:
        if name not in self.made:
            self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        self.made.add(name)
        return name

    def _node(self, operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Once, so that attention's three projections share their rounded input."""
        if output not in self.made:
            self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        self.made.add(output)
        return output
