"An error whose message names the cause and the cure."
abstract type BridgeError <: Exception end

function Base.showerror(io::IO, err::BridgeError)
    return print(io, nameof(typeof(err)), ": ", err.msg)
end

"A value cannot be passed to the other language, or a `TorchArray` cannot compute, as was asked."
struct ExchangeError <: BridgeError
    msg::String
end

"Memory ran out twice, with a `reclaim` in between. The message says what holds it."
struct MemoryExhaustedError <: BridgeError
    msg::String
end

"A handle, an `Object` or an `Objective` was used after it was released or its scope had ended."
struct ReleasedError <: BridgeError
    msg::String
end

"A write was aimed at memory that must not be written."
struct ReadOnlyError <: BridgeError
    msg::String
end

"Python, or the Python half of the bridge, is missing or does not fit."
struct SetupError <: BridgeError
    msg::String
end

"A task needed Python on a thread that cannot call it, such as one of Julia's worker threads."
struct ThreadError <: BridgeError
    msg::String
end
