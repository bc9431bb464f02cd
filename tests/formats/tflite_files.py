"""Writes small TFLite files."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils


class Graph:
    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT(version=3, operatorCodes=[], subgraphs=[])
        self.model.buffers = self.model.buffers or [schema.BufferT()]
        self.index, self.graph = len(self.model.subgraphs), schema.SubGraphT(tensors=[], inputs=[], operators=[])
        self.graph.outputs = []
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        kind, name = getattr(schema.TensorType, dtype.upper()), f"tensor {len(self.graph.tensors)}"
        tensor = schema.TensorT(**{"shape": list(shape), "type": kind, "name": name} | fields)
        if scale is not None:
            scales = np.ravel(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *args, **fields):
        self.graph.inputs.append(self.tensor(*args, **fields))
        return self.graph.inputs[-1]

    def constant(self, value, **fields):
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int32)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(array.shape, array.dtype.name, buffer=len(self.model.buffers) - 1, **fields)

    def apply(self, name, inputs, outputs=None, options=None, intermediates=None, **fields):
        """`options` names their table, without the suffix. A name that is no builtin operator's is a custom one."""
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=1, customCode=name)
        )
        outputs = [self.tensor()] if outputs is None else outputs
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs, intermediates=intermediates)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(operator)
        return outputs[0] if outputs else None

    def save(self, folder, *outputs):
        self.graph.outputs = list(outputs)
        flatbuffer_utils.write_model(self.model, str(folder / "model.tflite"))
        return folder / "model.tflite"
