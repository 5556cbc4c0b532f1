"A random strided view of a random array."
function random_view(rng)
    T = rand(rng, (Bool, UInt8, Int16, Int64, Float16, Float32, Float64, ComplexF32))
    A = rand(rng, T, ntuple(_ -> rand(rng, 1:5), rand(rng, 1:3)))
    slice = view(
        A,
        (rand(rng, 1:n):rand(rng, 1:3):rand(rng, (n - 1):n) for n in size(A))...
    )
    return ndims(A) == 2 && rand(rng, Bool) ? transpose(slice) : slice
end

@testset "lend" begin
    @testset "random views, to $to" for to in (:torch, :numpy)
        rng = Xoshiro(2)
        @scope for _ in 1:40
            A = random_view(rng)
            pybind("t", lend(A; to))
            @test listed("t") == A
            pyrun("t[...] = 1")
            @test all(isone, A)
        end
        pyrun("del t")
    end

    @testset "wrappers share memory" begin
        A = Float32.(reshape(1:24, 4, 6))
        @scope for wrapped in (
                A',
                PermutedDimsArray(A, (2, 1)),
                view(A, 2, :),
                reshape(view(A, :, 2:3), 2, 4),
                reinterpret(Int32, A),
            )
            pybind("t", lend(wrapped))
            @test listed("t") == wrapped
            wrapped[2] += 1
            @test listed("t") == wrapped
        end
        pyrun("del t")
    end

    @testset "no memory to share" begin
        flipped = borrow_python("numpy.arange(3)[::-1]")
        @scope for A in (
                1:3,
                trues(3),
                view([1, 2, 3], 3:-1:1),
                view([1, 2, 3], [1, 3]),
                vec(view(ones(3, 3), 1:2, 1:2)),
                [1.0im 2.0]',
                Diagonal([1.0, 2.0]),
                flipped,
            )
            @test_throws ["ExchangeError", "copy = true"] lend(A)
            pybind("t", lend(A; copy = true))
            @test listed("t") == A
        end
        release!(flipped)
        pyrun("del t")
    end

    @testset "read-only stays read-only" begin
        @scope begin
            h = borrow_python("numpy.broadcast_to(numpy.ones(2), (2,))")
            @test_throws "read-only" lend(h)
            @test !lend(h; to = :numpy).flags.writeable
        end
    end

    @testset "bad input" begin
        @test_throws "array of String" lend(["a"])
        @test_throws "takes a Julia array" lend(1.0)
        @test_throws ":torch or :numpy" lend([1.0]; to = :jax)
        before = PyBridge.stats()
        @test_throws PythonError lend(ones(ComplexF16, 2); to = :numpy)
        @test PyBridge.stats().lent == before.lent
    end

    @testset "the ledger" begin
        before = PyBridge.stats()
        tensor = lend(zeros(Float32, 10))
        h = borrow(tensor)
        change = map(-, values(PyBridge.stats()), values(before))
        @test change == (1, 40, 1, 40, 0, 0)
        release!((tensor, h))
        @test PyBridge.stats() == before
    end
end
