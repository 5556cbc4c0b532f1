"""Print this Python's executable and the places where its shared library may be.

Julia runs this file to learn what to load. The fields are separated by NUL.
"""

import os
import sys
import sysconfig


def library_candidates() -> "list[str]":
    def setting(name: str) -> str:
        return str(sysconfig.get_config_var(name) or "")

    version = setting("LDVERSION") or setting("VERSION")
    folders = [
        setting("LIBDIR"),
        os.path.join(setting("LIBDIR"), setting("MULTIARCH")),
        os.path.join(sys.base_prefix, "lib"),
        setting("PYTHONFRAMEWORKPREFIX"),
        sys.base_prefix,
    ]
    # A statically linked Python, such as conda's, may have a library that its settings omit.
    names = [
        setting("INSTSONAME"),
        "libpython" + version + ".so.1.0",
        "libpython" + version + ".dylib",
        "python" + version + ".dll",
    ]
    paths = [os.path.join(folder, name) for folder in folders if folder for name in names]
    return [path for path in paths if os.path.isfile(path) and not path.endswith(".a")]


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may run this file)
        sys.exit("It is version " + sys.version.split()[0] + ", and 3.11 or later is needed.")
    sys.stdout.buffer.write(os.fsencode("\0".join([sys.executable, *library_candidates()])))
