"""
Lets one collection free the tensor behind an array from DLPack.jl's `from_dlpack`.

DLPack.jl keeps the tensor's wrapper in a table until the array's finalizer has run. So the wrapper outlives
the array by one collection, and if an earlier one saw the array alive, the wrapper is old by then. Here a
lease takes the wrapper's place.
"""
module PyBridgeDLPackExt

using DLPack: WRAPS_POOL
using PyBridge: PyBridge

# From Julia 1.11 a reshape shares the array's memory, and does not keep the array.
memory_of(array) = VERSION >= v"1.11" && array isa Array ? array.ref.mem : array

function take_over_wrappers()
    for (reference, wrapper) in PyBridge.entries(WRAPS_POOL)
        array = reference.value
        array !== nothing && PyBridge.isforeign(wrapper) || continue
        isempty(array) ||
            PyBridge.isreleased(wrapper) ||
            (WRAPS_POOL[reference] = PyBridge.lease_while_alive(memory_of(array), wrapper))
    end
    return nothing
end

function __init__()
    push!(PyBridge.BEFORE_COLLECTION, take_over_wrappers)
    push!(PyBridge.ATTACHMENTS, WRAPS_POOL)
    return nothing
end

end
