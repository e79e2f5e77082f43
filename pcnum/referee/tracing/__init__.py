"""The trace: which line of anyone's torch code loses the digits.

`tracer` meets every operation, `sources` finds its line, `shadows` keeps its float64 twins, and `symptoms` measures it.
`blame` turns that into each line's effect on the result, and `trace` runs it all and reports.
"""
