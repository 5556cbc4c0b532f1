# The report, in a fresh process with PYBRIDGE_TRACE=1: `report.jl [pythoncall]`.

"pythoncall" in ARGS && @eval using PythonCall
using PyBridge
using Test

const torch = ("pythoncall" in ARGS ? PythonCall : PyBridge).pyimport("torch")

held_tensor = torch.ones(1000)
held_handle, made_on = borrow(torch.ones(2000)), @__LINE__
const LEAKED = []

function release_held_handle()
    release!(held_handle)
    return (@__LINE__) - 1
end

@testset "report" begin
    PyBridge.reclaim()
    report = PyBridge.report()
    holders = Dict(holder.name => holder for holder in report.holders)
    @test holders["Julia's Main.held_tensor"].nbytes == 4000
    @test holders["Julia's Main.held_handle"].made_at == "$(@__FILE__):$made_on"
    @test only(report.devices).held_by_julia == 12_000
    @test occursin("Main.held_handle", repr(report))
    @test occursin("<table>", repr("text/html", report))

    released_on = release_held_handle()
    @test_throws ["report.jl:$made_on and", "report.jl:$released_on."] held_handle[1]

    @test PyBridge.assert_no_leaks(() -> sum(borrow(torch.ones(10)))) === nothing
    @test_throws ["AssertionError", "Main.LEAKED"] PyBridge.assert_no_leaks() do
        push!(LEAKED, borrow(torch.ones(10)))
    end
end
