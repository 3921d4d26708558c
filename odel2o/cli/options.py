"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder made by train.")]
OutFolder = Annotated[Path, typer.Option("--out", metavar="RUN", help="The run folder to write.")]
OutFile = Annotated[Path, typer.Option("--out", help="The file to write.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Device = Annotated[str, typer.Option(help="A PyTorch device, such as cpu or cuda.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing run.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted training.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
