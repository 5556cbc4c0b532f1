# Optimisers.jl and Optim.jl, unmodified, on `TorchArray`s on the device that the argument names.

using Optim: Optim
using Optimisers
using PyBridge
using PyBridge: TorchArray
using Random
using Test

const DEVICE = only(ARGS)
const torch = PyBridge.pyimport("torch")

there(A) = TorchArray(lend(copy(A)).to(DEVICE))

include("../../../benchmarks/device/rules.jl")

@testset "TorchArray in the ecosystem" begin
    @testset "every rule is tried" begin
        defined = filter(names(Optimisers)) do name
            value = Base.isdeprecated(Optimisers, name) || getglobal(Optimisers, name)
            value isa Type && value <: AbstractRule && !isabstracttype(value)
        end
        @test defined ⊆ map(nameof ∘ typeof, RULES)
    end

    @testset "$rule" for rule in RULES
        @test distance_from_array(rule, there) < 1.0e-5
    end

    @testset "half-precision and complex weights" begin
        @test distance_from_array(Adam(), there, ComplexF32) < 1.0e-5
        x = there(ones(Float16, 3))
        Optimisers.update!(
            Optimisers.setup(Adam(0.25), x),
            x,
            there(fill(Float16(1.0e-5), 3)),
        )
        @test Array(x) ≈ fill(0.75, 3) atol = 1.0e-3
    end

    @testset "`update` leaves its arguments alone" begin
        x = there(ones(Float32, 3))
        state = Optimisers.setup(Momentum(0.5), x)
        _, moved = Optimisers.update(state, x, x)
        @test (Array(x), Array(state.state), Array(moved)) ==
            (ones(3), zeros(3), fill(0.5, 3))
    end

    torch.manual_seed(0)
    x = torch.randn(16, 3; device = DEVICE)
    loss(model) = model(x).sub(x.sum(1; keepdim = true)).square().mean()
    fresh() = Objective(torch.nn.Linear(3, 1).to(DEVICE), loss; on_device = true)

    @testset "named parameters" begin
        obj = fresh()
        state = Optimisers.setup(Adam(0.05), obj.named_parameters)
        for _ in 1:300
            obj()
            Optimisers.update!(state, obj.named_parameters, obj.named_gradients)
        end
        @test Array(obj.parameters) ≈ [1, 1, 1, 0] atol = 1.0e-3
    end

    @testset "L-BFGS" begin
        obj = fresh()
        problem = Optim.NLSolversBase.only_fg!(PyBridge.fg!(obj))
        for start in (copy(obj.parameters), zero(obj.parameters))
            result = Optim.optimize(
                problem,
                start,
                Optim.LBFGS(),
                Optim.Options(g_abstol = 1.0e-5),
            )
            @test Optim.minimizer(result) isa TorchArray
            @test Array(Optim.minimizer(result)) ≈ [1, 1, 1, 0] atol = 1.0e-3
        end
    end
end
