from mindtrain.data.prepare import PreparedData

__all__ = ["PreparedData"]
