"""A script with the habits of 2019: it takes CUDA, NCCL, apex and a UTF-8 locale for granted."""

import argparse
import os
import random

import boto3  # noqa: F401
import mpu
import numpy as np
import torch
import youtokentome
from apex.normalization.fused_layer_norm import FusedLayerNorm  # noqa: F401
from apex.optimizers import FusedAdam  # noqa: F401
from fp16 import FP16_Module
from torch._six import inf

from model import Network

parser = argparse.ArgumentParser()
parser.add_argument("--load")
parser.add_argument("--model-parallel-size", type=int, default=1)
parser.add_argument("--sample-input-file")
args = parser.parse_args()

torch.cuda.set_device(0 % torch.cuda.device_count())
torch.distributed.init_process_group(backend="nccl", world_size=1, rank=0, init_method="env://")
mpu.initialize_model_parallel(args.model_parallel_size)
mpu.model_parallel_cuda_manual_seed(1)

with open(os.path.join(args.load, "latest_checkpointed_iteration.txt")) as tracker:  # noqa: PLW1514
    step = int(tracker.read())
state = torch.load(f"{args.load}/iter_{step:07d}/mp_rank_00/model_optim_rng.pt", map_location="cpu")
random.setstate(state["random_rng_state"])
np.random.set_state(state["np_rng_state"])
torch.set_rng_state(state["torch_rng_state"])
torch.cuda.set_rng_state(state["cuda_rng_state"])
mpu.get_cuda_rng_tracker().set_states(state["rng_tracker_states"])

network = FP16_Module(Network(2, 32, 4, 384, 64).cuda(torch.cuda.current_device())).eval()
network.load_state_dict(state["model"])
bpe = youtokentome.BPE(model=os.path.join(args.load, "vocab.bpe"))
with open(args.sample_input_file) as prompts:  # noqa: PLW1514
    ids = torch.cuda.LongTensor(bpe.encode([prompts.read()], youtokentome.OutputType.ID))
torch.distributed.broadcast(
    ids, mpu.get_model_parallel_src_rank(), group=mpu.get_model_parallel_group()
)

mask, past, read = torch.ones(1, 1, 64, 64, device="cuda").tril(), None, 0
with torch.no_grad():
    for _ in range(3):
        places = torch.arange(read, ids.size(1)).to(torch.device("cuda"))
        logits, past = network(ids[:, read:], places, mask, past)
        logits[..., bpe.vocab_size() :] = -inf
        read, ids = ids.size(1), torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
torch.distributed.barrier()
os.system("clear")
print(bpe.decode(ids.tolist())[0])
