module PyBridgeBFloat16sExt

using BFloat16s: BFloat16
using PyBridge: PyBridge, DLPack

PyBridge.to_python(x::BFloat16, how::PyBridge.Outbound) = PyBridge.to_python(
    Float32(x),
    how,
)

const DTYPE = DLPack.DLDataType(BFloat16, "bfloat")

DLPack.dtype_of(::Type{BFloat16}) = DTYPE

__init__() = DLPack.ELTYPES[DTYPE] = BFloat16

end
