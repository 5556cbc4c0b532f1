# Base decides that two arrays alias when one of their `dataids` is equal, which is enough for
# `Array`s. Borrows may overlap without starting at the same address, so a handle's id is the
# range that it spans, and ids that overlap are equal. Views and other wrappers pass the id on.

struct Span
    start::UInt
    stop::UInt # exclusive
end

function Span(array::Array)
    start = UInt(pointer(array))
    return Span(start, start + length(array) * Base.elsize(array))
end

Base.:(==)(a::Span, b::Span) = a.start < b.stop && b.start < a.stop
Base.:(==)(span::Span, address::UInt) = span.start <= address < span.stop
Base.:(==)(address::UInt, span::Span) = span == address

dataids(h::Handle) = (Span(h.data),)

# An `Array`'s id is only its start, which misses a slice of it that was lent and borrowed back.
for H in (Handle, ViewOf{Handle}), A in (Array, ViewOf{Array})
    @eval begin
        mightalias(h::$H, array::$A) = Span(parent(h).data) == Span(parent(array))
        mightalias(array::$A, h::$H) = mightalias(h, array)
    end
end
