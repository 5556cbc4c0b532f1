module PyBridgeBFloat16sExt

using BFloat16s: BFloat16
using PyBridge: PyBridge

PyBridge.to_python(x::BFloat16, how::PyBridge.Outbound) = PyBridge.to_python(
    Float32(x),
    how,
)

__init__() = PyBridge.DLPack.register_eltype!(BFloat16, "bfloat")

end
