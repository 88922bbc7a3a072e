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
