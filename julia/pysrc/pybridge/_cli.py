"""The `pybridge` command."""

import argparse
import sys
from collections.abc import Sequence

from pybridge import __version__
from pybridge._errors import SetupError
from pybridge._hosts.locate import package_folder
from pybridge._setup.doctor import doctor
from pybridge._setup.install import setup
from pybridge._setup.packages import add, remove, status


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pybridge", description="Gradients in PyTorch, optimisers in Julia."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    setup_command = commands.add_parser(
        "setup", help="find or install Julia, precompile, and check a round trip"
    )
    setup_command.add_argument(
        "--juliacall",
        action="store_true",
        help="also prepare juliacall's environment (needs Julia's package registry)",
    )
    add_command = commands.add_parser(
        "add", help="install Julia packages for this Python environment"
    )
    add_command.add_argument(
        "packages",
        nargs="+",
        metavar="package",
        help="Name, Name@version, a git URL, URL#revision, or a package's folder",
    )
    add_command.add_argument(
        "--subdir", default="", help="the package's folder inside the git repository"
    )
    remove_command = commands.add_parser("remove", help="take out packages that `add` installed")
    remove_command.add_argument("packages", nargs="+", metavar="name")
    commands.add_parser("status", help="list the packages that `add` has installed")
    commands.add_parser("doctor", help="say what would be used, and check that it works")
    commands.add_parser("julia-path", help="print the folder of the Julia package, for Pkg.develop")
    options = parser.parse_args(arguments)
    try:
        if options.command == "setup":
            setup(juliacall=options.juliacall)
        elif options.command == "add":
            add(options.packages, options.subdir)
        elif options.command == "remove":
            remove(options.packages)
        elif options.command == "status":
            status()
        elif options.command == "doctor":
            return 0 if doctor() else 1
        else:
            print(package_folder())
    except SetupError as error:
        print(f"pybridge {options.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"pybridge {options.command}: interrupted; it is safe to repeat", file=sys.stderr)
        return 130
    return 0
