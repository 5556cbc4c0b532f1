"""
Optim starts from a copy of a handle. It expects `copy` and `similar` to keep an array's type, and its
start to stay as it was, while each evaluation of an `Objective` moves `obj.parameters`.
"""
module PyBridgeOptimExt

using Optim: Optim
using PyBridge: Handle, rewrap_unionall, unwrap_unionall

"The argument types of `method`, with a handle as the last array, which is the start."
function with_handle(method::Method)
    given = unwrap_unionall(method.sig).parameters[2:end]
    types = Any[rewrap_unionall(T, method.sig) for T in given]
    start = findlast(T -> T isa Type && T <: AbstractArray, types)
    return start === nothing ? nothing : (setindex!(types, Handle, start), start)
end

# One method for each of Optim's, since any wider one would be ambiguous with some of them.
for (types, start) in unique(filter(!isnothing, map(with_handle, methods(Optim.optimize))))
    names = [Symbol(:argument, i) for i in eachindex(types)]
    @eval function Optim.optimize($(map((x, T) -> :($x::$T), names, types)...); options...)
        $(names[start]) = Array($(names[start]))
        return Optim.optimize($(names...); options...)
    end
end

end
