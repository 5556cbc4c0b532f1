# Runs the README's loop in two processes, with and without `PyBridge.govern!()`, and plots their
# memory. It needs PythonCall, and matplotlib in its Python.
#
#     julia examples/leak.jl [picture] [steps]
#
# Without `govern!` the loop grows by 8 MiB in each step, so the default 200 steps need about 2 GiB.

using PythonCall

"Print the resident size after each step, in MiB."
function train(steps)
    process = pyimport("psutil").Process()
    torch = pyimport("torch")
    model = torch.nn.Linear(512, 512)
    for _ in 1:steps
        model(torch.ones(2048, 512)).sum().backward()
        println(pyconvert(Int, process.memory_info().rss) / 2^20)
    end
end

function measure(way, steps)
    project = Base.active_project()
    command = `$(Base.julia_cmd()) --project=$project $(@__FILE__) $way $steps`
    return parse.(Float64, readlines(command))
end

function plot(picture, steps)
    figure = pyimport("matplotlib.figure").Figure(figsize = (7, 3), layout = "constrained")
    axes = figure.subplots()
    for (way, label, color) in (
            ("--plain", "PythonCall alone", "#d55e00"),
            ("--governed", "with PyBridge.govern!()", "#0072b2"),
        )
        sizes = measure(way, steps)
        first_size, peak = round(Int, first(sizes)), round(Int, maximum(sizes))
        println("$label: $first_size MiB after one step, $peak MiB at most")
        axes.plot(pylist(1:steps), pylist(sizes); color)
        place = (xytext = (6, 0), textcoords = "offset points", va = "center")
        axes.annotate("$label\n$peak MiB at most", (steps, last(sizes)); color, place...)
    end
    axes.set(xlabel = "step", ylabel = "resident memory (MiB)", xlim = (0, steps))
    axes.set_ylim(bottom = 0)
    axes.spines[pylist(["top", "right"])].set_visible(false)
    return figure.savefig(picture; dpi = 100)
end

const FIRST, STEPS = get(ARGS, 1, "leak.png"), parse(Int, get(ARGS, 2, "200"))

if FIRST == "--governed"
    using PyBridge
    PyBridge.govern!()
end
FIRST in ("--plain", "--governed") ? train(STEPS) : plot(FIRST, STEPS)
