"""Running one way on one size in a fresh process, under a memory cap."""

import contextlib
import json
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks import children

HERE = Path(__file__).resolve().parent
Result = dict[str, Any]


@dataclass(frozen=True)
class Way:
    label: str
    script: str | None = None  # in Julia; otherwise Python drives
    packages: tuple[str, ...] = ()
    device_package: str | None = None
    tunable: bool = True

    def needs(self, device: str) -> tuple[str, ...]:
        extra = (self.device_package,) if self.device_package and device != "cpu" else ()
        return self.packages + extra


WAYS = {
    "torch": Way("PyTorch"),
    "pybridge": Way("pybridge"),
    "lux": Way("Lux", "lux.jl", ("Lux", "Zygote", "Optimisers"), "LuxCUDA"),
    "careless": Way(
        "PythonCall + DLPack.jl", "careless.jl", ("PythonCall", "DLPack"), "CUDA", False
    ),
}


def run(folder: Path, settings: dict[str, Any], cap: int, stepped: Callable[[], object]) -> Result:
    """What the child said. `folder` has its inputs. Running out of memory is a result."""
    job = folder / "job.toml"
    job.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
    way = WAYS[settings["way"]]
    command = children.python("-m", "benchmarks.unet.pytorch", job)
    if way.script:
        command = children.julia(HERE / way.script, job)
    environment = children.environment(settings["threads"])
    if settings["tuned"]:
        environment |= children.steady_heap()

    result: Result = {"out_of_memory": False, "losses": [], "step_seconds": []}
    with tempfile.TemporaryFile("w+") as errors:
        launched = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as child:
            threading.Thread(target=_enforce, args=(child, cap), daemon=True).start()
            try:
                for line in child.stdout or ():
                    name, _, text = line.partition("=")
                    if name == "step":
                        result.setdefault("first_step_seconds", time.perf_counter() - launched)
                        loss, seconds = json.loads(text)
                        result["losses"].append(loss)
                        result["step_seconds"].append(seconds)
                        stepped()
                    elif name.isidentifier():
                        result[name] = json.loads(text)
                child.wait()
            finally:
                child.kill()
        if child.returncode == -9:  # by the cap, or by the system
            result["out_of_memory"] = True
        elif child.returncode:
            errors.seek(0)
            raise SystemExit(f"{way.label} failed:\n{errors.read()[-4000:]}")
    return result


def _enforce(child: "subprocess.Popen[str]", cap: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        while child.returncode is None and process.memory_info().rss <= cap:
            time.sleep(0.02)
        child.kill()


def summarise(repeats: list[Result]) -> Result:
    """The medians over repeats. A steady step is any but a run's first."""
    if any(repeat["out_of_memory"] for repeat in repeats):
        return {"out_of_memory": True}
    medians = {
        name: statistics.median(repeat[name] for repeat in repeats)
        for name in ("baseline", "peak", "kept", "allocated", "first_step_seconds")
    }
    steady = [statistics.median(repeat["step_seconds"][1:]) for repeat in repeats]
    spread = {"peak_by_repeat": [r["peak"] for r in repeats], "step_seconds_by_repeat": steady}
    float32 = all(repeat["float32"] for repeat in repeats)
    return (
        repeats[0]
        | medians
        | spread
        | {"step_seconds": statistics.median(steady), "float32": float32}
    )
