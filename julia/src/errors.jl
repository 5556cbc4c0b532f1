"An error whose message names the cause and the cure."
abstract type BridgeError <: Exception end

function Base.showerror(io::IO, err::BridgeError)
    return print(io, nameof(typeof(err)), ": ", err.msg)
end

"A value cannot cross between Julia and Python in the way that was asked."
struct ExchangeError <: BridgeError
    msg::String
end

"Memory ran out twice, with a `reclaim` in between. The message says what holds it."
struct MemoryExhaustedError <: BridgeError
    msg::String
end

"A handle or an `Object` was used after its release."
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

"A task needed Python on a thread that cannot enter it."
struct ThreadError <: BridgeError
    msg::String
end
