"""Choosing the kernel of an attention."""

from cera_wgpu.errors import LimitError
from cera_wgpu.planning.attention_defaults import AttentionChoice, AttentionProblem, choices
from cera_wgpu.planning.builder import Builder


def attention_choice(plan: Builder, problem: AttentionProblem) -> AttentionChoice:
    choice = plan.chooser(problem, plan.device) if plan.chooser else None
    choice = choice or next(choices(problem, plan.device), None)
    if choice is None:
        raise LimitError(
            f"no attention kernel for heads of {problem.form.heads.size} fits {plan.device.threads} threads "
            f"and {plan.device.workgroup_bytes} bytes a workgroup"
        )
    return choice
