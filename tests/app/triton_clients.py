"""Triton's own clients for HTTP and gRPC, with what differs between them made alike, so that one test runs on both."""

from concurrent.futures import Future

import tritonclient.grpc
import tritonclient.http
from google.protobuf.message import Message
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from engine.tensors.dtypes import DTYPES


def _input(module, name, array):
    datatype = "BF16" if array.dtype == DTYPES["bfloat16"] else np_to_triton_dtype(array.dtype)
    return module.InferInput(name, list(array.shape), datatype), array.astype(triton_to_np_dtype(datatype))


def plain(message):
    """A message in the form of HTTP's JSON. Protobuf's own JSON would turn 64-bit numbers into text."""

    def convert(field, value):
        if isinstance(value, Message):
            return plain(value)
        if not isinstance(value, int | float | str | bytes):
            return [convert(field, item) for item in value]
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    fields = [field for field in message.DESCRIPTOR.fields if not field.has_presence or message.HasField(field.name)]
    return {field.name: convert(field, getattr(message, field.name)) for field in fields}


class HttpClient(tritonclient.http.InferenceServerClient):
    def __init__(self, service):
        super().__init__(service.url.removeprefix("http://"), concurrency=8)

    def input(self, name, array, binary=True):
        tensor, array = _input(tritonclient.http, name, array)
        return tensor.set_data_from_numpy(array, binary or tensor.datatype() == "BF16")

    def output(self, name, binary=True, classes=0):
        return tritonclient.http.InferRequestedOutput(name, binary, classes)

    def response(self, result):
        return result.get_response()

    def infer_together(self, model, requests, version):
        calls = [self.async_infer(model, inputs, version) for inputs in requests]
        return [call.get_result() for call in calls]


class GrpcClient(tritonclient.grpc.InferenceServerClient):
    """It has only binary tensors."""

    def __init__(self, service):
        super().__init__(service.grpc_address)

    def input(self, name, array, binary=True):
        tensor, array = _input(tritonclient.grpc, name, array)
        return tensor.set_data_from_numpy(array)

    def output(self, name, binary=True, classes=0):
        return tritonclient.grpc.InferRequestedOutput(name, classes)

    def response(self, result):
        return plain(result.get_response())

    def infer_together(self, model, requests, version):
        futures = [Future() for _ in requests]
        for inputs, future in zip(requests, futures, strict=True):
            self.async_infer(model, inputs, lambda result, error, to=future: to.set_result(error or result), version)
        return [future.result() for future in futures]

    def get_server_metadata(self):
        return plain(super().get_server_metadata())

    def get_model_metadata(self, *model):
        return plain(super().get_model_metadata(*model))

    def get_model_config(self, *model):
        return plain(super().get_model_config(*model).config)

    def get_inference_statistics(self, *model):
        return plain(super().get_inference_statistics(*model))

    def get_model_repository_index(self):
        return plain(super().get_model_repository_index())["models"]


CLIENTS = [HttpClient, GrpcClient]
