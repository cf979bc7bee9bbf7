from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
DTYPE_BFLOAT16: DType
DTYPE_FLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_INT32: DType
DTYPE_INT64: DType

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("layer", "hidden", "topk_ids", "topk_weights", "fingerprint", "timeout_ms", "caller")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    TOPK_IDS_FIELD_NUMBER: _ClassVar[int]
    TOPK_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    layer: int
    hidden: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    fingerprint: str
    timeout_ms: int
    caller: int
    def __init__(self, layer: _Optional[int] = ..., hidden: _Optional[_Union[Tensor, _Mapping]] = ..., topk_ids: _Optional[_Union[Tensor, _Mapping]] = ..., topk_weights: _Optional[_Union[Tensor, _Mapping]] = ..., fingerprint: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., caller: _Optional[int] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("output",)
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("known_version",)
    KNOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    known_version: str
    def __init__(self, known_version: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("version", "model", "slices", "shards")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    version: str
    model: Model
    slices: _containers.RepeatedCompositeFieldContainer[Slice]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    def __init__(self, version: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[Slice, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "fingerprint", "family", "experts", "top_k", "hidden", "intermediate", "layers", "activation", "bias", "weight_on_input")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    INTERMEDIATE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_ON_INPUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    family: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    activation: Activation
    bias: bool
    weight_on_input: bool
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., family: _Optional[str] = ..., experts: _Optional[int] = ..., top_k: _Optional[int] = ..., hidden: _Optional[int] = ..., intermediate: _Optional[int] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., bias: bool = ..., weight_on_input: bool = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("number", "format", "fp8_activations", "ue8m0", "static_activations")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FP8_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    UE8M0_FIELD_NUMBER: _ClassVar[int]
    STATIC_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    number: int
    format: str
    fp8_activations: bool
    ue8m0: bool
    static_activations: bool
    def __init__(self, number: _Optional[int] = ..., format: _Optional[str] = ..., fp8_activations: bool = ..., ue8m0: bool = ..., static_activations: bool = ...) -> None: ...

class Activation(_message.Message):
    __slots__ = ("limit", "alpha", "up_offset")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    UP_OFFSET_FIELD_NUMBER: _ClassVar[int]
    limit: float
    alpha: float
    up_offset: float
    def __init__(self, limit: _Optional[float] = ..., alpha: _Optional[float] = ..., up_offset: _Optional[float] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("id", "slice", "address", "experts")
    class ExpertsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: ExpertIds
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[ExpertIds, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    slice: int
    address: str
    experts: _containers.MessageMap[int, ExpertIds]
    def __init__(self, id: _Optional[int] = ..., slice: _Optional[int] = ..., address: _Optional[str] = ..., experts: _Optional[_Mapping[int, ExpertIds]] = ...) -> None: ...

class ExpertIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...
