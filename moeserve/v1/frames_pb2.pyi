from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KIND_UNSPECIFIED: _ClassVar[Kind]
    KIND_HELLO: _ClassVar[Kind]
    KIND_FORWARD: _ClassVar[Kind]
    KIND_RELEASE: _ClassVar[Kind]
    KIND_OK: _ClassVar[Kind]
    KIND_WORKING: _ClassVar[Kind]
    KIND_INVALID: _ClassVar[Kind]
    KIND_UNAUTHENTICATED: _ClassVar[Kind]
    KIND_WRONG_MODEL: _ClassVar[Kind]
    KIND_OVERLOADED: _ClassVar[Kind]
    KIND_MOVED: _ClassVar[Kind]
    KIND_UNAVAILABLE: _ClassVar[Kind]
KIND_UNSPECIFIED: Kind
KIND_HELLO: Kind
KIND_FORWARD: Kind
KIND_RELEASE: Kind
KIND_OK: Kind
KIND_WORKING: Kind
KIND_INVALID: Kind
KIND_UNAUTHENTICATED: Kind
KIND_WRONG_MODEL: Kind
KIND_OVERLOADED: Kind
KIND_MOVED: Kind
KIND_UNAVAILABLE: Kind

class Header(_message.Message):
    __slots__ = ("kind", "size", "layer", "tokens", "fp8", "caller", "address", "shared")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FP8_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    kind: Kind
    size: int
    layer: int
    tokens: int
    fp8: bool
    caller: int
    address: int
    shared: bool
    def __init__(self, kind: _Optional[_Union[Kind, str]] = ..., size: _Optional[int] = ..., layer: _Optional[int] = ..., tokens: _Optional[int] = ..., fp8: bool = ..., caller: _Optional[int] = ..., address: _Optional[int] = ..., shared: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("version", "token", "fingerprint", "slice_start", "slice_stop", "nixl_agent", "nixl_device", "window_pid", "window_fd", "window_name", "window_socket")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SLICE_START_FIELD_NUMBER: _ClassVar[int]
    SLICE_STOP_FIELD_NUMBER: _ClassVar[int]
    NIXL_AGENT_FIELD_NUMBER: _ClassVar[int]
    NIXL_DEVICE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_PID_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FD_FIELD_NUMBER: _ClassVar[int]
    WINDOW_NAME_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SOCKET_FIELD_NUMBER: _ClassVar[int]
    version: int
    token: str
    fingerprint: str
    slice_start: int
    slice_stop: int
    nixl_agent: bytes
    nixl_device: int
    window_pid: int
    window_fd: int
    window_name: str
    window_socket: bool
    def __init__(self, version: _Optional[int] = ..., token: _Optional[str] = ..., fingerprint: _Optional[str] = ..., slice_start: _Optional[int] = ..., slice_stop: _Optional[int] = ..., nixl_agent: _Optional[bytes] = ..., nixl_device: _Optional[int] = ..., window_pid: _Optional[int] = ..., window_fd: _Optional[int] = ..., window_name: _Optional[str] = ..., window_socket: bool = ...) -> None: ...
