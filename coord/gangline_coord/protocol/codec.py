"""Encodes and decodes messages. Decoding checks every field against its type."""

from typing import TypeVar

import msgspec
from msgspec.msgpack import Decoder, Encoder

from .messages import VERSION, Beat, FromCoordinator, FromMember, Hello, Message

_T = TypeVar("_T")


class ProtocolError(ValueError):
    """A message that breaks the protocol. Its text is a clause that can be shown to the sender."""


class _Versioned(msgspec.Struct):
    """The one field that a Hello has in every version, so that any version can be named."""

    version: int


_encoder = Encoder()
_from_coordinator: Decoder[FromCoordinator] = Decoder(FromCoordinator)
_from_member: Decoder[FromMember] = Decoder(FromMember)
_versioned = Decoder(_Versioned)
_hello = Decoder(Hello)
_beat = Decoder(Beat)


def encode(message: Message | Beat) -> bytes:
    return _encoder.encode(message)


def decode_from_coordinator(data: bytes) -> FromCoordinator:
    return _decode(_from_coordinator, data)


def decode_from_member(data: bytes) -> FromMember:
    return _decode(_from_member, data)


def decode_beat(data: bytes) -> Beat:
    return _decode(_beat, data)


def decode_hello(data: bytes) -> Hello:
    version = _decode(_versioned, data).version
    if version != VERSION:
        raise ProtocolError(
            f"the member speaks protocol version {version} and the coordinator version {VERSION}; "
            "install the same release of Gangline for both"
        )
    return _decode(_hello, data)


def _decode(decoder: Decoder[_T], data: bytes) -> _T:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise ProtocolError("a message is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"a message is malformed: {error!s:.200}") from None
