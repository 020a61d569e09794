"""An old checkout has a `model` of its own, which must win over Solotron's."""

import mpu
import torch


class Network(torch.nn.Module):
    def __init__(self, layers, width, heads, rows, positions):
        super().__init__()
        self.word_embeddings = mpu.VocabParallelEmbedding(rows, width)
        self.position_embeddings = torch.nn.Embedding(positions, width)
        self.transformer = mpu.GPT2ParallelTransformer(layers, width, heads, 0.1, 0.1, False, 1)

    def forward(self, ids, places, mask, past):
        x = self.word_embeddings(ids) + self.position_embeddings(places)
        x, past = self.transformer(x, mask, layer_past=past, get_present=True)
        logits = mpu.copy_to_model_parallel_region(x) @ self.word_embeddings.weight.T
        return mpu.gather_from_model_parallel_region(logits), past
