# What the tests of torch inside Julia's AD share.

const WITH_PYTHONCALL = false

include("../helpers.jl")

const rng = Xoshiro(0)
const nn = torch.nn

torch.manual_seed(0)

"The gradient of `f` at the array `x`, by central differences."
function differences(f, x; step = 1.0e-6)
    return map(CartesianIndices(x)) do i
        above, below = copy(x), copy(x)
        above[i] += step
        below[i] -= step
        (f(above) - f(below)) / 2step
    end
end
