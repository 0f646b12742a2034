"""One module per model family, which registers the family's summary and plots on import.

The modules import `reporting.plots` lazily, so that printing a fit does not import Matplotlib.
"""

import latentia.reporting.families.arima
import latentia.reporting.families.continuous
import latentia.reporting.families.hmm
import latentia.reporting.families.structural
import latentia.reporting.families.switching  # noqa: F401
