"""A worker extension that writes a parameter in place, as TRL's does."""


class ScaleNorm:
    def scale_norm(self, factor):
        dict(self.get_model().named_parameters())["model.layers.0.input_layernorm.weight"].data.mul_(float(factor))
