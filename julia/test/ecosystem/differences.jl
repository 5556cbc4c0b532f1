"The gradient of `f` at the array `x`, by central differences."
function differences(f, x; step = 1.0e-6)
    return map(CartesianIndices(x)) do i
        above, below = copy(x), copy(x)
        above[i] += step
        below[i] -= step
        (f(above) - f(below)) / 2step
    end
end
