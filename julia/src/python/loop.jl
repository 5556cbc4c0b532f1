# `@scope for`, which also releases the items that it takes from Python.

"Whether iterating `x` takes items from Python, if only through `enumerate`, `zip` or their like."
draws_from_python(::Object) = true
draws_from_python(x::Iterators.Zip) = any(draws_from_python, x.is)
draws_from_python(x::Base.Generator) = draws_from_python(x.iter)

function draws_from_python(x::T) where {T}
    # A mutable one, such as `Stateful`, may hold an item from one turn to the next.
    parentmodule(T) === Iterators && !ismutable(x) || return false
    return any(draws_from_python, ntuple(i -> getfield(x, i), fieldcount(T)))
end

"The scopes of a loop under `@scope`. An item from Python, and its unpacking, belong to their turn's."
Base.@kwdef mutable struct Loop
    turn::Union{
        Nothing,
        Scope,
    } = nothing # opened for an item, and not yet taken by the body
    whole::Union{Nothing, Scope} = nothing # has Python's iterator
end

struct Turns{I}
    items::I
    loop::Loop
end

turns(items, loop::Loop) = draws_from_python(items) ? Turns(items, loop) : items

function Base.iterate((; items, loop)::Turns, state...)
    turn = loop.turn = open_scope()
    step = iterate(items, state...)
    step === nothing && return nothing
    loop.whole = @something loop.whole Scope(turn.parent)
    leaving(turn, last(step))
    guarded(() -> pass_result(turn, loop.whole))
    return step
end

open_turn(loop::Loop) = (
    turn = loop.turn;
    loop.turn = nothing;
    @something turn open_scope()
)

@inline function end_loop(loop::Loop)
    loop.turn === loop.whole === nothing && return nothing
    return disable_sigint() do
        foreach(scope -> scope === nothing || close_scope(scope), (loop.turn, loop.whole))
    end
end

function scoped_for(head::Expr, body)
    loop = gensym(:loop)
    # Of several ranges, only the last gives an item that lasts one turn.
    outer..., (pattern, items) = [
        range.args
        for range in (head.head === :block ? head.args : [head])
        if range isa Expr
    ]
    ranges = [
        Expr(:(=), args...)
        for args in [outer; [[pattern, :($turns($items, $loop))]]]
    ]
    each = scoped(Expr(:block, body, nothing), :($open_turn($loop)))
    return quote
        local $loop = $Loop()
        try
            $(Expr(:for, Expr(:block, ranges...), each))
        finally
            $end_loop($loop)
        end
    end
end
