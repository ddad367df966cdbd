from torch import nn


class LookingAhead(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return super().forward(x.roll(-1, dims=1))


class Dense(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
