"""The ordinary programs by name. Their targets are in targets.csv."""

from collections.abc import Callable
from functools import partial

from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary import graphs, plain, sequences, small, vision
from samebits.tools.bench.ordinary.program import Program

PROGRAMS: dict[str, Callable[[Draw], Program]] = {
    "hf bert fine-tuning": sequences.bert,
    "hf gpt2 fine-tuning": sequences.gpt2,
    "hf llama generate": sequences.llama_generate,
    "hf segformer": vision.segformer,
    "hf t5 fine-tuning": sequences.t5,
    "hf wav2vec2 ctc": sequences.wav2vec2,
    "pyg GATv2 mini-batch": partial(graphs.molecules, model="GAT", v2=True, heads=4),
    "pyg GIN compiled": partial(graphs.node_classes, model="GIN", nodes=100_000, edges=1_200_000, compiled=True),
    "pyg GIN mini-batch": partial(graphs.molecules, model="GIN"),
    "pyg GraphSAGE 60k/480k": partial(graphs.node_classes, model="GraphSAGE", nodes=60_000, edges=480_000),
    "pyg heterogeneous": graphs.heterogeneous,
    "pyg link prediction": graphs.link_prediction,
    "pyg PNA mini-batch": partial(graphs.molecules, model="PNA"),
    "small attention": small.attention,
    "small index_add_": partial(small.indexed, call=lambda x, i, v: x.index_add_(0, i, v)),
    "small index_select bwd": partial(small.indexed, call=small.select_with_backward, backward=True),
    "small scatter_add_": partial(small.indexed, call=lambda x, i, v: x.scatter_add_(0, i, v), expanded=True),
    "small scatter_reduce_ amax": partial(
        small.indexed, call=lambda x, i, v: x.scatter_reduce_(0, i, v, "amax"), expanded=True
    ),
    "small x[i] = v": partial(small.indexed, call=small.assign),
    "timm convnext": partial(
        vision.timm_classifier,
        name="convnext_tiny",
        full={"depths": (1, 1, 3, 1)},
        tiny={"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)},
    ),
    "timm swin": partial(
        vision.timm_classifier,
        name="swin_tiny_patch4_window7_224",
        full={"depths": (2, 2, 2, 2)},
        tiny={"depths": (2, 1), "num_heads": (1, 2), "embed_dim": 8, "img_size": 32, "window_size": 4},
    ),
    "timm vit": partial(
        vision.timm_classifier,
        name="vit_base_patch16_224",
        full={"depth": 4},
        tiny={"depth": 1, "embed_dim": 24, "img_size": 32},
    ),
    "torch 26 EmbeddingBags": plain.recommender,
    "torch dqn": plain.dqn,
    "torch lstm tagger": plain.lstm_tagger,
    "torch ppo": plain.ppo,
    "torchvision faster_rcnn": vision.faster_rcnn,
    "torchvision resnet18": vision.resnet,
}
