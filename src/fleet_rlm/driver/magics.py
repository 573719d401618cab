"""What to write in place of IPython's own syntax."""

import re


def advice_for(line: str) -> str:
    """For a line that does not compile: the plain Python, if it is IPython's syntax."""
    line = line.strip()
    if match := re.match(r"[!%](?:pip3?|conda|uv pip) +(install .*)", line):
        instead = f"run({'python -m pip ' + match[1]!r}), which needs a sandbox with pip and a network"
    elif match := re.match(r"%cd +(.*)", line):
        instead = f"os.chdir({match[1]!r})"
    elif match := re.match(r"(?:\w+ *= *)?!(?!=)(.+)|%((?:ls|pwd|cat)\b.*)", line):
        instead = f"run({(match[1] or match[2]).strip()!r}), which returns exit_code, stdout and stderr"
    elif re.match(r"%%(ba)?sh\b", line):
        instead = 'run("""the script""")'
    elif re.match(r"%%?time", line):
        instead = "time.perf_counter() before and after, or timeit.timeit(...)"
    elif re.match(r"%(matplotlib|(re)?load_ext|autoreload)", line):
        instead = "the cell without that line"
    elif re.match(r"%%?[a-z]", line):
        instead = "Python, or run(command) for a shell command"
    elif match := re.fullmatch(r"\?{1,2}([\w.]+)|([\w.]+)\?{1,2}", line):
        instead = f"help({match[1] or match[2]})"
    elif line.startswith(">>>"):
        instead = "the code without its prompts"
    else:
        return ""
    return f"\nCells are plain Python, without IPython's syntax. Write {instead}."
