"""Plans for a model of the vendor's rules, whose formulas say `scale` for `QuantParams.reciprocal`.

Only what a test reads is renamed: the plan itself is what gets lowered.
"""

from npubench.quant.targets.noe import lowering

from support import noe


class VendorTerms:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        value = getattr(self.inner, "reciprocal" if name == "scale" else name)
        if name in ("steps", "formats") and not isinstance(value, dict):
            return list(map(VendorTerms, value))
        return VendorTerms(value) if name == "output" else value


def plan_for(*arguments, **settings):
    return VendorTerms(noe.plan_for(*arguments, **settings))


def simulator_for(plan, threads=1):
    return noe.simulator_for(plan.inner, threads)


def build_program(plan):
    return lowering.build_program(plan.inner)
