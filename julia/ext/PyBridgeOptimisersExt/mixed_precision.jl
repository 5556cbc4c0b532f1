# `MixedPrecision` steps a master copy, and overwrites the weights with it. torch may have written to
# them since, as by `load_state_dict`, pruning or clamping. Each element that is no longer its master
# copy, rounded, has been written, and so replaces it.

function take_in_writes!(::Optimisers.MixedPrecision, state, x)
    master, dtype = first(state), PyBridge.stored_dtype(x isa Widened ? x.parent : x)
    rounded = get(ROUNDINGS, dtype, Base.Fix1(oftype, zero(eltype(x))))
    master .= newest.(rounded, master, x)
    return nothing
end

take_in_writes!(rule, state, x) = nothing

const TorchsMemory = Union{Borrowed, Widened}

function Optimisers.apply!(rule::Optimisers.MixedPrecision, state, x::TorchsMemory, dx)
    take_in_writes!(rule, state, x)
    return invoke(Optimisers.apply!, Tuple{typeof(rule), Any, Any, Any}, rule, state, x, dx)
end

const ROUNDINGS = Dict(
    "float16" => x -> Float16(Float32(x)),
    "bfloat16" => x -> PyBridge.round_to_bfloat16(Float32(x)),
)

newest(rounded::F, master, x) where {F} = rounded(master) == x ? master : oftype(master, x)
