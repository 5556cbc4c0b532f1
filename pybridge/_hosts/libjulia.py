"""Julia's embedding C API, and what loading Julia into a Python process takes."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from pybridge._errors import SetupError
from pybridge._hosts.locate import Julia


def _call(library: ctypes.PyDLL, name: str, result: Any, *args: Any) -> Any:
    function = library[name]
    function.restype = result
    return function(*args)


def already_running() -> ctypes.PyDLL | None:
    """The Julia that is in this process, if there is one."""
    try:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            kernel.GetModuleHandleW.restype = c_void_p
            if not kernel.GetModuleHandleW("libjulia.dll"):
                return None
        library = ctypes.PyDLL("libjulia.dll" if sys.platform == "win32" else None)
        return library if _call(library, "jl_is_initialized", c_int) else None
    except AttributeError:
        return None


def start(julia: Julia) -> ctypes.PyDLL:
    """Load and initialise `julia`. As a PyDLL, it runs with the GIL held."""
    settle_openssl(julia, needed=julia.version.startswith("1.10."))
    if sys.platform == "win32":
        os.environ["PATH"] = f"{julia.library.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        library = ctypes.PyDLL(str(julia.library), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise SetupError(
            f"cannot load {julia.library}: {error}. Check that Julia and Python are built for "
            "the same machine, or choose another Julia with PYBRIDGE_JULIA."
        ) from None
    # Julia's threads meet at safepoints, and stack overflows are caught, through its handlers.
    arguments = (c_char_p * 3)(os.fsencode(julia.executable), b"--handle-signals=yes", None)
    vector = ctypes.cast(arguments, POINTER(c_char_p))
    _call(library, "jl_parse_opts", None, byref(c_int(2)), byref(vector))
    renamed = hasattr(library, "jl_init_with_image_file")  # in Julia 1.12
    initialise = "jl_init_with_image_file" if renamed else "jl_init_with_image"
    with python_keeps_its_signals():
        _call(library, initialise, None, os.fsencode(julia.executable.parent), None)
    return library


def folder_of(library: ctypes.PyDLL) -> Path:
    """Where the executable of the running Julia is."""
    folder = _call(library, "jl_eval_string", c_void_p, b"Sys.BINDIR")
    return Path(os.fsdecode(_call(library, "jl_string_ptr", c_char_p, c_void_p(folder))))


def shut_down(library: ctypes.PyDLL) -> None:
    """Run Julia's exit hooks and finalizers, and flush its streams."""
    _call(library, "jl_atexit_hook", None, c_int(0))


def bootstrap(library: ctypes.PyDLL, script: Path) -> None:
    """Evaluate `script`, and give this interpreter to the function that it returns."""

    def julia_call(function: int, argument: int) -> int:
        result: int | None = _call(
            library, "jl_call1", c_void_p, c_void_p(function), c_void_p(argument)
        )
        if result is None:
            raise SetupError(f"Julia could not run {script}. Reinstall pybridge-jl.")
        if _call(library, "jl_typeof_str", c_char_p, c_void_p(result)) == b"String":
            reason = _call(library, "jl_string_ptr", c_char_p, c_void_p(result))
            raise SetupError(reason.decode(errors="replace"))
        return result

    # Nothing here needs a GC root: functions are constants, and each argument is made last.
    evalfile = _call(library, "jl_eval_string", c_void_p, b"Base.evalfile")
    serve = julia_call(evalfile, _call(library, "jl_cstr_to_string", c_void_p, os.fsencode(script)))
    python = c_void_p(ctypes.pythonapi._handle)
    julia_call(serve, _call(library, "jl_box_voidpointer", c_void_p, python))


@contextlib.contextmanager
def python_keeps_its_signals() -> Iterator[None]:
    """Undo what Julia's start does to Ctrl-C and the other signals sent from outside.

    Julia blocks them on this thread and waits for them on one of its own. The kernel prefers
    the main thread, so unblocking them there gives them back.
    """
    if sys.platform == "win32":
        yield
        return
    libc = ctypes.CDLL(None)
    names = ("SIGINT", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGPIPE")
    actions = {getattr(signal, name): ctypes.create_string_buffer(512) for name in names}
    for number, action in actions.items():
        libc.sigaction(number, None, action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        yield
    finally:
        for number, action in actions.items():
            libc.sigaction(number, action, None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def settle_openssl(julia: Julia, *, needed: bool) -> str | None:
    """Load a libcurl that works with Python's OpenSSL, before Julia asks for one.

    A process has one libssl.so.3. If Python's is older than Julia's, Julia's libcurl fails to
    load, and that kills Julia 1.10 at its start and stops `using Pkg` in later versions. The
    system's libcurl matches the system's OpenSSL, and Julia takes whichever is loaded.

    Returns a description of the clash, if there is one.
    """
    folder = julia.library.parent
    bundled = [p for p in (folder / "julia/libcurl.so.4", folder / "libcurl.so.4") if p.is_file()]
    if not bundled:
        return None
    with contextlib.suppress(ImportError):
        import ssl  # noqa: F401 (first, so that Python keeps its own OpenSSL and certificates)
    try:
        ctypes.CDLL(str(bundled[0]))
        return None
    except OSError as error:
        if "OPENSSL_" not in str(error):
            return None
    clash = f"Julia {julia.version} needs a newer OpenSSL than this Python has loaded"
    try:
        ctypes.CDLL("libcurl.so.4")
        return f"{clash}, so the system's libcurl stands in for Julia's"
    except OSError:
        advice = (
            f"{clash}. Install the system's libcurl (Debian: libcurl4), or start Python with "
            f"LD_PRELOAD={bundled[0].with_name('libssl.so.3')}."
        )
    if needed:
        raise SetupError(advice)
    return advice
