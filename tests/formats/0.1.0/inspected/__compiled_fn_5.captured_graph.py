# The graph that was captured from step, after line 6 (1/0).
import torch


class GraphModule(torch.nn.Module):
    def forward(self, L_x_: "f32[2][1]cpu"):
        l_x_ = L_x_

        # File: script.py:7 in torch_dynamo_resume_in_step_at_6, code: return x * 2
        mul: "f32[2][1]cpu" = l_x_ * 2;  l_x_ = None
        return (mul,)
