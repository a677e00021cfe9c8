"""Call `rasterbatch.run` with SOURCE and pairs of a flag and its value."""

import sys

import rasterbatch


def main() -> None:
    source, *words = sys.argv[1:]
    keywords = [flag.removeprefix("--").replace("-", "_") for flag in words[::2]]
    rasterbatch.run(source, **dict(zip(keywords, words[1::2], strict=True)))


if __name__ == "__main__":
    main()
