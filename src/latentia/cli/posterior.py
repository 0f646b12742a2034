"""`latentia posterior`."""

import ast
import sys
from collections.abc import Sequence

# These are slow to import, so they wait until the arguments are validated.
lazy from scipy import stats

import latentia as lt
from latentia.cli import inputs, models, outputs
from latentia.cli.messages import EXIT_NOT_CONVERGED, print_message, render_message
from latentia.cli.options import PosteriorArguments
from latentia.core.errors import LatentiaError
lazy from latentia.cli import columns
lazy from latentia.reporting.layout import format_text
lazy from latentia.reporting.posterior import summarize_posterior

_MULTIVARIATE_FAMILIES = ("dirichlet", "invwishart", "wishart")


def run_posterior(arguments: PosteriorArguments) -> None:
    """Sample the posterior of a saved model's parameters, save it, and print the summary.

    Parameters
    ----------
    arguments : PosteriorArguments
        The parsed command line.
    """
    if str(arguments.out) == "-":
        raise LatentiaError('--out must name a file; got "-".')
    outputs.validate_output_paths([arguments.out], [arguments.file, arguments.model])
    priors, options = _parse_priors(arguments.prior or ()), arguments.input_options
    model = models.load_model(arguments.model)
    with inputs.connect_cluster(options):
        table = inputs.read_input(arguments.file, inputs.create_read_options(options))
        data = columns.assign_for_saved_model(table, options, model, None)
        inputs.print_interpretation(table, data.resolve_dataset(model.requirements))
        posterior = lt.sample_posterior(
            model,
            data,
            draws=arguments.draws,
            chains=arguments.chains,
            priors=priors,
            warmup=arguments.warmup,
            learn=None if arguments.learn is None else arguments.learn.split(","),
            seed=arguments.seed,
        )
    if arguments.out:
        posterior.save(arguments.out)
    blocks = summarize_posterior(posterior)
    print(format_text([render_message(block) if isinstance(block, str) else block for block in blocks]), flush=True)
    print_message(f"Wrote {arguments.out}." if arguments.out else "To keep the draws, add --out posterior.json.")
    if posterior.warnings:
        sys.exit(EXIT_NOT_CONVERGED)


def _parse_priors(texts: Sequence[str]) -> dict[str, object]:
    """Parse items such as "emission.rates=gamma(2, scale=10)". The arguments must be literals."""
    priors = {}
    for text in texts:
        name, _, expression = map(str.strip, text.partition("="))
        try:
            priors[name] = _parse_distribution(expression)
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise LatentiaError(
                f'--prior must be a name and a SciPy distribution, such as "emission.rates=gamma(2, scale=10)"; '
                f'got "{text}": {error}.'
            ) from None
    return priors


def _parse_distribution(expression: str) -> object:
    match ast.parse(expression, mode="eval").body:
        case ast.Call(ast.Name(name), arguments, keywords):
            if name not in _MULTIVARIATE_FAMILIES and not isinstance(getattr(stats, name, None), stats.rv_continuous):
                raise ValueError(f"scipy.stats has no continuous distribution {name}")
            options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            return getattr(stats, name)(*map(ast.literal_eval, arguments), **options)
    raise ValueError("the distribution is not a call")
