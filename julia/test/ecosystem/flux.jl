# With the argument `Lux`, that is loaded too, and the layer is one for both.

"Lux" in ARGS && @eval import Lux
using Flux, Functors, PyBridge, Random, Test
using PyBridge: TorchFunction, TorchLayer

include("ad_helpers.jl")

@testset "Flux and Functors" begin
    @testset "the bridge's objects are leaves" begin
        obj = Objective(fixtures.linear_model(), fixtures.squared_error)
        x, y = ones(Float32, 2, 4), ones(Float32, 1, 4)
        held = (obj, PyBridge.fg!(obj, x, y), torch, TorchFunction(torch.tanh), [torch])
        model = (; held, w = ones(Float32, 2), t = borrow(torch.ones(2)))
        doubled = fmap(leaf -> leaf isa Array{Float32} ? 2leaf : leaf, model)
        @test doubled.w == [2, 2] && all(doubled.held[1:4] .=== held[1:4])
        @test fmap(size, obj.named_parameters) == Dict("weight" => (2, 1), "bias" => (1,))
        @test f64(model).w isa Vector{Float64}
        @test Flux.trainables(model) == [model.w, model.t]
        @test Flux.state(model).held[1] == ()
        state = Flux.setup(Descent(0.5), model)
        Flux.update!(state, model, (; held = nothing, w = ones(2), t = ones(2)))
        @test model.w == model.t == [0.5, 0.5]
    end

    @testset "a chain's gradients match finite differences" begin
        middle = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.GELU())
        chain = trainmode!(f64(Chain(
            Dense(3 => 4, tanh),
            TorchLayer(middle),
            Dense(5 => 2),
        )))
        x = randn(rng, 3, 6)
        flat, rebuild = Flux.destructure(chain)
        of_chain, of_x = Flux.gradient((m, x) -> sum(abs2, m(x)), chain, x)
        @test length(flat) == 16 + 35 + 12
        @test first(Flux.destructure(of_chain)) ≈
            differences(p -> sum(abs2, rebuild(p)(x)), flat) rtol = 1.0e-6
        @test of_x ≈ differences(x -> sum(abs2, chain(x)), x) rtol = 1.0e-6
        @test occursin(r"TorchLayer\(\), +# 35 parameters", repr(MIME("text/plain"), chain))
    end

    @testset "it trains as torch does, and goes back into the module" begin
        make() = (torch.manual_seed(1); nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        ours, theirs = make(), make()
        layer, optimiser = TorchLayer(ours), torch.optim.SGD(theirs.parameters(); lr = 0.01)
        start, state = deepcopy(layer), Flux.setup(Descent(0.01), layer)
        data = [(randn(rng, Float32, 3, 8),) for _ in 1:5]
        Flux.train!((m, x) -> sum(m(x).^3), layer, data, state)
        for (x,) in data
            optimiser.zero_grad()
            theirs(x).pow(3).sum().backward()
            optimiser.step()
        end
        x, = first(data)
        expected = borrow(theirs.eval()(x))
        @test layer(x) ≈ expected
        @test borrow(ours.eval()(x)) == start(x) ≉ expected
        @test Flux.loadmodel!(start, Flux.state(layer))(x) ≈ expected
        PyBridge.load_weights!(layer)
        @test borrow(ours(x)) ≈ expected
    end

    @testset "modes are Flux's" begin
        x = ones(Float32, 100)
        drops(layer) = (0 in layer(x), 0 in only(Flux.gradient(sum ∘ layer, x)))
        layer = TorchLayer(nn.Dropout())
        @test drops(layer) == (false, true)
        @test drops(testmode!(Chain(layer))) == (false, false)
        @test drops(trainmode!(layer)) == (true, true)
        @test drops(testmode!(layer, :auto)) == (false, true)
        @test drops(TorchLayer(nn.Dropout().eval())) == (false, false)
    end

    @testset "a tuple is the arguments, and a NamedTuple the keywords" begin
        layer, a, b = f64(TorchLayer(nn.Bilinear(2, 3, 1))),
            randn(rng, 2, 4),
            randn(rng, 3, 4)
        @test layer((a, b)) == layer((; input2 = b, input1 = a)) == layer(a; input2 = b)
        for loss in (
                b -> sum(layer(a; input2 = b)),
                b -> sum(layer((; input2 = b, input1 = a))),
            )
            @test only(Flux.gradient(loss, b)) ≈ differences(loss, b) rtol = 1.0e-6
        end
    end

    "Lux" in ARGS &&
        @testset "the same layer is one for Lux" begin
            layer, x = TorchLayer(nn.Linear(2, 3)), ones(Float32, 2, 4)
            chain = Lux.Chain(layer, Lux.NoOpLayer())
            ps, st = Lux.setup(rng, chain)
            @test Lux.parameterlength(ps) == 9
            @test first(chain(x, ps, st)) == layer(x)
        end
end
