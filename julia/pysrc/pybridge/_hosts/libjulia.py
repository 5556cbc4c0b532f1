"""Julia's embedding C API, and what loading Julia into a Python process takes."""

import atexit
import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from pybridge._errors import SetupError
from pybridge._hosts import guest
from pybridge._hosts.locate import Julia

_PyDLL = ctypes.PyDLL
_at_shutdown: list[Callable[[], None]] = []
_started_by: int | None = None  # the process
_deputy, _adopting = ThreadPoolExecutor(1), threading.Lock()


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
        library = _PyDLL("libjulia.dll" if sys.platform == "win32" else None)
        return library if _call(library, "jl_is_initialized", c_int) else None
    except AttributeError:
        return None


class _Guest(ctypes.PyDLL):
    """libjulia, started so as to leave the process as it was, and shut down by `_shut_down`."""

    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name)
        if name.startswith("jl_init_with"):
            return functools.partial(self._initialise, name)
        return functools.partial(int) if name == "jl_atexit_hook" else function

    def _initialise(self, name: str, folder: bytes | None, image: bytes | None) -> None:
        global _started_by
        if not already_running():
            # A user's image may start PythonCall, which needs the GIL.
            library = (_PyDLL if image else ctypes.CDLL)(self._name, handle=self._handle)
            guest.initialise(lambda: library[name](folder, image))
            _started_by = os.getpid()


@contextlib.contextmanager
def loaded_as_a_guest() -> Iterator[None]:
    """For juliacall, which loads the library itself, and first runs a Julia on our own streams."""
    with contextlib.ExitStack() as undo:
        guest.keep_blocking(undo)
        undo.callback(setattr, ctypes, "PyDLL", _PyDLL)
        vars(ctypes)["PyDLL"] = _Guest
        yield


def start(julia: Julia) -> None:
    """Load and initialise `julia`."""
    settle_openssl(julia, needed=julia.version.startswith("1.10."))
    if sys.platform == "win32":
        os.environ["PATH"] = f"{julia.library.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        library = _Guest(str(julia.library), mode=ctypes.RTLD_GLOBAL)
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
    library[initialise](os.fsencode(julia.executable.parent), None)


@functools.cache
def _internal() -> ctypes.PyDLL:
    """The library behind the running libjulia, which exports more."""
    library: Any = already_running()
    return _PyDLL(None, handle=_call(library, "jl_load_dynamic_library", c_void_p, None, 0, 0))


def has_frames() -> bool | None:
    """Whether Julia has a frame on this thread. None if it does not know the thread."""
    frames = _call(_internal(), "ijl_get_pgcstack", POINTER(c_void_p))
    return bool(frames[0]) if frames else None


def go_outside() -> None:
    """Let collections pass this thread by, but for its calls into Julia."""
    _call(_internal(), "jl_gc_safe_enter", None)


@contextlib.contextmanager
def inside() -> Iterator[None]:
    """Let this thread use Julia's C API, whichever it is."""
    if has_frames() is None:
        _call(_internal(), "ijl_adopt_thread", None)
        go_outside()
    state = _call(_internal(), "jl_gc_unsafe_enter", ctypes.c_int8)
    try:
        yield
    finally:
        _call(_internal(), "jl_gc_unsafe_leave", None, state)


def _allow_collections(allowed: bool) -> bool:
    """Any one thread's ban stops them all. Returns whether this one had made none."""
    with inside():
        is_main = _call(_internal(), "ijl_threadid", ctypes.c_int16) == 0
        return not is_main and bool(_internal().ijl_gc_enable(allowed))


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Off Julia's main thread, collect nothing: that would wait for it, and it for the GIL."""
    if has_frames() is None:  # its adoption allocates, so another thread makes the ban meanwhile
        with _adopting:
            _deputy.submit(_allow_collections, False).result()
            _allow_collections(True)
            _deputy.submit(_allow_collections, True).result()
    was_allowed = _allow_collections(False)
    try:
        yield
    finally:
        _allow_collections(was_allowed)


def has_bridge() -> bool:
    code = b'Int(any(id -> id.name == "PyBridge", keys(Base.loaded_modules)))'
    with uncollected(), inside():
        answer = _call(_internal(), "ijl_eval_string", c_void_p, code)
        return bool(_internal().ijl_unbox_int64(c_void_p(answer)))


def before_shutdown(f: Callable[..., None], *args: Any) -> None:
    """Another package's Julia shuts down in a hook that was registered earlier, and runs later."""
    (_at_shutdown.append if _started_by else atexit.register)(functools.partial(f, *args))


@atexit.register  # at import, so that the program's own hooks can still call Julia
def _shut_down() -> None:
    if "torch" in sys.modules:
        # After backward, a device's thread wants the GIL once more, and aborts if Python has ended.
        time.sleep(0.01)
    if _started_by == os.getpid():  # a forked child has none of Julia's threads
        for hook in _at_shutdown:
            hook()
        julia = _internal()
        steps = [functools.partial(julia.ijl_atexit_hook, 0)]
        # Julia 1.12 ends by stopping every thread, and a Python daemon could stop with the GIL.
        if resume := getattr(julia, "ijl_safepoint_resume_thread", None):
            for thread in range(c_int.in_dll(julia, "jl_n_threads").value):
                if _call(julia, "ijl_threadpoolid", ctypes.c_int8, thread) < 0:
                    steps.append(functools.partial(resume, thread))
        with inside():
            list(map(operator.call, steps))  # a loop in Python could lose the GIL between them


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

    with uncollected(), inside():
        # Nothing here needs a GC root: functions are constants, and each argument is made last.
        evalfile = _call(library, "jl_eval_string", c_void_p, b"Base.evalfile")
        path = _call(library, "jl_cstr_to_string", c_void_p, os.fsencode(script))
        serve, python = julia_call(evalfile, path), c_void_p(ctypes.pythonapi._handle)
        julia_call(serve, _call(library, "jl_box_voidpointer", c_void_p, python))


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
