@testset "handles" begin
    @testset "as arrays: $code" for code in ("torch.rand(4, 4)", "torch.rand(8, 4)[::2].T")
        @scope begin
            h = borrow_python(code)
            A = Array(h)
            @test A isa Matrix{Float32}
            @test h .* 2 .+ A == 3A
            @test sum(h; dims = 1) ≈ sum(A; dims = 1)
            @test h * h ≈ h * A ≈ A * h ≈ A * A
            @test h \ ones(Float32, 4) ≈ A \ ones(Float32, 4)
            @test view(h, 2:3, :) == A[2:3, :]
            @test reshape(h, 2, :) == reshape(A, 2, :)
            @test (similar(h), copy(h)) isa NTuple{2, Matrix{Float32}}
            @test repr(h) == repr(A)
            @test occursin(r"^4×4 .*Handle\{Float32, 2\}:\n", repr("text/plain", h))
            h .+= 1
            @test h == A .+ 1
            release!(h)
            @test occursin("released", repr(h))
            @test occursin("released", repr("text/plain", h))
        end
    end

    @testset "800×800 products go to BLAS" begin
        @scope begin
            a, b = borrow_python("torch.rand(800, 800)"),
                borrow_python("torch.rand(800, 800)")
            # A generic product sums in another order, so only BLAS gives BLAS's bits.
            expected = BLAS.gemm('N', 'N', Array(a), Array(b))
            @test a * b == expected
            @test mul!(borrow_python("torch.empty(800, 800)"), a, b) == expected
            turned = borrow_python("torch.rand(800, 800).T")
            @test turned * b == BLAS.gemm('N', 'N', Array(turned), Array(b))
        end
    end

    @testset "overlapping borrows" begin
        copies = (
            copyto!,
            (to, from) -> copyto!(to, 1, from, 1, length(from)),
            (to, from) -> to .= from,
            (to, from) -> to .= view(from, length(from):-1:1) .+ 1,
            (to, from) -> to' .= from',
            (to, from) -> to[:] = from,
        )
        slices = ((1:8, 3:10), (3:10, 1:8), (3:2:9, 1:2:7), (4:7, 1:2:7))
        python(r) = "[$(first(r) - 1):$(last(r)):$(step(r))]"
        @scope for copy in copies, (to, from) in slices, source in ("t", "t.numpy()")
            plain = collect(1.0:10.0)
            copy(view(plain, to), plain[from])
            pyrun("t = torch.arange(1.0, 11.0)")
            copy(borrow_python("t" * python(to)), borrow_python(source * python(from)))
            @test listed("t") == plain
        end
    end

    @testset "a borrowed slice of a lent array overlaps it" begin
        @scope begin
            A = collect(1.0:6.0)
            pybind("t", lend(A))
            borrow_python("t[1:]") .= view(A, 1:5) .* 2
            @test A == [1, 2, 4, 6, 8, 10]
            pyrun("del t")
        end
    end

    @testset "separate borrows are not copied" begin
        @scope begin
            a, b = borrow_python("torch.ones(100_000)"),
                borrow_python("torch.ones(100_000)")
            add!(a, b) = (a .+= b; nothing)
            add!(a, b)
            @test @allocated(add!(a, b)) < 1000
        end
    end

    @testset "no broadcast into an expanded tensor" begin
        @scope begin
            h = borrow_python("torch.zeros(3).expand(2, 3)")
            @test_throws "expanded" h .+= 1
            @test iszero(h)
        end
    end

    @testset "deepcopy and serialize: $code" for code in (
            "torch.rand(2, 3)",
            "torch.rand(2, 3).T",
        )
        h = borrow_python(code)
        expected = Array(h)
        stored = IOBuffer()
        serialize(stored, (; weights = h))
        copied = deepcopy(h)
        h .= 0
        release!(h)
        @test copied == deserialize(seekstart(stored)).weights == expected
        @test @scope Array(borrow(lend(copied))) == expected
        @test_throws ReleasedError deepcopy(h)
    end
end

@testset "sum takes Base's options, and refuses a released handle" begin
    A = Float32[1 2; 3 4]
    h = @scope keep(borrow(lend(A)))
    @test sum(h) === 10.0f0
    @test sum(h; init = 0.5) === 10.5
    @test sum(h; dims = 1) == [4 6]
    release!(h)
    @test_throws ReleasedError sum(h)
end

@testset "a broadcast into a handle is Base's, with no copy of the destination" begin
    A, B = rand(Float32, 1, 30, 40), rand(Float32, 1, 30, 40)
    step!(x, dx) = x .= x .- 0.5f0 .* sqrt.(dx.^2 .+ x)
    @scope begin
        h = borrow(lend(copy(A)))
        for other in (B, borrow(lend(B)), B[:, :, 1:1], view(B, :, 30:-1:1, :), 2, h)
            @test step!(h .= A .+ 9, other) === h
            @test h == step!(A .+ 9, other === h ? A .+ 9 : other)
        end
        h .= 9
        @test @allocated(step!(h, B)) < sizeof(A)
        @test_throws DimensionMismatch h .= reshape(B, 1, 40, 30)

        pyrun("t = torch.arange(8.0).reshape(4, 2)")
        low, high = borrow_python("t[:3]"), borrow_python("t[1:]")
        high .= low .+ 0
        @test high == [0 2 4; 1 3 5]
        nothing
    end
end
