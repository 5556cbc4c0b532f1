"""
A list threaded through the fields `Before` and `After` of its own nodes.

Adding and removing take constant time, as with a vector. But a minor collection scans all of an old
vector that has one young element, and here only that element's neighbours.
"""
mutable struct Chain{T, Before, After}
    last::Union{Nothing, T}
    Chain{T, Before, After}() where {T, Before, After} = new(nothing)
end

# One branch for each type: storing a `Union` would be checked at run time.
@inline link!(node, field::Symbol, target) = target === nothing ?
    setfield!(node, field, nothing) :
    setfield!(node, field, target)

function Base.push!(chain::Chain{T, Before, After}, node::T) where {T, Before, After}
    last = chain.last
    link!(node, Before, last)
    last === nothing || link!(last, After, node)
    link!(chain, :last, node)
    return chain
end

function Base.delete!(chain::Chain{T, Before, After}, node::T) where {T, Before, After}
    before, after = getfield(node, Before), getfield(node, After)
    before === nothing || link!(before, After, after)
    after === nothing ? link!(chain, :last, before) : link!(after, Before, before)
    link!(node, Before, nothing)
    link!(node, After, nothing)
    return chain
end

Base.isempty(chain::Chain) = chain.last === nothing
Base.last(chain::Chain{T}) where {T} = chain.last::T

# From the newest to the oldest.
function Base.iterate(chain::Chain{T, Before}, node = chain.last) where {T, Before}
    return node === nothing ? nothing : (node, getfield(node, Before))
end

Base.IteratorSize(::Type{<:Chain}) = Base.SizeUnknown()
