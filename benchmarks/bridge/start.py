"""Print the seconds from the import of a host to the end of its first call into Julia."""

import ctypes
import importlib
import os
import time

importlib.import_module("torch")  # not counted
if library := os.environ.get("BENCHMARK_LIBCURL"):
    ctypes.CDLL(library)
started = time.perf_counter()
if os.environ["PYBRIDGE_HOST"] == "direct":
    host = importlib.import_module("pybridge")
else:
    host = importlib.import_module("juliacall").Main
if host.seval("x -> x + 1")(1) == 2:
    print(time.perf_counter() - started)
