"""A user's own family, made of the building blocks that raylm offers."""

from torch import nn

from raylm import Family, Group, Outcome, Sampling
from raylm.models.layers import GatedMLP, RMSNorm, advance, attend, remember
from raylm.ops import rotary, wide
from raylm.ops.cross_entropy import head_loss


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mlp = GatedMLP(width, hidden=width)

    def forward(self, x, turns, memory):
        q, k, v = self.qkv(self.norm(x))[:, :, None].chunk(3, -1)
        k = remember(memory, "k", rotary.rotate(k, turns=turns))
        x = x + attend(rotary.rotate(q, turns), k, remember(memory, "v", v)).flatten(2)
        return x + self.mlp(x)


class Own(Family):
    sampling = Sampling(temperature=0.5)

    def __init__(self, settings, vocabulary, seq_len):
        super().__init__(settings, vocabulary, seq_len)
        self.embedding = nn.Embedding(vocabulary.size, settings.width)
        self.block = Block(settings.width)
        self.head = nn.Linear(settings.width, vocabulary.size, bias=False)

    def features(self, ids, cache=None):
        x = self.embedding(ids)
        start = advance(cache, ids.shape[1], self.context)
        turns = rotary.turns(rotary.frequencies(self.settings.width, 100.0), start, ids.shape[1], x)
        return self.run(self.block, x, turns, cache.layers[0] if cache else None)

    def logits(self, features):
        return wide(self.head(features))

    def objective(self, batch, state):
        objective, loss = head_loss(self.features(batch.inputs), self.head.weight, batch.targets)
        return Outcome(objective, {"loss": loss}, state)

    def parameter_groups(self):
        body = [*self.embedding.parameters(), *self.block.parameters()]
        return [Group("body", body), Group("head", [self.head.weight], lr_scale=0.5, decay_scale=0.0)]
