import onnx
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles
from engine.graph.describe import describe


def parsed(inputs, body):
    """The files and description of a graph in ONNX's text form, whose output is `y`."""
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => () {{ {body} }}'
    proto = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text))
    proto.graph.output.extend(value for value in proto.graph.value_info if value.name == "y")
    return OnnxFiles(proto.SerializeToString()), describe(ir.from_proto(proto))
