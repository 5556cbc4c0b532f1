"""Running a function in a fresh process, which is the nearest thing to a restart."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pybridge._memory.trees import to_host

T = TypeVar("T")


def isolated(f: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return ``f(*args, **kwargs)``, run in a fresh process. All its memory goes when it ends.

    `f` may be defined in a notebook. It, its arguments and the globals that it uses are copied to
    the child; the result comes back through `to_host`; and an exception is raised here.

    Raises:
        ChildProcessError: The child was killed, or exited without an answer.
    """
    import cloudpickle

    if not callable(f):
        raise TypeError(f"isolated takes a function and its arguments, not a {type(f).__name__}.")
    with tempfile.TemporaryDirectory(prefix="pybridge-") as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        with job.open("wb") as file:
            try:
                cloudpickle.dump((f, args, kwargs), file)
            except (TypeError, pickle.PicklingError) as error:
                raise TypeError(
                    f"the function, its arguments or a global that it uses cannot be copied to "
                    f"another process: {error}. Make that object inside the function."
                ) from None
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment.pop("PYTHON_JULIACALL_INIT", None)  # PythonCall's mark on this process
        code = "import sys; from pybridge._isolated import serve; serve(*sys.argv[1:])"
        command = [sys.executable, "-P", "-c", code, str(job), str(answer)]
        status = subprocess.run(command, env=environment, check=False).returncode
        if not answer.exists():
            raise ChildProcessError(_why_no_answer(status))
        with answer.open("rb") as file:
            succeeded, outcome = pickle.load(file)
    if not succeeded:
        raise outcome
    result: T = outcome
    return result


def _why_no_answer(status: int) -> str:
    if status >= 0:
        return (
            f"the isolated process exited with status {status} before it returned. See its output."
        )
    number = -status
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    cure = (
        "That is most often the system's out-of-memory killer: use a smaller model or batch."
        if name == "SIGKILL"
        else "See its output."
    )
    return f"the isolated process was killed by {name}. {cure}"


def serve(job: str, answer: str) -> None:
    """The child's side."""
    import cloudpickle

    try:
        with open(job, "rb") as file:
            f, args, kwargs = pickle.load(file)
        result = to_host(f(*args, **kwargs))
        try:
            data = cloudpickle.dumps((True, result))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the result cannot be copied back: {error}. Return tensors and plain values."
            ) from None
    except Exception as error:
        stack = "".join(traceback.format_exception(error)).rstrip()
        try:
            error.add_note(f"In the isolated process:\n{stack}")
            data = cloudpickle.dumps((False, error))
            pickle.loads(data)
        except Exception:  # not every exception survives pickling
            data = cloudpickle.dumps((False, RuntimeError(f"In the isolated process:\n{stack}")))
    draft = Path(f"{answer}.new")
    draft.write_bytes(data)
    draft.replace(answer)
