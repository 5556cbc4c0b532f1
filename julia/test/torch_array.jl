# `TorchArray` against `Array`, on the device that the argument names.

include("agreement.jl")

using PyBridge: ReadOnlyError, ReleasedError

@testset "TorchArray" begin
    @testset "broadcasts" begin
        @cases (A, B, v, w) begin
            A .= 0.9f0 .* A .+ (1 - 0.9f0) .* abs2.(B)
            A .-= 0.1 .* B
            A .* 0.1
            A .* w .+ v' .* Ref(2)
            A .= w
            A .= 3
            map(
                (a, b) -> a * b > 0 ? min(a, 0.5f0) : a * b < -0.1 ? zero(a) : sign(b),
                A,
                B,
            )
            map(_ -> 0.5f0, A)
            map!(a -> clamp(a, -0.5, 0.5), B, A)
            @. sqrt(abs(A)) + exp(B) + log1p(abs(A)) * tanh(B) + cbrt(A) + hypot(A, B)
            @. A^2 +
                B^3 +
                abs(A)^0.3f0 +
                A^-2 +
                B^5 +
                inv(A) +
                muladd(A, B, 2) +
                fma(A, B, 1)
            @. floor(A) + 2ceil(B) + 4round(3A) + 8trunc(B) + mod(A, 0.3f0) + rem(B, 0.3f0)
            @. copysign(A, B) + atan(A, B) + Float64(A)
            @. ifelse((A > 0) & !(B >= 0), A, -B)
            A .> B
            (m = A .> 0; broadcast((keep, b) -> keep ? b : zero(b), m, B))
            first.(minmax.(A, B))
            clamp!(A, -0.5, 0.5)
            isapprox.(A, A .* (1 + 1.0f-6))
        end
        @cases (odd,) begin
            sign.(odd)
            isfinite.(odd) .* odd
            (odd .> 0) .* Inf32
            max.(odd, 0)
            odd .== odd
            isless.(odd, 0 .* odd)
            isnan.(odd) .| isinf.(odd)
            maximum(odd)
            norm(odd)
            axpby!(2.0f0, one.(odd), 0.0f0, odd)
            axpy!(0.0f0, odd, one.(odd))
            (M = odd * odd'; mul!(one.(M), M, M, 0, 2))
            (M = odd * odd'; mul!(M, one.(M), one.(M), 2, 0))
            mul!(Float16.(one.(odd)), 1.0f6 .* one.(odd * odd'), 1.0f-6 .* one.(odd))
        end
        @cases (Z, A) begin
            @. Z = 0.9f0 * Z + A * im + abs2(Z) / (sqrt(Z) + 1)
            abs.(Z) .+ real.(conj.(Z) .* Z)
            dot(Z, 2 .* Z) + norm(Z)
            Z' * Z
        end
        counts = rand(Int32(1):Int32(9), 5)
        @cases (counts,) begin
            counts .= counts .* Int32(2) .- Int32(1)
            counts ./ 2
            clamp.(counts, 2, 5)
            sum(counts)
        end
    end

    @testset "arrays that overlap" begin
        @cases (A, B, v) begin
            (A[2:end] .= view(A, 1:11); A)
            (S = view(A, 1:3, :); S .= S' .+ 1; A)
            (old = copy(A); A .= B; B .= old)
            (A .+= 1; B[1, :] .= view(A, 2, :); A .*= 2; B)
            (B .= A; A .= 0; B)
            (A .+= 1; v .*= sum(A); v)
            (A .-= view(A, :, 1:1))
            (t = similar(A); t .= B .+ 1; A .-= t; A)
        end
    end

    @testset "reductions" begin
        @cases (A, B) begin
            sum(A) + prod(A) + maximum(A) + minimum(abs, B)
            sum(abs2, A; dims = 1)
            maximum(A; dims = (1, 2))
            minimum(A'; dims = 2)
            sum(A; dims = 3)
            sum(abs, A'; dims = 1) .+ sum(abs2, A; dims = (1, 2)) .+ sum(abs, A; dims = 3)'
            sum(_ -> 1.0f0, A; dims = 2)
            sum(A; init = 1.0f0)
            any(isnan, A) + 2all(x -> x < 9, A) + 4any(A .> 0) + 8count(x -> x > 0, A)
            all(A .> -1; dims = 2)
            norm(A) + norm(A, 1) + norm(A, Inf) + norm(A, -Inf) + norm(A, 0) + norm(A, 3)
            norm(1.0f30 .* A) / 1.0f30 + norm(1.0f-30 .* A) * 1.0f30 + norm(0 .* A)
            dot(A, B) + dot(vec(A), B)
            mapreduce((a, b) -> abs(a - b), max, A, B)
            sum(abs2, Broadcast.instantiate(Broadcast.broadcasted(-, A, B)))
            (A == B) + 2(A == copy(A)) + 4(A ≈ B)
            sum(view(A, 1:0)) + norm(view(A, 1:0)) + all(isnan, view(A, 1:0))
        end
        many = rand(Float32, 300_001)
        @cases (many,) begin
            sum(many) + maximum(many)
            many .= 2 .* many
            dot(many, many) + dot(many, sqrt.(many))
            (
                M = reshape(view(many, 1:300_000), 500, :);
                sum(abs2, M; dims = 1) .* sum(sqrt, M; dims = 2) .+ M ./ 2
            )
            (M = reshape(view(many, 1:300_000), 3, :); M .= M .* view(many, 1:3); many)
        end
    end

    @testset "shapes and products" begin
        @cases (A, B, v, w) begin
            A * B'
            A' * B
            A * v
            w' * A * v
            w * v'
            2I - (A' * A + I) * (A' * B - I)
            2 * A * B' * A
            mul!(w, A, v, 2, 3)
            mul!(view(B, 1:3, :)', A', A)
            rmul!(axpby!(2, A, 3, axpy!(2, A, B)), 2)
            -A + 2B - A / 3
            A[2:3, 2]
            (A[1, :] = v; A)
            permutedims(reshape(A, 2, 2, :), (3, 1, 2))
            (vec(A') .= vec(B); A)
            (v' .= 2 .* v'; v)
            reshape(A', 2, :) * reshape(B, :, 2)
            copyto!(A, 2, w, 1, 3)
            copyto!(A, vec(B))
            deepcopy(zero(A))
        end
        function muon(G)
            X = G / norm(G)
            for _ in 1:3
                S = X' * X
                X = 3.4445f0 * X + X * (-4.775f0 * S + 2.0315f0 * S * S)
            end
            return X
        end
        @test Array(muon(there(A))) ≈ muon(A) rtol = 1.0e-4
    end

    @testset "copies to and from the host" begin
        a = there(A)
        @test a isa TorchArray{Float32, 2} && a isa DenseArray
        @test Array(a .= B) == B == (similar(B) .= a) == collect(a)
        @test copyto!(zeros(12), copyto!(a, Float64.(vec(A)))) == vec(A)
        @test Array(TorchArray(torch.tensor(2.0; device = DEVICE)) .+ 1) == fill(3)
        @test repr(a) == repr(A) && occursin("on $DEVICE", repr("text/plain", a))
        @test Array(deserialize(IOBuffer(sprint(serialize, a)))) == A
    end

    @testset "noise follows Julia's seed" begin
        draw(seed) = Array(randn!(Xoshiro(seed), similar(there(A), 10_000)))
        @test draw(1) == draw(1) != draw(2)
        @test sum(abs2, draw(1)) / 10_000 ≈ 1 atol = 0.05
    end

    @testset "what cannot be traced is named, and changes nothing" begin
        a, calls = there(A), Ref(0)
        halve(x) = x > 1.0e-3 ? halve(x / 2) : x
        exact(x::Float64) = x
        for (words, f) in (
                "scalar indexing" => () -> a[1],
                "scalar indexing" => () -> (a[1, 1] = 0),
                "cumsum" => () -> cumsum(a; dims = 1),
                "lu" => () -> lu(a),
                "`exact`" => () -> a .= exact.(a),
                "how long it loops" => () -> a .= halve.(a),
                "draw random numbers" => () -> a .+= randn.(),
                "draw random numbers" => () -> map!(x -> x + rand(Bool), a, a),
                "may not write" => () -> map!(x -> x + (calls[] += 1), a, a),
                "DomainError" => () -> map!(x -> x < 0 ? throw(DomainError(x)) : x, a, a),
                "not every ComplexF32 is a Float32" => () -> a .= a .* im,
                "one list or range" => () -> a[[1, 3], :, 1],
                "`xor`" => () -> reduce(xor, a .> 0),
            )
            @test_throws ["ExchangeError", words] postponing(_ -> (a .= 7; f()))
        end
        @test Array(a) == A
        @test_throws DimensionMismatch a .= there(v)
        @test_throws BoundsError view(a, 5, :)
        @test_throws ReadOnlyError TorchArray(lend(a).expand(2, 3, 4)) .+= 1
        @test_throws "not a Julia Int" TorchArray(1)
        @test_throws "ordinary dense" TorchArray(lend(a).cpu().to_sparse())
    end

    @testset "a waiting write lands before Python looks" begin
        tensor = torch.zeros(3; device = DEVICE)
        a, twin = TorchArray(tensor), TorchArray(tensor)
        postponing() do _
            a .+= 1
            twin .*= 2
            @test tensor.tolist() |> x -> convert(Vector, x) == [2, 2, 2]
            @scope (a .+= TorchArray(torch.ones(3; device = DEVICE)); nothing)
        end
        @test Array(a) == [3, 3, 3]
    end

    @testset "lifetime" begin
        tensor = torch.ones(3; device = DEVICE)
        @test lend(TorchArray(tensor)).data_ptr() == tensor.data_ptr()
        @test (borrow(tensor) isa TorchArray) == (DEVICE != "cpu")
        host = torch.ones(2)
        TorchArray(borrow(host)) .+= 1
        @test host.sum().item() == 4
        local a, state
        @scope (a = TorchArray(tensor); state = zero(a) .+ 1; nothing)
        @test_throws ReleasedError a .+ 1
        @test sum(state) == 3
        part = view(state, 1:2)
        release!(state)
        @test_throws ReleasedError sum(part)
        @test occursin("released", repr(part))
    end

    @testset "an Objective" begin
        model = torch.nn.Conv2d(2, 3, 2).to(DEVICE; memory_format = torch.channels_last)
        x = torch.ones(1, 2, 3, 3; device = DEVICE)
        writes = Ref(false)
        obj = Objective(
            model,
            (m, x) -> (writes[] && (obj.parameters .= 0); m(x).square().mean());
            on_device = true,
        )
        before = obj(x)
        @test obj.parameters isa TorchArray && obj.gradient isa TorchArray
        @test Array(obj.named_gradients["weight"]) == Array(TorchArray(model.weight.grad))
        obj.named_parameters["weight"] .-= 0.01f0 .* obj.named_gradients["weight"]
        @test obj(x) < before
        loss, gradient = PyBridge.value_and_gradient(obj, zeros(27), x)
        @test loss == 0 && gradient == zeros(27)
        @test Array(PyBridge.hvp!(similar(obj.gradient), obj, obj.gradient .+ 1, x)) ≈
            fill(6, 27)
        writes[] = true
        @test_throws ReadOnlyError obj(x)
        close(obj)
        @test_throws ReleasedError obj.parameters .= 0
        @test_throws "one or the other" Objective(
            model,
            sum;
            on_device = true,
            staged = true,
        )
    end

    @test isempty(detect_ambiguities(PyBridge))
end
