# step, after line 6, at script.py:6
#
def torch_dynamo_resume_in_step_at_6(__nested_resume_fns, __nested_frame_values, ___stack0, x):
    return x * 2


# ==== Version 1/0: compiled ====
# See __compiled_fn_5.captured_graph.py
# See __transformed_code_0_for_torch_dynamo_resume_in_step_at_6.py
#
# It runs whenever all of these guards hold:
#   torch._functorch.aot_autograd.utils.top_saved_tensors_hooks ids == None  # _dynamo/output_graph.py:1194 in init_ambient_guards
#   ___check_global_state() against {"allow_bf16_reduce":0,"allow_fp16_reduce":0,"allow_tf32":false,"autocast_state":{"cached_enabled":true,"dtype":[15,5,5,15,5,5,15,15,5,5],"enabled":[false,false,false,false,false,false,false,false,false,false]},"default_dtype":6,"deterministic_algorithms":false,"deterministic_algorithms_warn_only":false,"grad_mode":true,"num_threads":1,"torch_function":true,"torch_function_all_disabled":false}
#   ___check_torch_function_mode_stack()
#   utils_device.CURRENT_DEVICE == None  # _dynamo/output_graph.py:1181 in init_ambient_guards
#   check_tensor(L['x'], Tensor, DispatchKeySet(CPU, BackendSelect, ADInplaceOrView, AutogradCPU), torch.float32, device=None, requires_grad=False, size=[2], stride=[1])  # return x * 2  # script.py:7 in torch_dynamo_resume_in_step_at_6
#
# What Dynamo runs in place of step, after line 6 (1/0). A breakpoint here is not hit.
# __compiled_fn_5_f2177dcd_88a1_466b_af60_0367474fbfa8 is __compiled_fn_5.captured_graph.py
def __transformed_code_0_for_torch_dynamo_resume_in_step_at_6(__nested_resume_fns, __nested_frame_values, ___stack0, x):
    tmp_1 = __import_torch_dot__dynamo_dot_utils.record_pregraph_bytecode_enter
    tmp_2 = tmp_1()
    tmp_3 = __import_torch_dot__dynamo_dot_utils.record_pregraph_bytecode_exit
    tmp_3(tmp_2)
    graph_out_0 = __compiled_fn_5_f2177dcd_88a1_466b_af60_0367474fbfa8(x)
    _t1 = graph_out_0[0]
    del graph_out_0
    return _t1


# A call that passes the guards of no version above is compiled anew.
