"""`latentia movement`."""

from latentia.cli import columns, inputs, outputs
from latentia.cli.options import InputOptions, OutputOptions
from latentia.io.movement import compute_movement_columns


def run_movement(file: str, geographic: bool | None, options: InputOptions, output_options: OutputOptions) -> None:
    """Write a file's rows with the columns of `lt.compute_movement`.

    Parameters
    ----------
    file : str
        Path, or "-" for standard input.
    geographic : bool or None
        Whether the coordinates are longitude and latitude.
    options, output_options : InputOptions, OutputOptions
        The input's format and roles, and the destination.
    """
    outputs.validate_output_paths([output_options.out], [file])
    outputs.resolve_format(output_options)
    data = columns.assign_for_track(inputs.read_input(file, inputs.create_read_options(options)), options)
    added, dataset = compute_movement_columns(data, geographic)
    inputs.print_interpretation(data.table, dataset)
    outputs.write_table(output_options, [added], data.table)
