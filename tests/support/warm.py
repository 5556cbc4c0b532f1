"""Imports torch once, then forks for each job on its standard input. See `children.run_warm`.

It returns only in a child, whose `python -c` then runs `code` and exits as any Python does.
"""

import json
import os
import sys

import torch  # noqa: F401

while True:
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    child = os.fork()
    if not child:
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

job = json.loads(line)
for number, path in enumerate(job["streams"]):
    opened = os.open(path, os.O_RDWR)
    os.dup2(opened, number)
    os.close(opened)
os.environ.clear()
os.environ.update(job["env"])
sys.argv[1:] = job["args"]
code = compile(job["code"], "<string>", "exec")
