"""The peers' side of each benchmark.

dynamax and particles run in a subprocess on Python 3.14, where latentia is not installed. The modules of this package
therefore take plain arrays, use no syntax of Python 3.15, and import each peer inside the function that needs it.
"""
