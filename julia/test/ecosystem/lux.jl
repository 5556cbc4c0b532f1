using ChainRulesCore, Lux, Optimisers, PyBridge, Random, Test, Zygote
using PyBridge: ExchangeError, TorchFunction, TorchLayer

include("ad_helpers.jl")

@testset "torch inside Julia's AD" begin
    @testset "a Lux chain's gradients match finite differences" begin
        middle = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.GELU()).double()
        chain = Chain(Dense(3 => 4, tanh), TorchLayer(middle), Dense(5 => 2))
        ps, st = f64(Lux.setup(rng, chain))
        x = randn(rng, 3, 6)
        flat, rebuild = destructure(ps)
        loss(ps, x) = sum(abs2, first(chain(x, ps, st)))
        of_ps, of_x = Zygote.gradient(loss, ps, x)
        @test length(flat) == Lux.parameterlength(chain) == 16 + 35 + 12
        @test first(destructure(of_ps)) ≈
            differences(p -> loss(rebuild(p), x), flat) rtol = 1.0e-6
        @test of_x ≈ differences(x -> loss(ps, x), x) rtol = 1.0e-6
    end

    @testset "running statistics are Lux state, and test mode uses them" begin
        norm, reference = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        layer = TorchLayer(norm)
        ps, st = Lux.setup(rng, layer)
        x = randn(rng, Float32, 3, 8)
        y, after = layer(x, ps, st)
        @test y == borrow(reference(x))
        @test after.buffers.running_mean == borrow(reference.running_mean)
        @test iszero(st.buffers.running_mean) && iszero(borrow(norm.running_mean))
        @test first(layer(x, ps, Lux.testmode(after))) == borrow(reference.eval()(x))
        @test norm.training

        PyBridge.load_weights!(layer, merge(ps, after.buffers))
        @test borrow(norm.running_var) == borrow(reference.running_var)
        @test_throws "must have (3,)" PyBridge.load_weights!(
            layer,
            (bias = ones(3), weight = ones(2)),
        )
        @test iszero(borrow(norm.bias))
    end

    @testset "a chain trains with flat memory" begin
        middle = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8))
        chain = Chain(Dense(2 => 8, tanh), TorchLayer(middle), Dense(8 => 1))
        ps, st = Lux.setup(rng, chain)
        x = randn(rng, Float32, 2, 256) # 2 MiB for each activation in torch
        y = sin.(x[1:1, :]) .* x[2:2, :]
        state = Optimisers.setup(Adam(0.003), ps)
        losses, resident, lent = Float32[], Int[], Int[]
        # Julia's heap takes some hundreds of steps to settle after Zygote has compiled.
        @scope for _ in 1:1200
            loss, (gradient,) = Zygote.withgradient(
                p -> sum(abs2, first(chain(x, p, st)) - y),
                ps,
            )
            Optimisers.update!(state, ps, gradient)
            push!(losses, loss)
            push!(resident, fixtures.resident_bytes())
            push!(lent, PyBridge.stats().lent)
        end
        # The median, since Adam's loss has spikes.
        @test sort(last(losses, 101))[51] < first(losses) / 20
        @test allequal(lent)
        # A graph left at each step would add 600 MiB between these windows.
        @test maximum(resident[1051:1200]) - maximum(resident[751:900]) < 60 * 2^20
    end

    pyrun(
        """
    def watched(x):
        hidden = x.sin()
        watch(hidden)
        return hidden * hidden
    """,
    )
    x = randn(rng, 4)

    @testset "the graph goes with the pullback, or with the scope" begin
        f = TorchFunction(pyvalue("watched"))
        GC.enable(false)
        _, back = Zygote.pullback(f, x)
        @test fixtures.count_watched() == 1
        @test only(back(ones(4))) ≈ sin.(2x)
        @test fixtures.count_watched() == 0
        @test_throws "retain_graph" back(ones(4))
        @scope (Zygote.pullback(f, x); nothing)
        @test fixtures.count_watched() == 0
        @test f(x) ≈ sin.(x).^2
        @test fixtures.count_watched() == 0
        GC.enable(true)

        retaining = TorchFunction(pyvalue("watched"); retain_graph = true)
        jacobian = @scope only(Zygote.jacobian(retaining, x))
        @test [jacobian[i, i] for i in 1:4] ≈ sin.(2x)
        @test fixtures.count_watched() == 0
    end

    @testset "numbers, constants and nested results" begin
        f = TorchFunction(pyvalue(
            "lambda x, a, n: ((a * x**n).sum(), (x.cos(), x.argmax()))",
        ))
        total(x, a) = (y = f(x, a, 3); y[1] + sum(y[2][1]))
        of_x, of_a = Zygote.gradient(total, x, 0.5)
        @test of_x ≈ 1.5 .* x.^2 .- sin.(x)
        @test of_a ≈ sum(x.^3)
        @test only(Zygote.gradient(x -> f(x, 0.5, 3)[1], x)) ≈ 1.5 .* x.^2

        lstm = TorchFunction(nn.LSTM(2, 3).double())
        weights, sequence = PyBridge.weights(lstm), randn(rng, 2, 1, 5)
        cell(w) = sum(lstm(merge(weights, (weight_hh_l0 = w,)), sequence)[2][2])
        found = only(Zygote.gradient(cell, weights.weight_hh_l0))
        @test found ≈ differences(cell, weights.weight_hh_l0) rtol = 1.0e-6
    end

    @testset "a write to the weights before the pullback is an error" begin
        f = TorchFunction(nn.Linear(4, 4).double())
        for write! in (w -> w .*= -1, w -> w[3] += 1.0e-9, reverse!)
            weights = PyBridge.weights(f)
            _, back = rrule(f, weights, x)
            write!(weights.weight)
            @test_throws "between the forward and the backward" back(ones(4))
        end
    end

    @testset "never silent zeros" begin
        detached = TorchFunction(pyvalue("lambda x: x.detach().sin()"))
        @test_throws "detach" Zygote.gradient(x -> sum(detached(x)), x)
        sine, tf = torch.sin, TorchFunction(torch.sin)
        @test_throws ExchangeError Zygote.gradient(x -> sum(borrow(sine(x))), x)
        @test_throws ExchangeError Zygote.gradient(x -> sum(borrow(lend(x))), x)
        @test_throws ExchangeError Zygote.gradient(x -> sum(tf(Ref(x))), x)
        rows = torch.ones(2, 4)
        @test_throws ExchangeError Zygote.gradient(x -> sum(tf(rows[0]) .* x), x)
        @test_throws "ChainRules-based" Zygote.ForwardDiff.gradient(x -> sum(tf(x)), x)
        inner(x) = sum(only(Zygote.gradient(x -> sum(tf(x)), x)))
        @test_throws "only a first derivative" Zygote.gradient(inner, x)
    end
end
