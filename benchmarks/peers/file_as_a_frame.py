"""A file through `forebay.run`, as a DataFrame. Its arguments are the input, the output, the model and the server."""

import sys

import pandas

import forebay


def main(source: str, output: str, model: str, server: str) -> None:
    answered = forebay.run(pandas.read_json(source, lines=True), server=server, model=model)
    answered.loc[answered["error"].isna(), ["answer"]].to_json(output, orient="records", lines=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
