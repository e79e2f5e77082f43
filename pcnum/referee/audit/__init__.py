"""The audit: rounding or a bug, in anyone's implementation.

In the order of an audit: `inputs` makes the inputs, `candidate` runs on them, and `results` adds the truth.
`tolerance` says how far correct code can be off, and `grades` what can explain each error. `checks` and `gradient` turn
that into findings, for which `causes` guesses a cause. `report` shows them.
`alone` has the checks that need no circuit.
"""
