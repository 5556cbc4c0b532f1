# Each of Base's functions of numbers, on hard values, on a `TorchArray` and on an `Array`.
# tests/kernels/test_random_rules.py runs it, fused and not.

module Operations

using PyBridge
using PyBridge: ExchangeError, TorchArray, postponing

function hard_values(T)
    sizes = T[
        0,
        nextfloat(T(0)),
        floatmin(T),
        sqrt(floatmin(T)),
        eps(T),
        0.001,
        0.3,
        0.5,
        1,
    ]
    push!(sizes, 1.5, 2, 2.5, 7, 30, 100, sqrt(floatmax(T)) * 2, floatmax(T), Inf)
    return [sizes; -sizes; T(NaN)]
end

"Those that Base exports, and that the tracer calls directly when they get `count` numbers."
function functions(count)
    found, types = Any[], NTuple{count, Float32}
    for name in names(Base)
        f = Base.isdeprecated(Base, name) || getglobal(Base, name)
        f isa Function && hasmethod(f, types) || continue
        arguments = Any[ones(Float32, count)...]
        PyBridge.is_arithmetic(f, arguments, which(f, types)) && push!(found, f)
    end
    return unique!(found)
end

as_number(result) = real(
    result isa Tuple ? last(result) : result,
) # Complex ones never fuse.

"One type for all the functions, so that the broadcast compiles once."
struct Call
    f::Any
end

(call::Call)(args...) = as_number(call.f(args...))

"Where Julia throws, as for `sqrt(-1)`, there is nothing to compare with."
function expected_of(@nospecialize(f), args...)
    try
        return as_number(f(args...))
    catch
        return missing
    end
end

is_near(::Missing, _, _) = true

function is_near(expected, found, T)
    isequal(expected, oftype(float(expected), found)) && return true
    return isfinite(expected) &&
        !(iszero(expected) && iszero(found)) && # whose signs differ
        isapprox(expected, found; rtol = max(8eps(T), 1.0e-13), atol = 2nextfloat(T(0)))
end

"""
Broadcast each function of `count` arguments over all the hard values, in one update. Returns the
names of those that ran, and a line for each that gave a wrong result. The others were refused.
"""
function compare(T, count, device, left_out = ())
    values = hard_values(T)
    arrays = count == 1 ?
        [values] :
        [repeat(values, length(values)), repeat(values; inner = length(values))]
    there = [TorchArray(lend(copy(A)).to(device)) for A in arrays]
    results = Pair{Any, Any}[]
    postponing() do _
        for f in functions(count)
            String(nameof(f)) in left_out && continue
            try
                push!(results, f => broadcast(Call(f), there...))
            catch err
                err isa ExchangeError && !occursin("StackOverflow", err.msg) || rethrow()
            end
        end
    end
    faults = Any[]
    for (f, result) in results
        wrong = Any[]
        for (found, args...) in zip(Array(result), arrays...)
            expected = expected_of(f, args...)
            is_near(expected, found, T) || push!(wrong, "$f$args is $found, not $expected")
        end
        isempty(wrong) ||
            push!(faults, "$(length(wrong)) times: " * join(first(wrong, 4), "; "))
    end
    return Any[String(nameof(f)) for (f, _) in results], faults
end

end
