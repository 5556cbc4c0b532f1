# The bookkeeping for device memory, on DLPack's reserved device type 12 with a back end that only
# writes down what it is asked. It says nothing about CUDA, whose tests are in `cuda.jl`.

struct LoggingBackend <: PyBridge.Backend
    log::Vector{Symbol}
end

"Counts its aliases, as a GPU package's reference does."
mutable struct LoggedArray
    const last_alias::Any
    aliases::Int
end

struct LoggedHold <: PyBridge.DeviceHold
    array::LoggedArray
    log::Vector{Symbol}
end

drop_alias!(array::LoggedArray) = (array.aliases -= 1) == 0 && array.last_alias()

PyBridge.device_kind(::LoggingBackend) = ("logged", 12)
PyBridge.needs_torch(::LoggingBackend) = false
PyBridge.julia_waits(backend::LoggingBackend) = push!(backend.log, :julia_waits)
PyBridge.python_waits(backend::LoggingBackend) = push!(backend.log, :python_waits)
PyBridge.empty_pool(backend::LoggingBackend) = push!(backend.log, :empty_pool)
PyBridge.free_reference(hold::LoggedHold) = drop_alias!(hold.array)
PyBridge.before_reuse(hold::LoggedHold) = push!(hold.log, :before_reuse)

function PyBridge.device_array(backend::LoggingBackend, layout, last_alias)
    layout.writable || error("refused")
    array = LoggedArray(last_alias, 1)
    return array, LoggedHold(array, backend.log)
end

const DEVICE_LOG = Symbol[]

note_julia(fails::Bool) = (push!(DEVICE_LOG, :julia_runs); fails && error("no good"))

@testset "device memory" begin
    on_device(; kwargs...) = fixtures.Producer(; device_type = 12, kwargs...)

    @testset "is never wrapped in a handle" begin
        for producer in (on_device(), fixtures.Producer(; device_type = 2, data = 8))
            @test_throws "on a device" borrow(producer)
            @test producer.deleted == 1
        end
    end

    log = empty!(DEVICE_LOG)
    PyBridge.BACKEND[] = LoggingBackend(log)
    try
        @testset "calls are fenced while it is shared, and a scope gives it back" begin
            producer, nothing_much = on_device(), builtins.int
            @scope begin
                @test borrow(producer) isa LoggedArray
                empty!(log)
                nothing_much()
                nothing
            end
            @test producer.deleted == 1
            @test log == [:python_waits, :julia_waits, :before_reuse]
        end

        @testset "each way into Julia is fenced, there and back, after an error too" begin
            script = tempname()
            pybind("note_julia", note_julia)
            pybind("script", script)
            pyrun("import pybridge")
            for fails in (false, true)
                write(script, "note_julia($fails)")
                for code in (
                        "note_julia($(titlecase(string(fails))))",
                        "pybridge.seval('note_julia($fails)')",
                        "pybridge.include(script)",
                    )
                    @scope begin
                        borrow(on_device())
                        exec = builtins.exec
                        empty!(log)
                        if fails
                            @test_throws "no good" exec(code, NAMESPACE)
                        else
                            exec(code, NAMESPACE)
                        end
                        visit = [:julia_waits, :julia_runs, :python_waits]
                        @test log == [:python_waits; visit; :julia_waits]
                        nothing
                    end
                end
            end
            pyrun("del note_julia")
        end

        @testset "a call that shares the first device memory is fenced on its return" begin
            producer, held = on_device(), Ref{LoggedArray}()
            share() = (held[] = PyBridge.keep(borrow(producer)); empty!(log); nothing)
            @scope pyvalue("lambda f: f()")(share)
            @test log == [:python_waits, :julia_waits]
            release!(held[])
            @test producer.deleted == 1
        end

        @testset "an alias keeps it past a release, and may go on any thread" begin
            producer = on_device()
            array = borrow(producer)
            array.aliases += 1
            release!(array)
            release!(array)
            @test producer.deleted == 0
            empty!(log)
            wait(Threads.@spawn drop_alias!(array))
            @test producer.deleted == 1
            @test log == [:before_reuse]
        end

        @testset "a refusal by the back end gives it back" begin
            producer = on_device(flags = 1)
            @test_throws "refused" borrow(producer)
            @test producer.deleted == 1
        end

        @testset "reclaim empties the pool" begin
            empty!(log)
            PyBridge.reclaim()
            @test log == [:empty_pool]
        end
    finally
        PyBridge.BACKEND[] = nothing
    end
end
