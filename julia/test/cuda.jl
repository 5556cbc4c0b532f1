# Needs CUDA.jl, and a torch that sees the same device. The default stream would hide a missing
# fence, so torch works on a side stream that is kept busy.

using CUDA, PyBridge, Test

const WITH_PYTHONCALL = false

include("helpers.jl")

const MIB = 2^20

allocated() = torch.cuda.memory_allocated()
reserved() = torch.cuda.memory_reserved()
stall_torch() = torch.cuda._sleep(200_000_000)

"Queue enough work on Julia's stream that what follows it has not run when the call returns."
function stall_julia(scratch = CUDA.ones(Float32, 4096, 4096))
    return foreach(_ -> CUDA.unsafe_free!(scratch * scratch), 1:20)
end

torch.cuda.set_stream(torch.cuda.Stream())

pyrun(
    """
import pybridge, torch

def total(t):
    return t.sum().item()

def write_late(t, value):
    torch.cuda._sleep(200_000_000)
    t.fill_(value)

def visit(t, value, julia):
    write_late(t, value)
    seen = julia() if callable(julia) else pybridge.seval(julia)
    return seen, total(t)
""",
)

const SHARED = Ref{Any}()

write_late(A, value) = (stall_julia(); fill!(A, value); nothing)
read_then_negate() = (seen = only(Array(SHARED[])); write_late(SHARED[], -seen); seen)

@testset "CUDA" begin
    # Each read depends on one crossing's fence, so these come first, while nothing else is shared.
    # Only the later rounds can fail: in the first, compiling kernels outlasts the stalls.
    @testset "each fence orders a read after a late write: round $round" for round in 1:3
        @scope begin
            total, torch_writes, visit = pyvalue.(("total", "write_late", "visit"))
            t = torch.zeros(1; device = "cuda")
            torch_writes(t, 1)
            A = SHARED[] = borrow(t)
            @test Array(A) == [1] # the borrow
            write_late(A, 2)
            @test total(t) == 2 # into Python
            torch_writes(t, 3)
            @test Array(A) == [3]                              # and back
            @test visit(t, 4, read_then_negate) == (4, -4)     # into Julia, and back
            @test visit(t, 5, "read_then_negate()") == (5, -5) # by `seval`
            write_late(A, 6)
            release!(A)
            @test total(t) == 6 # the release
            B = CUDA.zeros(Float32, 1)
            write_late(B, 7)
            @test total(B) == 7 # the loan
            PyBridge.stats()    # ends it
            torch_writes(B, 8)
            @test Array(B) == [8] # back from the call that made the only loan
            nothing
        end
        PyBridge.reclaim()
    end

    @testset "reclaim keeps CUDA.jl's random seed" begin
        draw(between) = (CUDA.seed!(1); between(); Array(CUDA.rand(Float32, 4)))
        @test draw(PyBridge.reclaim) == draw(Returns(nothing))
    end

    @testset "borrow shares memory, and waits for torch" begin
        t = torch.zeros(2, 3; device = "cuda")
        stall_torch()
        t.add_(1)
        A = borrow(t)
        @test A isa CuMatrix{Float32} && size(A) == (3, 2)
        @test UInt(pointer(A)) == t.data_ptr()
        @test sum(A) == 6
        stall_julia()
        A .= 2
        release!(A)
        @test t.sum().item() == 12
        @test_throws "freed" sum(A)
        @test Array(borrow(t.t())) == fill(2, 2, 3)
        @test_throws "contiguous" borrow(t.narrow(1, 0, 2))
    end

    @testset "a view keeps the memory past a release" begin
        before = allocated()
        A = @scope borrow(torch.ones(16MIB; device = "cuda"))
        part = view(A, 1:10)
        release!(A)
        @test allocated() > before && sum(part) == 10
        CUDA.unsafe_free!(part)
        PyBridge.stats()
        @test allocated() == before
    end

    @testset "lend shares memory, and waits for Julia" begin
        A = CUDA.zeros(Float32, 4)
        stall_julia()
        A .= 3
        t = lend(A)
        @test t.is_cuda && t.data_ptr() == UInt(pointer(A))
        @test t.sum().item() == 12
        stall_torch()
        t.mul_(2)
        @test sum(A) == 24
        CUDA.unsafe_free!(A)
        @test t.sum().item() == 24
        @test_throws "on a device" lend(CUDA.ones(2); to = :numpy)
    end

    @testset "an Objective stays on the device" begin
        model = fixtures.linear_model().cuda()
        obj = Objective(model, fixtures.squared_error)
        x, y = cu(Float32[1 0; 1 2]), cu(Float32[0 1])
        @test obj.parameters isa CuVector{Float32}
        @test UInt(pointer(obj.parameters)) == model.weight.data_ptr()
        @test obj(x, y) == 72
        @test Array(obj.gradient) == [12, 36, 24]
        stall_julia()
        obj.parameters[3:3] .= -3
        @test obj(x, y) == 0
        close(obj)
    end

    @testset "the leak, and its cure" begin
        before = allocated()
        GC.enable(false)
        PyBridge.guarded() do
            foreach(_ -> borrow(torch.ones(4MIB; device = "cuda")), 1:10)
            @test allocated() - before >= 160MIB
        end
        GC.enable(true)
        PyBridge.reclaim()
        @test allocated() <= before
        before = allocated()
        @scope for _ in 1:10
            borrow(torch.ones(4MIB; device = "cuda"))
            @test allocated() - before == 16MIB
        end
        @test allocated() == before
    end

    @testset "each allocator's failure trims the other's cache" begin
        PyBridge.reclaim()
        most = first(torch.cuda.mem_get_info()) * 6 ÷ 10
        @scope (torch.empty(most; dtype = torch.uint8, device = "cuda"); nothing)
        @test reserved() >= most
        CUDA.unsafe_free!(CuVector{UInt8}(undef, most))
        @test reserved() < most
        big = PyBridge.retry_on_oom(
            () -> torch.empty(most; dtype = torch.uint8, device = "cuda"),
        )
        @test big.numel() == most
        release!(big)
    end
end
