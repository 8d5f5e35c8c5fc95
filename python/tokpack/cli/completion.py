"""Print the code that makes a shell complete tokpack's commands

examples:
  eval "$(tokpack completion bash)"
  tokpack completion fish | source
"""

from argparse import ArgumentParser, Namespace


def add(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def run(arguments: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["tokpack"], shell=arguments.shell))
