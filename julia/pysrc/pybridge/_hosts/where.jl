# Prints the real executable and library behind a launcher.
using Libdl: dlpath

print(joinpath(Sys.BINDIR, Base.julia_exename()), '\0', abspath(dlpath("libjulia")))
