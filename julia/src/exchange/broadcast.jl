# Broadcasting into a handle.

using .Broadcast: Broadcasted

@inline as_base_does!(h, source) = invoke(
    Broadcast.materialize!,
    Tuple{Any, typeof(source)},
    h,
    source,
)

"`h` brought up to date, as a handle whose loops are vectorised."
@inline unhooked(h::PackedHandle) = (
    size(h);
    catch_up(h.lease);
    TensorHandle(h.data, h.lease)
)

Broadcast.broadcastable(h::PackedHandle) = unhooked(h)
Broadcast.broadcastable(part::ViewOf{TensorHandle}) = (catch_up(parent(part).lease); part)

@inline function Broadcast.materialize!(h::CopyHandle, source::Broadcasted)
    Broadcast.materialize!(unhooked(h), source)
    return h
end

@inline function Broadcast.materialize!(h::TensorHandle, source::Broadcasted)
    catch_up(h.lease)
    # Base vectorises only along the first axis, which in a convolution's kernel has 1 or 3 elements.
    ndims(h) > 1 && is_elementwise(source, size(h)) || return as_base_does!(h, source)
    flat = vec(h)
    as_base_does!(flat, flattened(source, h, flat))
    return h
end

@inline function Broadcast.materialize!(part::ViewOf{TensorHandle}, source::Broadcasted)
    catch_up(parent(part).lease)
    return as_base_does!(part, source)
end

# In an expanded tensor many indices name one element, which `h .+= 1` would change many times.
function Broadcast.materialize!(h::StridedHandle, source::Broadcasted)
    if !isempty(h) && any(map((n, stride) -> n > 1 && stride == 0, h.size, h.strides))
        throw(ReadOnlyError(
            "cannot broadcast into an expanded tensor, whose elements share memory. " *
                "Borrow `t.clone()` or the tensor that it was expanded from.",
        ))
    end
    return as_base_does!(h, source)
end

"The leaves of a `Broadcasted` of type `T`, as `leaf` of their expressions, joined by `node`."
function unrolled(leaf, node, T::Type, ex)
    T <: Broadcasted{<:Broadcast.DefaultArrayStyle} || return leaf(T, ex)
    types = fieldtypes(fieldtype(T, :args))
    return node(
        ex,
        [unrolled(leaf, node, types[i], :($ex.args[$i])) for i in eachindex(types)],
    )
end

# Generated, since inference gives up on recursion through an optimiser's deep expressions.

@generated function is_elementwise(source::Broadcasted, dims::Dims)
    return unrolled((_, parts) -> Expr(:call, :&, true, parts...), source, :source) do T, ex
        T <: Union{Array, TensorHandle} ?
            :(size($ex) == dims) :
            T <: Union{Number, RefValue}
    end
end

"`source` on vectors. `h` must become the destination itself, or Base would copy it as an alias."
@generated function flattened(source::Broadcasted, h, flat)
    return unrolled(
        (ex, parts) -> :(Broadcasted($ex.f, ($(parts...),))),
        source,
        :source,
    ) do T, ex
        T <: Union{Array, TensorHandle} ? :($ex === h ? flat : vec($ex)) : ex
    end
end
