# Python evaluates this file once Julia is up. Its value is the function that joins the halves,
# or a string that says why PyBridge did not load.
try
    # With no depot to write to, as for a user with no home, nothing could be precompiled.
    try
        mktemp((_...) -> nothing, mkpath(joinpath(first(DEPOT_PATH), "compiled")))
    catch
        pushfirst!(DEPOT_PATH, mktempdir())
    end
    # Last on the path, so that a PyBridge in the user's own project wins.
    push!(LOAD_PATH, @__DIR__)
    Base.require(Main, :PyBridge).serve_python
catch err
    "Julia could not load PyBridge from $(@__DIR__): $(sprint(showerror, err))"
end
