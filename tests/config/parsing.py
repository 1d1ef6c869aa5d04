from mindtrain.cli.training import Fit


def config_from_flags(*words):
    fit, settings = Fit.parse(words)
    return fit.resolve(settings)
