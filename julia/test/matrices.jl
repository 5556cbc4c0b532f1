# What matrix rules and quantising rules use of `TorchArray`, against `Array`.

include("agreement.jl")

const S = A' * A + I # positive definite
const M = B[1:3, :] + 3I

@testset "TorchArray for today's rules" begin
    @testset "statistics" begin
        @cases (A, B) begin
            mean(A) + mean(abs2, B) + var(A) + std(B; corrected = false) + var(A; mean = 1)
            mean(abs2, A; dims = 1)
            mean(A .> 0; dims = (1, 2))
            std(A; dims = 2) .+ var(B; dims = 1, mean = mean(A; dims = 1))
            sum!(abs2, similar(A, 4), A) .+
                maximum!(similar(B, 1, 3), B) .+
                mean!(similar(A, 4, 1), B)
            median(A) + quantile(vec(B), 0.3)
            normalize(A) + normalize!(B, 1)
        end
    end

    @testset "integers and bits" begin
        @cases (A, B) begin
            round.(Int8, 20 .* A)
            trunc.(Int32, 9 .* A) .+ floor.(Int16, 9 .* B) .* ceil.(Int8, A)
            map(a -> abs(a) < 1 ? round(Int8, 127a) : Int8(0), A)
            similar(A, Int) .= round.(A)
            round.(UInt8, clamp.(200 .* A, 0, 255))
            Int16.(round.(3 .* A, RoundNearestTiesAway)) .% Int8
            unsafe_trunc.(Int32, 100 .* A)
            reinterpret.(Float32, reinterpret.(UInt32, A) .& 0xffff0000)
            (bits = reinterpret(UInt32, A); bits .= (bits .+ 0x8000) .& ~0x0000ffff; A)
            reinterpret(Int32, A) .>> 23 .- (reinterpret(Int32, B) .>>> 20)
            eps.(B) .* 2^20
        end
        for T in (Int8, UInt8, UInt16, Int32, UInt32, UInt64)
            edges = [T[0, 1, 2, 7, typemax(T), typemax(T) ÷ 2 + 1, typemin(T)]; -T(3)]
            local a, b = repeat(edges, 8), repeat(edges; inner = 8)
            @testset "$T" begin
                @cases (a, b) begin
                    @. xor(a & b, ~a | (a + b) * a - b) - a
                    @. (a << b) + (a >> b) * (a >>> 3) + (a << -1)
                    @. (a < b) + 2(a <= b) + 4(a == b) + 8isodd(a)
                    @. ifelse(a > b, max(a, b), min(a, b) + sign(a) + abs(b))
                    @. Float32(a) + (a % Int16) + (signed(b) < 0)
                end
            end
        end
        a, b = Int32[7, -7, 7, -7, 6, 0], Int32[2, 2, -2, -2, 3, 5]
        @cases (a, b) begin
            @. div(a, b) + 10fld(a, b) + 100cld(a, b) + 1000rem(a, b) + 10000mod(a, b)
            map((p, q) -> p == 0 ? p : q ÷ p, a, b)
        end
        for f in (
                x -> round.(Int8, 1000 .* x),
                x -> round.(Int32, x ./ 0),
                x -> similar(x, Int) .= x,
                x -> UInt8.(round.(Int8, x)),
                x -> sum(y -> 1 ÷ trunc(Int, y), x),
            )
            @test_throws Union{InexactError, DivideError} f(A)
            @test_throws ["ExchangeError", "InexactError"] f(there(A))
        end
    end

    @testset "each of Base's functions of integers runs, or is refused in one line" begin
        a, refusals = there(Int32[1, 2]), String[]
        for name in names(Base), arrays in ((a,), (a, a))
            f = Base.isdeprecated(Base, name) || getglobal(Base, name)
            ones = Any[Int32(1) for _ in arrays]
            f isa Function && applicable(f, ones...) || continue
            PyBridge.is_arithmetic(f, ones, which(f, typeof.(ones))) || continue
            reading = PyBridge.Reading(size(a), a)
            try
                PyBridge.trace(f, Any[PyBridge.element_of(x, reading) for x in arrays])
            catch err
                push!(refusals, (err::PyBridge.ExchangeError).msg)
            end
        end
        @test any(contains("`gcd`"), refusals)
        @test !any(contains(r"Overflow|\n"), refusals)
    end

    @testset "falling ranges, lists and masks" begin
        @cases (A, B, v) begin
            A[:, end:-1:1]
            A[[3, 1], 3:-2:1] * 2
            reverse(A; dims = 1) + reverse(B) .* reverse(v)'
            (A[end:-1:1, 2] = view(B, :, 1); A)
            (part = view(A, 4:-1:2, :); A .+= 1; part .*= 2; part' * part)
            (A[B .> 0] .= 0; A)
            A[:, sortperm(v; rev = true)] .+ sort(v)'
            A'[[2, 5]] .+ A[argmax(vec(B)):argmax(vec(B))]
        end
    end

    @testset "Julia's own arrays beside it" begin
        @cases (A, v) stays = false begin
            A .+ ones(Float32, 4) .* (1:3)'
            zeros(Float32, 3, 3) .+= A' * A
            Matrix{Float32}(I, 4, 4) * A * Matrix(I, 3, 3)'
            mul!(ones(Float32, 3, 3), A', A, 2, 3)
            ones(Float32, 2, 3) * v + A[1:2, :] * ones(Float32, 3)
            Diagonal(ones(Float32, 4)) * A + ones(Float32, 4, 3) * Diagonal(v)
            axpy!(2, A, ones(Float32, 4, 3))
            dot(ones(Float32, 3), v)
        end
    end

    @testset "structure" begin
        @cases (A, S, M, v, w) atol = 1.0e-5 begin
            Diagonal(w) * A * Diagonal(v) + A * Diagonal(v) - Diagonal(w) \ A / Diagonal(v)
            S * inv(Diagonal(v)) * S' .+ Diagonal(v) * v
            S + Diagonal(v) - diagm(v) * sqrt(Diagonal(abs.(v))) + one(S)
            diag(A) .+ tr(M) .+ sum(diag(A, -2)) .+ diag(Symmetric(M, :L))
            (M[diagind(M)] .+= 1; M)
            (W = Symmetric(M); M .+= 1; W * v + (W + 2I) * (Hermitian(M, :L) * v))
            triu!(copy(A), 1) + tril!(A)
            triu(A) + tril(A, -1) + A * UpperTriangular(M)
            LowerTriangular(M) \ v + inv(UpperTriangular(M)) * v
            issymmetric(S) + 2issymmetric(M) + 4isposdef(S) + 8isposdef(-S)
        end
    end

    @testset "what solvers do in place" begin
        d = v .+ 3
        @cases (S, M, v, d) atol = 1.0e-5 begin
            mul!(v ./ 0, Diagonal(d), v) +
                mul!(copy(d), Diagonal(Float32[1, 2, 3]), v, 2, 3)
            mul!(copy(S), Diagonal(d), M, 2, 3) + mul!(S, M', Diagonal(d))
            mul!(d, UpperTriangular(M)', v, 2, 3) .+ mul!(S, M, LowerTriangular(M))
            mul!(d ./ 0, 2I, v) + mul!(copy(d), I, v, 2, 3) + mul!(d, v, 2, 3, 4)
            mul!(M, v, d', 2, 3)
            lmul!(Diagonal(d), v) .+ rmul!(lmul!(Diagonal(d), M), Diagonal(v))
            lmul!(UpperTriangular(S), v) .+ rmul!(M, LowerTriangular(S))
            ldiv!(similar(v), Diagonal(d), v) .+ rdiv!(ldiv!(Diagonal(d), M), Diagonal(d))
            ldiv!(UpperTriangular(S), v) + ldiv!(d, LowerTriangular(S), v)
            ldiv!(cholesky(S), v) + ldiv!(d, qr(M), v) .+ ldiv!(svd(S), M)
            rdiv!(ldiv!(2I, v), 3)
            (rotate!(v, d, 0.6f0, 0.8f0); reflect!(d, v, 0.28f0, 0.96f0); v)
            dot(v, M, d) + dot(v, Diagonal(d), v) + dot(d, Symmetric(M), v) + norm(v')
            v' * Diagonal(d) * v
            kron(v, d) .+ kron(M, S[:, 1:2])
        end
        @cases (A, w, v) atol = 1.0e-5 begin
            qr(A) \ w + svd(A; full = true) \ w + svd(A .* Float32[1 1 0]) \ w
        end
        @test_throws DimensionMismatch mul!(there(w), Diagonal(there(v)), there(v))
        @test_throws DimensionMismatch mul!(there(A), there(v), there(w)')
        @test_throws SingularException ldiv!(Diagonal(there(zero(v))), there(v))
    end

    @testset "factorisations" begin
        @cases (A, S, M, v, w, Z) atol = 2.0e-5 begin
            ((U, σ, V) = svd(A); U * Diagonal(σ) * V' + abs.(U) .* σ')
            (F = svd(A'; full = true); F.V * F.Vt .+ size(F.U, 2))
            svd!(copy(A)).S + eigen!(copy(S)).values + diag(qr!(copy(A)).R)
            (F = svd(Z); F.U * F.Vt)
            svdvals(A) .+ opnorm(A) .+ opnorm(A, 1) .+ opnorm(A, Inf) .+ det(M) .+ rank(A)
            ((λ, V) = eigen(Symmetric(M)); V * Diagonal(λ.^2) * V' + abs.(V))
            eigvals(S) + eigen(A' * A).values + real.(eigvals(M))
            abs.(eigvecs(Hermitian(Z' * Z)))
            ((Q, R) = qr(A); Q * R + Q[:, 1:3] .* sum(R) .+ Q' * w)
            qr(M).Q * M + M * qr(M).Q
            (F = cholesky(S); F.L * F.U + inv(F) + F \ M + F.U)
            inv(M) + M \ S + S / M + inv(Symmetric(S)) + M^2 + M^-1 .+ M \ v
            A \ w + pinv(A) * w
            sqrt(S) + Symmetric(S)^-0.25f0 * S^0.5f0 + exp(M ./ 4)
        end
        @cases (A,) stays = false atol = 1.0e-5 begin
            Matrix(qr(A).Q)
        end
        @test_throws PosDefException cholesky(there(-S))
        @test_throws SingularException inv(there(zero(S)))
        @test_throws SingularException Diagonal(there(zero(v))) \ there(v)
        @test_throws "Infs or NaNs" svd(there(A ./ 0))
        @test_throws ["ExchangeError", "negative eigenvalue"] sqrt(there(-S))
    end
end
