"""A gRPC inference request as bytes, and reading its answer, for any server of the Open Inference Protocol."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from engine.tensors.dtypes import Array
from tests.support.protocols import DATATYPES

GRPC = "gRPC"
METHOD = "/inference.GRPCInferenceService/ModelInfer"
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


@dataclass(frozen=True)
class GrpcRequest:
    address: str
    """As `host:port`."""
    body: bytes

    def send(self) -> Array:
        with grpc.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(METHOD)
            return self.read(call(self.body))

    def read(self, reply: bytes) -> Array:
        """Gives the one output, which is float32."""
        response = service_pb2.ModelInferResponse.FromString(reply)
        (output,), (data,) = response.outputs, response.raw_output_contents
        return np.frombuffer(data, np.float32).reshape(output.shape)


def grpc_request(address: str, model: str, inputs: Mapping[str, Array]) -> GrpcRequest:
    message = service_pb2.ModelInferRequest(
        model_name=model, raw_input_contents=map(np.ndarray.tobytes, inputs.values())
    )
    for name, array in inputs.items():
        message.inputs.add(name=name, datatype=DATATYPES[array.dtype.name], shape=array.shape)
    return GrpcRequest(address, message.SerializeToString())
