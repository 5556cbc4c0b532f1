module PyBridgeBFloat16sExt

using BFloat16s: BFloat16
using PyBridge: PyBridge, DLPack, Libdl

PyBridge.to_python(x::BFloat16, how::PyBridge.Outbound) = PyBridge.to_python(
    Float32(x),
    how,
)

const DTYPE = DLPack.DLDataType(BFloat16, "bfloat")

DLPack.dtype_of(::Type{BFloat16}) = DTYPE

function __init__()
    DLPack.ELTYPES[DTYPE] = BFloat16
    Sys.ARCH === :x86_64 && PyBridge.libllvm_version.major == 18 && keep_stores_apart()
    return nothing
end

"""
On a processor with AVX-512 BF16, LLVM 18 merges the stores of a loop such as `BFloat16.(x ./ 3)` into
an instruction that it cannot select, and aborts the process. No result depends on that merging.
"""
function keep_stores_apart()
    parse = Libdl.dlsym(Libdl.dlopen(PyBridge.libllvm_path()), :LLVMParseCommandLineOptions)
    options = ["julia", "-combiner-store-merging=false"]
    return ccall(parse, Cvoid, (Cint, Ptr{Cstring}, Cstring), length(options), options, "")
end

end
