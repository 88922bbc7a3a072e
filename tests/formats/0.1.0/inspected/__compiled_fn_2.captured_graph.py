# The graph that was captured from step (0/0).
import torch


class GraphModule(torch.nn.Module):
    def forward(self, L_x_: "f32[2][1]cpu"):
        l_x_ = L_x_

        # File: script.py:6 in step, code: print("halfway", x := x + 1)
        x: "f32[2][1]cpu" = l_x_ + 1;  l_x_ = None
        return (x,)
