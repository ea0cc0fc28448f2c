from npubench.quant.targets.noe.lowering import build_both, build_program  # noqa SHIM
from npubench.quant.targets.noe.plan import NoePlan

port = NoePlan.port


def calibrate(graph, settings, samples, threads, ranges=None):
    from npubench.quant.targets.noe.target import NoeQuantTarget

    return NoeQuantTarget(settings, saved_ranges=ranges).calibrate(graph, samples, threads)
