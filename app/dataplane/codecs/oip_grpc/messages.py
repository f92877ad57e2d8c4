"""The message classes of `inference.proto`.

They have a descriptor pool of their own, since `tritonclient` puts the same names in the default one. They come from a
descriptor set and not from generated code, which would refuse any protobuf older than its compiler.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from app.errors import bad_request
from engine.errors import GraphferryError

POOL = DescriptorPool()
POOL.Add(FileDescriptorSet.FromString(Path(__file__).with_name("inference.binpb").read_bytes()).file[0])
SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")


@cache
def message_class(name: str) -> Any:
    return GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


def parse(name: str, data: bytes) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        raise malformed(name) from None


def malformed(name: str) -> GraphferryError:
    return bad_request(f"The message is not a valid {name}. Check the client's .proto file, and that text is UTF-8.")
