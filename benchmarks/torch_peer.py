"""cuBLAS and cuDNN through PyTorch, in f32 with TF32 off, replayed as a CUDA graph."""

from functools import partial

import torch
from dense import Convolution, Matmul, repeats
from workers import Job

torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def version() -> str:
    return f"PyTorch {torch.__version__}"


def dense(case: Matmul | Convolution) -> Job | None:
    if not torch.cuda.is_available():
        return None
    operands = [torch.from_numpy(operand).cuda() for operand in case.operands()]
    op = torch.matmul if isinstance(case, Matmul) else partial(torch.conv2d, padding=1, groups=case.groups)
    op(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats(case)):
            y = op(*operands)

    def run(operands: object = operands) -> None:  # the graph does not hold on to them
        graph.replay()
        torch.cuda.synchronize()

    return Job(run, repeats(case), lambda: case.error(y.cpu().numpy()), 1e-4)
