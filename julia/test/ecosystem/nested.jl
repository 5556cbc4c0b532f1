using ChainRulesCore, ComponentArrays, Lux, PyBridge, Random, Test, Zygote
using PyBridge: TorchFunction, TorchLayer

include("ad_helpers.jl")

function is_right(loss, x)
    return isapprox(only(Zygote.gradient(loss, x)), differences(loss, x); rtol = 1.0e-6)
end

@testset "nested values under Julia's AD" begin
    x = randn(rng, 3)

    @testset "inputs" begin
        f = TorchFunction(pyvalue("lambda d, p: d['a'] * d['b'][1].sin() * p.c * p.n"))
        @test is_right(x) do x
            inputs = Dict("a" => 2x, "b" => [x, x.^2])
            sum(f(inputs, (; c = sum(x), n = 2))) + sum(abs2, inputs["a"])
        end
        @test is_right(x -> sum(TorchFunction(torch.cat)([x, x.^2])), x)
        shared = TorchFunction(pyvalue("lambda a, b: a['x'] * b['x']"))
        @test is_right(x -> (d = Dict("x" => x); sum(shared(d, d))), x)
        first_named = TorchFunction(pyvalue("lambda p: p.u * p.v"))
        @test is_right(x -> sum(first_named((; u = x, v = 2x))), x)
    end

    @testset "keywords" begin
        f = TorchFunction(pyvalue("lambda x, *, w, more: x * w * more[0]"))
        @test is_right(x -> sum(f(x; w = sin.(x), more = (x, "text"))), x)
        leaky = TorchFunction(nn.functional.leaky_relu)
        @test is_right(x -> sum(leaky(x; negative_slope = 0.3)), x)
        by_float = w -> sum(f(x; w, more = (x,)))
        @test_throws "`w = fill(a)`" Zygote.gradient(by_float, 2.0)
        @test_throws "`w = fill(a)`" Zygote.gradient(w -> by_float(sqrt(2w)) + w, 2.0f0)
        @test_throws "`w = fill(a)`" Zygote.gradient(x -> by_float(sum(x)), x)
        @test_throws "`w = fill(a)`" Float64(only(Zygote.pullback(by_float, 2.0)[2](1.0)))
        @test_throws "`more = fill(a)`" Zygote.gradient(
            a -> sum(f(x; w = x, more = (a,))),
            2.0,
        )
        @test only(Zygote.gradient(by_float ∘ fill, 2.0)) ≈ sum(abs2, x)
        @test is_right(x) do x
            slope = 1 / sqrt(2length(x)) - exp(-3.0)^2 # a constant, though it is computed
            slope * sum(leaky(x; negative_slope = slope))
        end
        y, back = rrule(leaky, [-1.0, 1.0]; negative_slope = 0.25)
        @test (y, back(ones(2))[2]) == ([-0.25, 1], [0.25, 1])
    end

    @testset "results" begin
        code = "lambda x: {'a': (x.sin(), None), 'b': {'c': x * x}, 'n': 3}"
        f = TorchFunction(pyvalue(code); retain_graph = true)
        parts(x) = (y = f(x); y["a"][1] .* y["n"] .+ y["b"]["c"])
        @test is_right(sum ∘ parts, x)
        jacobian = only(Zygote.jacobian(parts, x))
        @test jacobian ≈ [i == j ? 3cos(x[i]) + 2x[i] : 0 for i in 1:3, j in 1:3]
        y, back = rrule(f, x)
        @test back(Tangent{typeof(y)}(Dict("b" => Dict("c" => ones(3)))))[2] ≈ 2x
        detached = TorchFunction(pyvalue("lambda x: {'loss': x.sum().item()}"))
        @test_throws "detach" Zygote.gradient(x -> detached(x)["loss"], x)
    end

    @testset "an object in a result drops no gradient" begin
        code = "lambda x: (x.sin(), __import__('types').SimpleNamespace(kept = 2 * x))"
        start = TorchFunction(pyvalue(code))
        go_on = TorchFunction(pyvalue("lambda x, cache: (x * cache.kept).sum()"))
        @test_throws "such as a cache" Zygote.gradient(x -> go_on(start(x)...), x)
        cache = Zygote.withgradient(x -> ((y, cache) = start(x); (sum(y), cache)), x).val[2]
        @test only(Zygote.gradient(x -> go_on(x, cache), x)) ≈ 2x
        constant(x) = ignore_derivatives(() -> last(start(x)))
        @test only(Zygote.gradient(x -> go_on(x, constant(x)), x)) ≈ 2x
    end

    @testset "a transformer's output" begin
        transformers = PyBridge.pyimport("transformers")
        config = transformers.GPT2Config(;
            n_layer = 1,
            n_embd = 8,
            n_head = 2,
            vocab_size = 11,
        )
        model = transformers.GPT2LMHeadModel(config).eval()
        f, input_ids = TorchFunction(model), rand(rng, 0:10, 5, 2)
        weights, name = PyBridge.weights(f), Symbol("transformer.wte.weight")
        out = f(; input_ids)
        @test out.loss === nothing && first(keys(out)) == "logits" && !haskey(out, "loss")
        @test out.logits === out["logits"] === out[:logits]
        @test_throws "It has logits" out.logit
        cache = last(collect(keys(out))) # its name depends on the version
        next = f(; input_ids = input_ids[1:1, :], Symbol(cache) => out[cache])
        @test next.logits ≈ f([input_ids; input_ids[1:1, :]]).logits[:, 6:6, :]

        of_weights, = Zygote.gradient(weights) do weights
            y = f(weights; input_ids, labels = input_ids)
            y.loss + y["loss"] + y[:loss] + get(y, :loss, 0) + sum(y.logits)
        end
        y = model(; input_ids, labels = input_ids)
        y.loss.mul(4).add(y.logits.sum()).backward()
        @test of_weights[name] ≈ borrow(model.transformer.wte.weight.grad)

        layer = TorchLayer(model)
        ps, st = Lux.setup(rng, layer)
        batch = (; input_ids, labels = input_ids)
        loss(ps) = first(layer(batch, ps, st)).loss
        @test loss(ps) == first(layer(input_ids, ps, st; labels = input_ids)).loss
        @test loss(ps) ≈ convert(Float32, y.loss)
        @test only(Zygote.gradient(loss, ComponentArray(ps))) ≈
            ComponentArray(only(Zygote.gradient(loss, ps)))
    end

    @testset "a ComponentArray of parameters" begin
        middle = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).double()
        chain = Chain(
            Dense(3 => 4),
            TorchLayer(middle),
            TorchLayer(nn.Tanh()),
            Dense(5 => 2),
        )
        ps, st = f64(Lux.setup(rng, chain))
        flat, input = ComponentArray(ps), randn(rng, 3, 6)
        @test first(chain(input, flat, st)) == first(chain(input, ps, st))
        @test is_right(p -> sum(abs2, first(chain(input, p, st))), flat)

        linear = nn.Linear(3, 2).double()
        f = TorchFunction(linear)
        weights = 2 * ComponentArray(PyBridge.weights(f))
        @test is_right(w -> sum(abs2, f(w, x)) + sum(abs2, w), weights)
        @test rrule(f, weights, x)[2](ones(2))[2].bias == ones(2)
        @test f(ComponentArray(; u = x[1:2], v = x[3])) == f(x)
        PyBridge.load_weights!(f, weights)
        @test borrow(linear.weight) == weights.weight

        @test_throws "NamedTuple or a ComponentVector" PyBridge.load_weights!(f, ones(8))

        lend(weights).zero_()
        @test iszero(weights)
    end
end
