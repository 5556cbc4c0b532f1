"""The governor against collections placed by hand, in a loop of PythonCall and DLPack.jl."""
