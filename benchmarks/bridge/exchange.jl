using DLPack, PyBridge, PythonCall

include("timing.jl")

function main(torch = pyimport("torch"))
    tensor, array, from_dlpack = torch.ones(4, 4), ones(Float32, 4, 4), torch.from_dlpack
    compare(
        "borrow and release",
        20_000,
        () -> release!(borrow(tensor)),
        "DLPack.jl",
        () -> DLPack.from_dlpack(tensor),
    )
    return compare(
        "lend and release",
        20_000,
        () -> release!(lend(array)),
        "DLPack.jl",
        () -> DLPack.share(array, from_dlpack),
    )
end

main()
